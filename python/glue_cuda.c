/* Exports what torch/_transport/nccl.py needs to make the library's own NCCL communicator. */
#include "glue.h"
#include "nccl_connect.h"

_Static_assert(sizeof(ncclUniqueId) == 128, "torch/_transport/nccl.py allows this much for an id");

pulse_status pulse_python_from_nccl_id(const void *id, int rank, int ranks, int device,
                                       const pulse_config *config, pulse_comm **comm) {
    return pl_comm_from_nccl_id(id, rank, ranks, device, config, comm);
}
