/* The caller's buffers: where they lie, and how the kernels find them. */
#ifndef PL_CUDA_BUFFERS_H
#define PL_CUDA_BUFFERS_H

#include "gpu.h"

/* Returns the GPU of the first buffer that is in device memory, or -1. Creates no CUDA context. */
int pl_gpu_of_buffers(const pl_tensors *tensors);

/* Checks one buffer, as pl_locate_buffers does. `is_pinned` is NULL unless it may be in pinned
 * memory. If `fault` gets PULSE_ERROR_ARGUMENT, its text is a clause to follow the buffer's name.
 */
bool pl_locate(const float *start, size_t count, int device, int rank, bool *is_pinned,
               pl_error *fault);

/* Checks that every buffer is aligned, and is managed memory or on `device`, which must be the
 * current GPU. An outer step's state may be pinned memory instead, which gpu->offload records. A
 * failure sets the queue's error. */
bool pl_locate_buffers(pl_gpu *gpu, int device);

/* Fails if any buffer is in device memory. This guards the calls that take host memory. */
bool pl_refuse_device_buffers(const pl_tensors *tensors, int rank, pl_error *error);

/* Resets the heaps, uploads the tables that all kernels share, and sets gpu->geometry and
 * gpu->arithmetic. It waits for the queue first, so that if the caller's stream is stuck, no kernel
 * is left queued behind it. Of the plan it reads only how the elements are cut into chunks. */
void pl_describe_buffers(pl_gpu *gpu, const pl_plan *plan);

/* Enqueues the momentum's fingerprint, and its download to the host's side of the result. */
pl_mirror pl_sample_momentum(pl_gpu *gpu);

/* An element that is out of range, and its value in each array, or 0. */
typedef struct pl_bad_element {
    size_t tensor;
    size_t index;
    float values[PL_ARRAYS];
} pl_bad_element;

/* Waits for the queue, and returns whether a kernel has found such an element. */
bool pl_find_bad_element(pl_gpu *gpu, pl_bad_element *found);

/* Sets the queue's error to name the first element that the gate found out of range. */
bool pl_blame_element(pl_gpu *gpu);

#endif
