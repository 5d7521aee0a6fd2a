/* Moves packets between the device, where all are plain, and the messages, where they may be
 * of any kind. */
#ifndef PL_CUDA_TRANSFER_H
#define PL_CUDA_TRANSFER_H

#include "packet_batch.h"

/* Gives each item that is not in `unwanted` a span to send, which may be read once the queue has
 * drained. The items' plain packets must be in `buffer`, and their entries still in `slots`.
 * Under the gate, packets that `effort` would have packed stay plain. */
void pl_export_packets(pl_gpu *gpu, pl_slots slots, pl_batch batch, pl_mirror buffer,
                       pl_range unwanted, double effort, pl_span *out);

/* Enqueues the work that validates the arrivals and fills their views. Pass the result to
 * pl_check_imports. With `heap` PL_ROUND the views last until commit, and with PL_SCRATCH only for
 * this stage. */
pl_batch pl_import_packets(pl_gpu *gpu, pl_arrival *arrivals, size_t count, pl_heap_name heap);

/* Waits for the queue, and sets its error to name the sender of the first invalid packet. */
bool pl_check_imports(pl_gpu *gpu, const pl_arrival *arrivals, pl_batch batch);

/* Enqueues the filling of the views of items that have been uploaded. */
void pl_inspect(pl_gpu *gpu, pl_batch batch);

#endif
