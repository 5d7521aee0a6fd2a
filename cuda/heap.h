/* An arena of device or pinned memory, whose allocations are all released together.
 *
 * A heap grows by adding blocks, and never moves an allocation. It frees blocks only when told to,
 * between rounds, because cudaFree waits for the whole GPU, and so would hang on a receive from a
 * rank that has died. */
#ifndef PL_CUDA_HEAP_H
#define PL_CUDA_HEAP_H

#include "base/workspace.h"
#include "pulseloco_cuda.h"

/* Where all of a communicator's heaps get their blocks. */
typedef struct pl_source {
    pl_workspace *in_flight; /* counts the heaps that are `is_in_flight`, with no limit */
    pl_workspace *workspace;
    pulse_cuda_allocator allocator;
    int device;
} pl_source;

typedef struct pl_heap {
    const pl_source *source;
    bool is_in_flight;
    bool pinned;
    bool grown; /* since the last trim */
    struct pl_block *blocks;
} pl_heap;

/* Validates and copies a caller's allocator. If `given` is NULL, the copy has no functions, which
 * means cudaMalloc. */
bool pl_read_allocator(const pulse_cuda_allocator *given, const char *prefix,
                       pulse_cuda_allocator *allocator, pl_error *error);

/* True if pl_heap_take could give `size` bytes without adding a block. */
bool pl_heap_has_room(pl_heap *heap, size_t size);
/* Returns memory for work in `stream`, aligned to 16 bytes, or NULL. */
void *pl_heap_take(pl_heap *heap, size_t size, cudaStream_t stream, pl_error *error);
/* Takes all allocations back, and keeps the blocks. */
void pl_heap_reset(pl_heap *heap);
/* If the heap has grown, frees the blocks that have stood empty since the last trim. */
void pl_heap_trim(pl_heap *heap);
void pl_heap_release(pl_heap *heap);
/* Leaks the blocks instead of freeing them, for when the GPU may still be using them. */
void pl_heap_abandon(pl_heap *heap);

#endif
