/* Creates a communicator from an NCCL unique id. This is for the Python package, which cannot reach
 * the NCCL communicator inside a process group. */
#ifndef PL_CUDA_NCCL_CONNECT_H
#define PL_CUDA_NCCL_CONNECT_H

#include "pulseloco_cuda.h"

/* Collective. As pulse_comm_from_nccl, on a new NCCL communicator with this rank on `device`. */
pulse_status pl_comm_from_nccl_id(const ncclUniqueId *id, int rank, int ranks, int device,
                                  const pulse_config *config, pulse_comm **comm);

#endif
