/* One exchange, as NCCL needs it: all in device memory, with a checksum of each peer's cargo. */
#ifndef PL_CUDA_FREIGHT_H
#define PL_CUDA_FREIGHT_H

#include "gpu.h"
#include "transport/link.h"

enum {
    PL_PARTS = 1 + PL_PIECES + 1 /* the message, the cargo and its checksum */
};

typedef struct pl_freight {
    pl_gpu *gpu;
    pl_queue queue; /* NCCL's, which a receive may hold up for long */
    int ranks;
    uint64_t serial;
    const pl_shipment *shipment;

    pl_mirror out;
    pl_mirror in;
    pl_mirror checks; /* empty if there is no cargo */
} pl_freight;

/* Finds room for all that comes in, and enqueues the copying and hashing of all that goes out. */
void pl_load(pl_freight *freight, const pl_shipment *shipment);

/* What to send to a peer and to receive from it in this slice, in order. Empty parts are so at both
 * ends. */
void pl_parts(const pl_freight *freight, int peer, pl_span sends[PL_PARTS],
              pl_span receives[PL_PARTS]);

/* Enqueues the hashing and copying of all that came in. */
void pl_unload(pl_freight *freight);

/* Once the queue has drained, gives the messages to the exchange, and marks damaged cargo. */
void pl_deliver(const pl_freight *freight);

#endif
