/* A block of a tensor, and where one block's elements lie in another. */
#ifndef PL_BLOCK_H
#define PL_BLOCK_H

#include "base/bytes.h"

enum {
    PL_BLOCK_DIMENSIONS = 8,
    PL_SIZE_BITS = 56 /* the product of a whole shape's non-zero sizes is below 2^56 */
};

/* A scalar is kept as a tensor of shape (1). */
typedef struct pl_block {
    int ndim;
    size_t whole[PL_BLOCK_DIMENSIONS];
    size_t offsets[PL_BLOCK_DIMENSIONS];
    size_t shape[PL_BLOCK_DIMENSIONS];
} pl_block;

/* Returns what is wrong with a block, as a clause, or NULL. The functions below need valid ones. */
const char *pl_block_fault(const pl_block *block);

size_t pl_block_count(const pl_block *block);
bool pl_same_whole(const pl_block *a, const pl_block *b);
bool pl_same_block(const pl_block *a, const pl_block *b);
/* Counts the elements that two blocks of the same whole shape both have. */
size_t pl_common_count(const pl_block *a, const pl_block *b);

/* Consecutive elements of one block that are consecutive in another too, or all outside it. */
typedef struct pl_stretch {
    size_t count;
    bool inside;
    size_t target; /* if so, the first one's index there */
} pl_stretch;

/* Returns a stretch that starts at `index` of `from`. Both are blocks of the same whole shape. */
pl_stretch pl_find_stretch(const pl_block *from, size_t index, const pl_block *to);

typedef struct pl_shape_text {
    char text[112];
} pl_shape_text;

/* Writes the whole shape as "(3, 4)". */
pl_shape_text pl_show_whole(const pl_block *block);

#endif
