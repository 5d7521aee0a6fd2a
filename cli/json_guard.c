#include "json_guard.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    /* Jansson takes up to 300 bytes for a value of 3. A matrix's entry has 8 values. */
    MOST_VALUES = 1 << 21,
    MOST_DEPTH = 64,
    MOST_TEXT_BYTES = 1 << 28
};

const char *json_exceeded_limit(const uint8_t *text, size_t length) {
    size_t values = 0;
    long depth = 0;
    for (size_t i = 0; i < length; i++) {
        if (text[i] == '"') {
            for (i++; i < length && text[i] != '"'; i++)
                i += text[i] == '\\';
            continue;
        }
        bool opens = text[i] == '[' || text[i] == '{';
        depth += opens - (text[i] == ']' || text[i] == '}');
        values += opens || text[i] == ',';
        if (depth > MOST_DEPTH)
            return "its header is nested more than 64 deep";
        if (values > MOST_VALUES)
            return "its header has more than 2^21 values, or about 250,000 tensors";
    }
    return NULL;
}

char *read_text(const pl_store *file, pl_error *error) {
    if (file->size > MOST_TEXT_BYTES) {
        pl_fail(error, PULSE_ERROR_CORRUPT, "%s is larger than 256 MiB", pl_brief(file->path));
        return NULL;
    }
    char *text = calloc(file->size + 1, 1);
    if (text ? pl_store_read(file, 0, file->size, (uint8_t *)text, error) != NULL
             : pl_no_memory(error))
        return text;
    free(text);
    return NULL;
}

json_t *parse_like_python(char *text, size_t length, json_error_t *cause) {
    if (strncmp(text, "\xEF\xBB\xBF", 3) == 0)
        memset(text, ' ', 3);
    if (json_exceeded_limit((const uint8_t *)text, length)) {
        snprintf(cause->text, sizeof cause->text, "it is too deep or too long");
        return NULL;
    }
    for (size_t i = 0; i < length; i++) {
        if (text[i] == '"')
            for (i++; i < length && text[i] != '"'; i++)
                i += text[i] == '\\';
        else if (strncmp(text + i, "NaN", 3) == 0)
            memset(text + i, '1', strlen("NaN"));
        else if (strncmp(text + i, "Infinity", 8) == 0)
            memset(text + i, '1', strlen("Infinity"));
    }
    return json_loadb(text, length, JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL, cause);
}

static void *allocate_or_exit(size_t size) {
    void *memory = malloc(size);
    if (!memory) {
        fputs("pulseloco: out of memory\n", stderr);
        exit(EXIT_FAILURE);
    }
    return memory;
}

void guard_json_memory(void) {
    json_set_alloc_funcs(allocate_or_exit, free);
}
