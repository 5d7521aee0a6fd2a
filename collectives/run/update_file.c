#include "run/update_file.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "update/upkeep.h"

uint8_t *pl_write_update_file(json_t *header, const pl_span *sections, size_t count,
                              pl_span buffers, size_t *size) {
    XXH3_state_t *hash = XXH3_createState();
    json_t *sizes = json_array();
    bool is_whole = pl_put(header, "sizes", sizes) && hash && XXH3_64bits_reset(hash) == XXH_OK;
    size_t payload = 0;
    for (size_t i = 0; is_whole && i <= count; i++) {
        const pl_span part = i < count ? sections[i] : buffers;
        XXH3_64bits_update(hash, part.data, part.size);
        payload += part.size;
        is_whole = i == count || pl_push(sizes, pl_count(part.size));
    }
    is_whole = is_whole && pl_put(header, "hash", pl_hex(XXH3_64bits_digest(hash)));
    XXH3_freeState(hash);
    uint8_t *file = is_whole ? pl_seal(header, 1 + payload, size) : NULL;
    if (!file)
        return NULL;
    file[(*size)++] = '\n';
    for (size_t i = 0; i <= count; i++) {
        const pl_span part = i < count ? sections[i] : buffers;
        if (part.size > 0)
            memcpy(file + *size, part.data, part.size);
        *size += part.size;
    }
    return file;
}

pl_span pl_payload_of(pl_span bytes) {
    const uint8_t *end = memchr(bytes.data, '\n', PL_MIN(bytes.size, PL_DOCUMENT_LIMIT));
    size_t skipped = end ? (size_t)(end - bytes.data) + 1 : 0;
    return (pl_span){bytes.data + skipped, bytes.size - skipped};
}

uint64_t pl_update_file_limit(const pl_manifest *manifest) {
    return 8 * (uint64_t)(manifest->elements + manifest->buffer_elements) + 4 * PL_DOCUMENT_LIMIT;
}

static bool is_float(const json_t *number) {
    return json_is_number(number) && fabs(json_number_value(number)) <= FLT_MAX;
}

bool pl_has_rates(const pl_manifest *manifest, const json_t *object) {
    const json_t *rates = json_object_get(object, "rates");
    const json_t *groups = json_object_get(object, "groups");
    bool is_valid =
        groups ? json_array_size(groups) == manifest->tensor_count : json_array_size(rates) == 1;
    for (size_t i = 0; is_valid && i < json_array_size(rates); i++) {
        const json_t *pair = json_array_get(rates, i);
        is_valid = is_float(json_array_get(pair, 0)) && is_float(json_array_get(pair, 1));
    }
    for (size_t i = 0; is_valid && i < json_array_size(groups); i++) {
        uint64_t group;
        is_valid =
            pl_read_count(json_array_get(groups, i), &group) && group < json_array_size(rates);
    }
    return is_valid;
}

static const char *header_fault(const pl_manifest *manifest, const char *path, const json_t *header,
                                pl_span payload) {
    pl_offer offer;
    uint64_t fragment;
    const json_t *sizes = json_object_get(header, "sizes");
    const json_t *weight = json_object_get(header, "weight");
    const char *site = pl_text_in(header, "site");
    if (pl_hex_in(header, "hash") != XXH3_64bits(payload.data, payload.size))
        return "its checksum is wrong";
    if (pl_hex_in(header, "run") != manifest->id)
        return "it is of another run";
    if (!pl_read_offer_path(path, &offer) || !pl_is_site_name(site) ||
        offer.tag != pl_tag_of(site) || offer.process != pl_count_in(header, "process") ||
        offer.serial != pl_count_in(header, "serial"))
        return "it does not belong under that name";
    if (!pl_read_count(json_object_get(header, "fragment"), &fragment) ||
        fragment >= (uint64_t)manifest->fragments || !pl_has_rates(manifest, header) ||
        (weight && !(is_float(weight) && json_number_value(weight) >= 0)) ||
        !json_is_object(json_object_get(header, "report")))
        return "its fragment, rates, weight or report are wrong";
    pl_span section;
    for (size_t i = 0; i < json_array_size(sizes); i++) {
        uint64_t size;
        if (!pl_read_count(json_array_get(sizes, i), &size) || !pl_take(&payload, size, &section))
            return "its sizes are wrong";
    }
    return payload.size == pl_buffer_bytes(manifest, (int)fragment) ? NULL : "its sizes are wrong";
}

json_t *pl_open_update_file(const pl_manifest *manifest, const char *path, pl_span bytes,
                            pl_error *error) {
    const pl_span payload = pl_payload_of(bytes);
    const size_t line = bytes.size - payload.size;
    json_t *header = pl_unseal((pl_span){bytes.data, line - (line > 0)}, path, error);
    const char *fault = header ? header_fault(manifest, path, header, payload) : NULL;
    if (!fault)
        return header;
    pl_invalid(path, fault, error);
    json_decref(header);
    return NULL;
}

/* The blocks that a file's sections have named so far, in a chain for each tensor. */
typedef struct named_block {
    struct named_block *next;
    size_t section;
    pl_block block;
} named_block;

typedef struct survey {
    const pl_manifest *manifest;
    int fragment;
    size_t section;
    named_block **named;
} survey;

static bool note_block(void *context, const char *name, const pl_block *block, pl_error *error) {
    survey *self = context;
    const pl_manifest *manifest = self->manifest;
    const pl_declared *tensor = pl_find_declared(manifest->tensors, manifest->tensor_count, name);
    if (!tensor || tensor->fragment != self->fragment || !pl_same_whole(block, &tensor->whole))
        return pl_fail(error, PULSE_ERROR_CORRUPT, "its fragment has no such tensor as \"%.160s\"",
                       name);
    named_block **chain = &self->named[tensor - manifest->tensors];
    for (const named_block *each = *chain; each; each = each->next)
        if (each->section == self->section || pl_common_count(&each->block, block) > 0)
            return pl_fail(error, PULSE_ERROR_CORRUPT, "it has a part of \"%.160s\" twice", name);
    named_block *added = malloc(sizeof *added);
    if (!added)
        return pl_no_memory(error);
    *added = (named_block){*chain, self->section, *block};
    *chain = added;
    return true;
}

bool pl_validate_update_file(const pl_manifest *manifest, const pl_kernels *kernels,
                             const char *path, const json_t *header, pl_span bytes,
                             pl_error *error) {
    survey self = {manifest, (int)pl_count_in(header, "fragment"), 0,
                   calloc(manifest->tensor_count, sizeof(named_block *))};
    if (!self.named)
        return pl_no_memory(error);
    const json_t *sizes = json_object_get(header, "sizes");
    const uint8_t *next = pl_payload_of(bytes).data;
    pl_error cause = {0};
    for (; cause.status == PULSE_OK && self.section < json_array_size(sizes); self.section++) {
        const size_t size = (size_t)json_integer_value(json_array_get(sizes, self.section));
        pl_visit_update(kernels, (pulse_update){next, size}, true, note_block, &self, &cause);
        next += size;
    }
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        for (named_block *each = self.named[i], *after; each; each = after) {
            after = each->next;
            free(each);
        }
    }
    free((void *)self.named);
    if (cause.status == PULSE_ERROR_MEMORY)
        return pl_no_memory(error);
    return cause.status == PULSE_OK || pl_invalid(path, cause.text, error);
}
