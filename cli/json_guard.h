/* Protects the command from two weaknesses of Jansson: it does not limit the memory that a text
 * takes, and it does not survive a failed allocation. */
#ifndef CLI_JSON_GUARD_H
#define CLI_JSON_GUARD_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "sync/store.h"

/* Returns why a safetensors header should not be parsed, or NULL. */
const char *json_exceeded_limit(const uint8_t *text, size_t length);

/* Reads a file of at most 256 MiB into memory from malloc, with a terminating zero. */
char *read_text(const pl_store *file, pl_error *error);
/* Parses UTF-8 as Python's json does, which allows a byte order mark, NaN, Infinity and numbers of
 * any size. Numbers lose their values, and the text is overwritten. */
json_t *parse_like_python(char *text, size_t length, json_error_t *cause);

/* From now on, the process exits if Jansson cannot allocate. No JSON is handled while an output is
 * being written, so nothing is left behind. */
void guard_json_memory(void);

#endif
