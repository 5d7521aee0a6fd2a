/* Buffers in GPU memory. The shim links nothing of CUDA: it asks the driver only if the program has
 * loaded it, and loads libpulseloco_cuda for the first such buffer. Any thread may call these. */
#ifndef SHIM_DEVICE_H
#define SHIM_DEVICE_H

#include <stdbool.h>

#include "pulseloco.h"

bool shim_on_device(const void *buffer);

/* Collective. pulse_cuda_allreduce with PULSE_SUM. If a rank cannot load it, all are told why. */
pulse_status shim_device_allreduce(const pulse_allreduce_tensor *tensor, pulse_comm *comm);

/* These return false if the library cannot be loaded, or the GPU fails. The second takes `count`
 * floats that lie `stride` floats apart. */
bool shim_device_copy(float *to, const float *from, size_t count);
bool shim_device_sample(float *to, const float *from, size_t count, size_t stride);

#endif
