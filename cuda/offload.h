/* Runs the kernels that pass over all elements when an outer step's state lies in pinned host
 * memory.
 *
 * The state goes through the device a *piece* of some chunks at a time. Two streams take turns,
 * each with room for one piece, so one's copies run beside the other's kernel. Kernels that read
 * little, such as the momentum's sample, reach pinned memory directly. */
#ifndef PL_CUDA_OFFLOAD_H
#define PL_CUDA_OFFLOAD_H

#include "gpu.h"

/* Allocates the pieces' room and uploads their tensor tables, if any array is in host memory. Call
 * it once the buffers are described. */
void pl_prepare_offload(pl_gpu *gpu);

/* Enqueues one kernel launch, on some chunks whose arrays `geometry` describes. */
typedef void (*pl_pass)(pl_gpu *gpu, pl_geometry geometry, pl_range chunks, const void *context);

/* Sets of arrays. */
enum {
    PL_ALL_ARRAYS = (1 << PL_GPU_ARRAYS) - 1,
    PL_SELECTION_ARRAYS = PL_ALL_ARRAYS & ~(1 << PL_GPU_OUTPUT)
};

/* Enqueues a pass over some windows' chunks: at one go if all is on the device, and otherwise for
 * each piece. Of the arrays in host memory, those that it `reads` are copied to the device first,
 * and those that it `writes` are copied back. Later work in the queue comes after all of it. */
void pl_enqueue_pass(pl_gpu *gpu, pl_range windows, unsigned reads, unsigned writes, pl_pass pass,
                     const void *context);

#endif
