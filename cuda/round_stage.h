/* Runs one stage of a round on the GPU: gating, adding up and decoding. */
#ifndef PL_CUDA_ROUND_STAGE_H
#define PL_CUDA_ROUND_STAGE_H

#include "gpu.h"

/* Does the work of pl_backend's `run`. A failure sets the queue's error, and may leave work in the
 * queue. */
void pl_run_stage(pl_gpu *gpu, pl_stage stage, pl_packets *packets, double *seconds);

#endif
