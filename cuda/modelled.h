/* Encodes and decodes modelled (entropy-coded) packets. The device does all that reads theta, and
 * host threads do the entropy coding, so only per-entry lists are copied between them. */
#ifndef PL_CUDA_MODELLED_H
#define PL_CUDA_MODELLED_H

#include "packet_batch.h"

/* Each span is pinned memory of the size of an item's plain packet, or is empty. Where the modelled
 * packet is smaller, this writes it there and shortens the span. */
void pl_model_packets(pl_gpu *gpu, pl_slots slots, pl_batch batch, double effort, pl_span *spans);

/* Decodes each modelled arrival, and enqueues the writing of its plain packet in `heap`. Returns
 * their items, or NULL on failure. */
const pl_item *pl_unmodel_packets(pl_gpu *gpu, const pl_arrival *arrivals, size_t count,
                                  pl_heap_name heap);

#endif
