#include "update/shards.h"

#include <math.h>
#include <stdlib.h>

static const char *const buffer_names[PL_ARRAYS] = {"local", "momentum", "theta", "residual"};

static bool read_block(const pulse_shard *given, pl_block *block, pl_error *error) {
    const pulse_status bad = PULSE_ERROR_ARGUMENT;
    if (given->ndim < 0 || given->ndim > PL_BLOCK_DIMENSIONS)
        return pl_fail(error, bad, "tensor \"%.160s\" has %d dimensions; it may have 0 to %d",
                       given->name, given->ndim, PL_BLOCK_DIMENSIONS);
    *block = (pl_block){.ndim = PL_MAX(given->ndim, 1), .whole = {1}, .shape = {1}};
    if (given->ndim == 0)
        return true;
    if (!given->shape)
        return pl_fail(error, bad, "the shape of tensor \"%.160s\" is NULL", given->name);
    if (!given->offsets != !given->whole_shape)
        return pl_fail(error, bad,
                       "tensor \"%.160s\" needs both offsets and whole_shape, or neither",
                       given->name);
    bool is_empty = false;
    for (int d = 0; d < given->ndim; d++)
        is_empty |= given->shape[d] == 0;
    /* An empty shard lies nowhere, and frameworks give it all sorts of offsets. */
    for (int d = 0; d < given->ndim; d++) {
        block->whole[d] = given->offsets ? given->whole_shape[d] : given->shape[d];
        block->offsets[d] = given->offsets && !is_empty ? given->offsets[d] : 0;
        block->shape[d] = is_empty ? 0 : given->shape[d];
    }
    const char *fault = pl_block_fault(block);
    return !fault || pl_fail(error, bad, "tensor \"%.160s\" %s", given->name, fault);
}

static bool read_buffers(const pulse_shard *given, const char *list, pl_usage usage,
                         pl_tensor *tensor, pl_error *error) {
    float *const buffers[PL_ARRAYS] = {given->local, given->momentum, given->theta,
                                       given->residual};
    for (unsigned array = 0; array < PL_ARRAYS && tensor->count > 0; array++) {
        if (!buffers[array] && usage.needed >> array & 1)
            return pl_fail(error, PULSE_ERROR_ARGUMENT, "%s of tensor \"%.160s\" is NULL in %s",
                           buffer_names[array], given->name, list);
        if ((usage.needed | usage.optional) >> array & 1)
            tensor->arrays.all[array] = buffers[array];
    }
    return true;
}

static int by_name(const void *left, const void *right) {
    return strcmp((*(const pl_shard_place *const *)left)->name,
                  (*(const pl_shard_place *const *)right)->name);
}

static bool sort_names(pl_shards *shards, const char *list, pl_error *error) {
    const pl_shard_place **sorted = shards->by_name;
    qsort(sorted, shards->tensors.count, sizeof(pl_shard_place *), by_name);
    for (size_t i = 1; i < shards->tensors.count; i++)
        if (by_name(sorted + i - 1, sorted + i) == 0)
            return pl_fail(error, PULSE_ERROR_ARGUMENT, "tensor \"%.160s\" is in %s twice",
                           sorted[i]->name, list);
    return true;
}

static bool cut_pieces(pl_shards *shards, pl_error *error) {
    pl_piece *next = shards->pieces = calloc(shards->piece_count + 1, sizeof *next);
    if (!next)
        return pl_lacks_memory(error);
    for (size_t shard = 0; shard < shards->tensors.count; shard++) {
        size_t count = shards->tensors.items[shard].count;
        for (size_t first = 0; first < count; first += PL_CHUNK_ELEMENTS)
            *next++ = (pl_piece){shard, first, PL_MIN(count - first, PL_CHUNK_ELEMENTS)};
    }
    return true;
}

bool pl_accept_shards(const pulse_shard *given, size_t count, const char *list, pl_usage usage,
                      pl_shards *shards, pl_error *error) {
    *shards = (pl_shards){.tensors = {.form = PL_FORM_STEP, .is_list = true, .count = count},
                          .written = usage.written};
    if (count > 0 && !given)
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "%s is NULL, and count is not 0", list);
    pl_tensors *tensors = &shards->tensors;
    tensors->items = calloc(PL_MAX(count, 1), sizeof(pl_tensor));
    shards->places = calloc(PL_MAX(count, 1), sizeof(pl_shard_place));
    shards->by_name = calloc(PL_MAX(count, 1), sizeof(pl_shard_place *));
    if (!tensors->items || !shards->places || !shards->by_name)
        return pl_lacks_memory(error);
    for (size_t i = 0; i < count; i++) {
        pl_shard_place *place = &shards->places[i];
        pl_tensor *tensor = &tensors->items[i];
        if (!given[i].name)
            return pl_fail(error, PULSE_ERROR_ARGUMENT, "%s[%zu].name is NULL", list, i);
        if (!read_block(&given[i], &place->block, error))
            return false;
        place->name = given[i].name;
        place->first_piece = shards->piece_count;
        shards->by_name[i] = place;
        tensor->count = pl_block_count(&place->block);
        tensor->first = pl_shards_words(shards) * PL_WORD;
        if (!read_buffers(&given[i], list, usage, tensor, error))
            return false;
        tensors->elements += tensor->count;
        tensors->extent = tensor->first + tensor->count;
        shards->piece_count += pl_ceil_div(tensor->count, PL_CHUNK_ELEMENTS);
        if (tensors->extent >> PL_SIZE_BITS)
            return pl_fail(error, PULSE_ERROR_ARGUMENT, "%s has more elements than memory holds",
                           list);
    }
    return sort_names(shards, list, error) && cut_pieces(shards, error);
}

void pl_free_shards(pl_shards *shards) {
    free(shards->tensors.items);
    free(shards->places);
    free(shards->by_name);
    free(shards->pieces);
}

const pl_shard_place *pl_find_shard(const pl_shards *shards, const char *name) {
    const pl_shard_place *key = &(pl_shard_place){.name = name};
    const pl_shard_place **found =
        bsearch(&key, shards->by_name, shards->tensors.count, sizeof(pl_shard_place *), by_name);
    return found ? *found : NULL;
}

/* The addresses of one buffer. */
typedef struct extent {
    uintptr_t start;
    uintptr_t end;
    bool written;
    const char *owner;
    const char *buffer;
    const char *tensor;
} extent;

static extent *list_extents(const pl_shards *shards, const char *owner, extent *next) {
    for (size_t i = 0; i < shards->tensors.count; i++) {
        const pl_tensor *tensor = &shards->tensors.items[i];
        for (unsigned array = 0; array < PL_ARRAYS; array++) {
            uintptr_t start = (uintptr_t)tensor->arrays.all[array];
            if (start)
                *next++ = (extent){start,
                                   start + tensor->count * sizeof(float),
                                   shards->written >> array & 1,
                                   owner,
                                   buffer_names[array],
                                   shards->places[i].name};
        }
    }
    return next;
}

static int by_start(const void *left, const void *right) {
    const extent *a = left;
    const extent *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

bool pl_check_overlap(const pl_shards *shards, const pl_shards *sources, const char *source_name,
                      pl_error *error) {
    extent *all = calloc(2 * shards->tensors.count + 1, PL_ARRAYS * sizeof *all);
    if (!all)
        return pl_lacks_memory(error);
    extent *end = list_extents(shards, "", all);
    if (sources)
        end = list_extents(sources, source_name, end);
    qsort(all, (size_t)(end - all), sizeof *all, by_start);
    /* Up to the first fault, a written buffer ends before the next begins. So it is enough to
     * compare each with the earlier one that reaches furthest. */
    const extent *a = all;
    const extent *b = all + 1;
    for (; b < end && !(b->start < a->end && (a->written || b->written)); b++)
        a = b->end > a->end ? b : a;
    bool apart =
        b >= end || pl_fail(error, PULSE_ERROR_ARGUMENT,
                            "%s%s of tensor \"%.100s\" overlaps %s%s of tensor \"%.100s\"%s",
                            a->owner, a->buffer, a->tensor, b->owner, b->buffer, b->tensor,
                            a->buffer == b->buffer ? "; list tied weights once" : "");
    free(all);
    return apart;
}

bool pl_blame_value(const pl_shards *shards, size_t shard, const char *what, size_t index,
                    float value, pl_error *error) {
    return pl_fail(error, PULSE_ERROR_RANGE,
                   "tensor \"%.160s\": %s[%zu] is %s; values must be finite, and below 2^100",
                   shards->places[shard].name, what, index,
                   isnan(value)   ? "NaN"
                   : isinf(value) ? "infinite (Inf)"
                                  : "too large");
}
