/* Theta's fingerprint on the host: the sum of a term for each block of PL_BLOCK_WORDS. The kernel
 * that selects a whole block hashes it on the way. A block that spans tensors comes in several
 * runs, and is assembled here. */
#ifndef PL_FINGERPRINT_H
#define PL_FINGERPRINT_H

#include "allreduce/backend.h"
#include "allreduce/tensor_iter.h"

typedef struct pl_theta_block {
    _Alignas(64) float copy[PL_BLOCK_WORDS * PL_WORD];
    uint64_t hash;
} pl_theta_block;

/* pl_tensor_iter_next, for runs that stay within a block. */
static inline bool pl_next_run_in_block(pl_tensor_iter *iter) {
    return pl_tensor_iter_next(iter, PL_BLOCK_WORDS - (iter->word + iter->words) % PL_BLOCK_WORDS);
}

static inline pl_range pl_block_of_run(const pl_tensor_iter *iter) {
    size_t first = iter->word - iter->word % PL_BLOCK_WORDS;
    return (pl_range){first, PL_MIN(iter->range.count - first, PL_BLOCK_WORDS)};
}

/* Returns the `theta_hash` to give the kernel that selects the iterator's run. */
static inline uint64_t *pl_hash_of_run(pl_theta_block *block, const pl_tensor_iter *iter) {
    block->hash = 0;
    return iter->words == pl_block_of_run(iter).count ? &block->hash : NULL;
}

/* Call this after that kernel. Returns the block's term if the run ends it, and otherwise 0. */
static inline uint64_t pl_fingerprint_run(const pl_kernels *kernels, pl_theta_block *block,
                                          const pl_tensor_iter *iter) {
    const pl_range words = pl_block_of_run(iter);
    if (iter->words < words.count) {
        size_t before = iter->word - words.first;
        memcpy(block->copy + before * PL_WORD, iter->arrays.theta,
               iter->words * PL_WORD * sizeof(float));
        if (before + iter->words < words.count)
            return 0;
        block->hash = kernels->hash(block->copy, words.count * PL_WORD * sizeof(float));
    }
    return pl_hash_pair(kernels, block->hash, iter->range.first + words.first);
}

#endif
