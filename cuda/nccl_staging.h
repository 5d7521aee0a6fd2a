/* Stages one exchange in device memory, as NCCL needs, and checksums each peer's device payload:
 * the packets that are sent straight from the GPU. */
#ifndef PL_CUDA_NCCL_STAGING_H
#define PL_CUDA_NCCL_STAGING_H

#include "gpu.h"
#include "transport/link.h"

enum {
    PL_PARTS = 3 /* the batch, the payload and its checksum */
};

typedef struct pl_nccl_staging {
    pl_gpu *gpu;
    pl_queue queue; /* NCCL's own stream, since a receive may block it for a long time */
    int ranks;
    const pl_link_exchange *transfer;

    /* Payloads stay until their messages are read, which may be many exchanges later. They go into
     * one of two heaps, and the other is emptied and takes over once nothing in it is in use. */
    size_t payload_heap;
    uint64_t used_until[2]; /* for each, the serial number of its last exchange, plus 1 */

    pl_mirror out;
    pl_mirror in;
    pl_mirror checks; /* empty if there is no payload */
} pl_nccl_staging;

/* Allocates the receive buffers, and enqueues the upload of the outgoing batches and the hashing
 * of the outgoing payloads. */
void pl_stage_outgoing(pl_nccl_staging *staging, const pl_link_exchange *transfer);

/* Lists, in order, the spans to send to a peer and to receive from it in the current NCCL group. A
 * span that is empty here is empty at the peer too. */
void pl_list_transfers(const pl_nccl_staging *staging, int peer, pl_span sends[PL_PARTS],
                       pl_span receives[PL_PARTS]);

/* Enqueues the hashing of the received payloads, and the download of the received batches. */
void pl_stage_incoming(pl_nccl_staging *staging);

/* Copies the received batches to the exchange's receive buffer, and marks each payload whose
 * checksum is wrong. The queue must have drained. */
void pl_deliver(const pl_nccl_staging *staging);

#endif
