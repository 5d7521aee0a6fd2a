/* The passes of an overlapped outer step, in host memory. */
#ifndef PL_HOST_OVERLAP_H
#define PL_HOST_OVERLAP_H

#include "allreduce/call.h"
#include "base/pool.h"
#include "kernels/overlap.h"

/* Runs a pass over the tensors that have local weights. Only PL_CHECK_RANGE can fail. */
bool pl_run_overlap_pass(pl_overlap_pass pass, const pl_tensors *tensors, pl_pool *pool, int rank,
                         pl_error *error);

#endif
