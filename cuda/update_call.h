/* What every call of an updater does on the GPU, around its own kernels. A call is described as a
 * round of one rank, so that it shares the round's tables, heaps and offloading. */
#ifndef PL_CUDA_UPDATE_CALL_H
#define PL_CUDA_UPDATE_CALL_H

#include "buffers.h"
#include "offload.h"
#include "update/updater.h"

/* The `device` of a pulse_updater. */
typedef struct pl_update_gpu {
    pl_gpu gpu;
    /* Tests shrink these two. A window has at most so many chunks, and in apply at most so many
     * bytes of entries, unless it is one chunk. */
    size_t window_chunks;
    size_t window_bytes;

    /* The rest belongs to the current call. */
    const pl_shards *shards;
    pl_round_spec spec; /* its tensors are copies of the shards', which the call may change */
    pl_scope previous;
    bool has_written;
} pl_update_gpu;

/* Makes the GPU current, checks where the buffers lie, and waits for the caller's stream. Returns
 * false on failure, or if there are no elements. Failures collect in the queue until pl_end_update,
 * which must follow whatever this returns. */
bool pl_begin_update(pl_update_gpu *self, const pl_shards *shards);
/* Waits for the queue, and reports its failure. */
bool pl_end_update(pl_update_gpu *self, pl_error *error);

/* Checks where further buffers lie, whose names start with `owner`. The call's kernels will then
 * reach pinned memory directly, since the offload has no room for these. */
bool pl_add_sources(pl_update_gpu *self, const pl_shards *sources, const char *owner);

/* Lays the tensors out anew with each at the start of a chunk, so that chunks are pieces. */
void pl_align_to_chunks(pl_update_gpu *self);

/* Cuts the tensors into chunks and windows, and uploads their tables. Returns false on failure, or
 * if there are no elements. */
bool pl_plan_update(pl_update_gpu *self, size_t window_chunks);

/* pl_enqueue_pass, for one that may write the caller's buffers. */
void pl_enqueue_writes(pl_update_gpu *self, pl_range windows, unsigned reads, unsigned writes,
                       pl_pass pass, const void *context);

/* Sets the queue's error to name an element's shard, and `what` in it is out of range. */
void pl_blame_bad_element(pl_update_gpu *self, pl_bad_element found, const char *what, float value);

#endif
