/* Turns packed packets, which only the host can read, into plain ones. */
#ifndef PL_CUDA_UNPACK_H
#define PL_CUDA_UNPACK_H

#include "packet_batch.h"

/* Points each arrival that is packed at a plain packet in host memory, which lasts for this stage.
 * A failure sets the queue's error. */
void pl_unpack_arrivals(pl_gpu *gpu, pl_arrival *arrivals, size_t count);

#endif
