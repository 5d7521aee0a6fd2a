#include "update/block.h"

#include <stdio.h>

const char *pl_block_fault(const pl_block *block) {
    size_t product = 1;
    for (int d = 0; d < block->ndim; d++) {
        size_t whole = block->whole[d];
        if (__builtin_mul_overflow(product, PL_MAX(whole, 1), &product) || product >> PL_SIZE_BITS)
            return "has 2^56 elements or more";
        if (block->offsets[d] > whole || block->shape[d] > whole - block->offsets[d])
            return "has a shard that reaches outside its whole shape";
    }
    return NULL;
}

size_t pl_block_count(const pl_block *block) {
    size_t count = 1;
    for (int d = 0; d < block->ndim; d++)
        count *= block->shape[d];
    return count;
}

bool pl_same_whole(const pl_block *a, const pl_block *b) {
    return a->ndim == b->ndim && memcmp(a->whole, b->whole, (size_t)a->ndim * sizeof(size_t)) == 0;
}

bool pl_same_block(const pl_block *a, const pl_block *b) {
    size_t size = (size_t)a->ndim * sizeof(size_t);
    return pl_same_whole(a, b) && memcmp(a->offsets, b->offsets, size) == 0 &&
           memcmp(a->shape, b->shape, size) == 0;
}

size_t pl_common_count(const pl_block *a, const pl_block *b) {
    size_t count = 1;
    for (int i = 0; i < a->ndim; i++) {
        size_t start = PL_MAX(a->offsets[i], b->offsets[i]);
        size_t end = PL_MIN(a->offsets[i] + a->shape[i], b->offsets[i] + b->shape[i]);
        count *= end - PL_MIN(start, end);
    }
    return count;
}

pl_stretch pl_find_stretch(const pl_block *from, size_t index, const pl_block *to) {
    /* Work outwards from the last dimension. `within` is the index inside the dimensions seen so
     * far, which hold `size` elements of `from` and `stride` of `to`. */
    pl_stretch found = {.count = 1, .inside = true};
    size_t within = 0;
    size_t size = 1;
    size_t stride = 1;
    bool alike = true; /* the blocks agree in those dimensions, so the stretch may go beyond them */
    for (int d = from->ndim - 1; d >= 0; d--) {
        size_t at = from->offsets[d] + index % from->shape[d];
        size_t from_end = from->offsets[d] + from->shape[d];
        size_t to_end = to->offsets[d] + to->shape[d];
        if (at < to->offsets[d] || at >= to_end) {
            size_t end = at < to->offsets[d] ? PL_MIN(to->offsets[d], from_end) : from_end;
            found = (pl_stretch){.count = (end - at) * size - within};
        } else if (alike) {
            found.count = (PL_MIN(from_end, to_end) - at) * size - within;
        }
        if (found.inside)
            found.target += (at - to->offsets[d]) * stride;
        alike = alike && from->offsets[d] == to->offsets[d] && from_end == to_end;
        within += (at - from->offsets[d]) * size;
        index /= from->shape[d];
        size *= from->shape[d];
        stride *= to->shape[d];
    }
    return found;
}

pl_shape_text pl_show_whole(const pl_block *block) {
    /* The sizes' product has at most 17 digits, so they fit. */
    pl_shape_text shown;
    size_t at = 0;
    for (int d = 0; d < block->ndim; d++)
        at += (size_t)snprintf(shown.text + at, sizeof shown.text - at, "%s%zu%s", d ? " " : "(",
                               block->whole[d], d + 1 < block->ndim ? "," : ")");
    return shown;
}
