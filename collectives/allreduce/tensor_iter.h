/* Iterates over a range of a tensor list's elements in runs of whole words, which is what the
 * kernels take. A word that crosses the end of a tensor is staged: copied to a zero-padded buffer
 * in the iterator. All other words are used in place. */
#ifndef PL_TENSOR_ITER_H
#define PL_TENSOR_ITER_H

#include "allreduce/call.h"
#include "allreduce/plan.h"

typedef struct pl_tensor_iter {
    /* The current run. */
    pl_arrays arrays;
    size_t word; /* counted from the start of the range */
    size_t words;
    size_t offset; /* of its first element, in that element's tensor */
    bool staged;

    const pl_tensors *tensors;
    pl_range range;
    unsigned wanted; /* the arrays to stage, a bit each */
    size_t tensor;
    _Alignas(64) float staging[PL_ARRAYS][PL_WORD];
} pl_tensor_iter;

/* `words` counts from the start of the list. `wanted` has a bit for each array to copy when a word
 * is staged; the other arrays' copies are zeros. */
void pl_tensor_iter_start(pl_tensor_iter *iter, const pl_tensors *tensors, pl_range words,
                          unsigned wanted);

/* Moves to the next run, of at most `max_words`. Returns false at the end. */
bool pl_tensor_iter_next(pl_tensor_iter *iter, size_t max_words);

/* If the run is staged, copies the arrays that commit writes back to the tensors. */
void pl_tensor_iter_write_back(pl_tensor_iter *iter);

#endif
