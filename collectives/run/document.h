/* A run's small files are *documents*: one line of JSON, whose first member is a checksum of the
 * rest. Readers are safe on any bytes. */
#ifndef PL_RUN_DOCUMENT_H
#define PL_RUN_DOCUMENT_H

#include "run/client.h"
#include "update/block.h"

enum {
    PL_DOCUMENT_LIMIT = 64 << 20,
    PL_MOST_FRAGMENTS = 64,
    PL_LONGEST_SITE = 128
};

/* Counts in documents are below this, so that JSON's readers hold them, and sums cannot wrap. */
#define PL_COUNT_LIMIT (UINT64_C(1) << 53)

/* Returns compact JSON from malloc, or NULL if out of memory or if `object` is NULL. */
char *pl_dump(const json_t *object);
/* Returns the text of an object that has members, from malloc, with `spare` bytes of room after it.
 * Returns NULL if out of memory, or if `object` is NULL. */
uint8_t *pl_seal(const json_t *object, size_t spare, size_t *size);
/* Returns the object, with its "check". `name` is for the error, which is PULSE_ERROR_CORRUPT. */
json_t *pl_unseal(pl_span text, const char *name, pl_error *error);

/* A request that gives a document as `found`. */
pl_request pl_read_document(pl_path path);
/* A request that writes a document, and takes over `object`. If memory is short, it has an error,
 * and so cannot be submitted. */
pl_request pl_write_document(pl_verb verb, pl_path path, json_t *object);

/* Digests are 16 hexadecimal digits. */
json_t *pl_hex(uint64_t value);
bool pl_read_hex(const json_t *text, uint64_t *value);
bool pl_read_count(const json_t *number, uint64_t *value);

/* These give a member of an object, or else 0, "" or false. */
uint64_t pl_count_in(const json_t *object, const char *key);
uint64_t pl_hex_in(const json_t *object, const char *key);
double pl_number_in(const json_t *object, const char *key);
const char *pl_text_in(const json_t *object, const char *key);
bool pl_flag_in(const json_t *object, const char *key);

/* Sets a member, takes over `value`, and returns false if either is NULL or memory is short. */
static inline bool pl_put(json_t *object, const char *key, json_t *value) {
    return json_object_set_new(object, key, value) == 0;
}

static inline bool pl_push(json_t *array, json_t *value) {
    return json_array_append_new(array, value) == 0;
}

static inline json_t *pl_count(uint64_t value) {
    return json_integer((json_int_t)value);
}

json_t *pl_sizes(const size_t *sizes, int ndim);
/* Reads an array of exactly `ndim` counts. */
bool pl_read_sizes(const json_t *array, int ndim, size_t *sizes);

/* A block within a known whole is [offsets, shape]. */
json_t *pl_place_of(const pl_block *block);
/* Sets the offsets and the shape of *block, and checks that they lie within its whole. */
bool pl_read_place(const json_t *place, pl_block *block);

/* Stands for a site's name in paths, and chooses its phases. */
uint64_t pl_tag_of(const char *site);
bool pl_is_site_name(const char *site);

/* Fails with PULSE_ERROR_CORRUPT: "NAME is invalid: FAULT". */
bool pl_invalid(const char *name, const char *fault, pl_error *error);

#endif
