#include "run/document.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#define CHECK_FORMAT "{\"check\":\"%016" PRIx64 "\","

enum {
    CHECK_BYTES = 28,
    /* Nine digits keep every bit of a float. */
    STYLE = JSON_COMPACT | JSON_REAL_PRECISION(9)
};

/* When an allocation fails, json_dumps may leave out part of a key, and still succeed. */
char *pl_dump(const json_t *object) {
    const size_t size = object ? json_dumpb(object, NULL, 0, STYLE) : 0;
    char *text = size > 0 ? calloc(size + 1, 1) : NULL;
    if (text && json_dumpb(object, text, size, STYLE) == size)
        return text;
    free(text);
    return NULL;
}

uint8_t *pl_seal(const json_t *object, size_t spare, size_t *size) {
    char *plain = pl_dump(object);
    size_t rest = plain ? strlen(plain) - 1 : 0; /* after its opening brace */
    char *text = plain ? malloc(CHECK_BYTES + rest + spare + 1) : NULL;
    if (text) {
        snprintf(text, CHECK_BYTES + 1, CHECK_FORMAT, (uint64_t)XXH3_64bits(plain + 1, rest));
        memcpy(text + CHECK_BYTES, plain + 1, rest + 1);
        *size = CHECK_BYTES + rest;
    }
    free(plain);
    return (uint8_t *)text;
}

bool pl_invalid(const char *name, const char *fault, pl_error *error) {
    return pl_fail(error, PULSE_ERROR_CORRUPT, "%s is invalid: %s", name, fault);
}

json_t *pl_unseal(pl_span text, const char *name, pl_error *error) {
    char check[CHECK_BYTES + 1];
    if (text.size > CHECK_BYTES)
        snprintf(check, sizeof check, CHECK_FORMAT,
                 (uint64_t)XXH3_64bits(text.data + CHECK_BYTES, text.size - CHECK_BYTES));
    if (text.size <= CHECK_BYTES || memcmp(check, text.data, CHECK_BYTES) != 0) {
        pl_fail(error, PULSE_ERROR_CORRUPT, "%s is damaged: its checksum is wrong", name);
        return NULL;
    }
    json_error_t fault;
    errno = 0; /* Jansson reports most lacks of memory as bad syntax */
    json_t *object = json_loadb((const char *)text.data, text.size, JSON_REJECT_DUPLICATES, &fault);
    if (!object && errno == ENOMEM)
        pl_no_memory(error);
    else if (!object)
        pl_invalid(name, fault.text, error);
    return object;
}

static bool unseal_request(pl_request *request) {
    return (request->found = pl_unseal(request->bytes, request->path.text, &request->error));
}

pl_request pl_read_document(pl_path path) {
    return (pl_request){PL_READ, path, .limit = PL_DOCUMENT_LIMIT, .examine = unseal_request};
}

pl_request pl_write_document(pl_verb verb, pl_path path, json_t *object) {
    pl_request request = {verb, path};
    request.bytes.data = request.owned = pl_seal(object, 0, &request.bytes.size);
    if (!request.owned)
        pl_no_memory(&request.error);
    json_decref(object);
    return request;
}

json_t *pl_hex(uint64_t value) {
    return json_sprintf("%016" PRIx64, value);
}

bool pl_read_hex(const json_t *text, uint64_t *value) {
    const char *digits = json_string_value(text);
    bool is_valid = json_string_length(text) == 16 && strspn(digits, "0123456789abcdef") == 16;
    *value = is_valid ? strtoull(digits, NULL, 16) : 0;
    return is_valid;
}

bool pl_read_count(const json_t *number, uint64_t *value) {
    *value = (uint64_t)json_integer_value(number);
    bool is_valid = json_is_integer(number) && *value < PL_COUNT_LIMIT;
    *value = is_valid ? *value : 0;
    return is_valid;
}

uint64_t pl_count_in(const json_t *object, const char *key) {
    uint64_t value;
    pl_read_count(json_object_get(object, key), &value);
    return value;
}

uint64_t pl_hex_in(const json_t *object, const char *key) {
    uint64_t value;
    pl_read_hex(json_object_get(object, key), &value);
    return value;
}

double pl_number_in(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

const char *pl_text_in(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

bool pl_flag_in(const json_t *object, const char *key) {
    return json_is_true(json_object_get(object, key));
}

json_t *pl_sizes(const size_t *sizes, int ndim) {
    json_t *array = json_array();
    for (int i = 0; i < ndim; i++) {
        if (!pl_push(array, pl_count(sizes[i]))) {
            json_decref(array);
            return NULL;
        }
    }
    return array;
}

bool pl_read_sizes(const json_t *array, int ndim, size_t *sizes) {
    bool is_valid = json_is_array(array) && json_array_size(array) == (size_t)ndim;
    for (int i = 0; is_valid && i < ndim; i++) {
        uint64_t size;
        is_valid = pl_read_count(json_array_get(array, (size_t)i), &size);
        sizes[i] = size;
    }
    return is_valid;
}

json_t *pl_place_of(const pl_block *block) {
    return json_pack("[oo]", pl_sizes(block->offsets, block->ndim),
                     pl_sizes(block->shape, block->ndim));
}

bool pl_read_place(const json_t *place, pl_block *block) {
    return pl_read_sizes(json_array_get(place, 0), block->ndim, block->offsets) &&
           pl_read_sizes(json_array_get(place, 1), block->ndim, block->shape) &&
           !pl_block_fault(block);
}

uint64_t pl_tag_of(const char *site) {
    return XXH3_64bits(site, strlen(site));
}

bool pl_is_site_name(const char *site) {
    return site && site[0] && strlen(site) <= PL_LONGEST_SITE;
}
