/* Turns the entries that a kernel has left in slots into packets on the device. The host waits
 * once, for their sizes. */
#ifndef PL_CUDA_ENCODING_H
#define PL_CUDA_ENCODING_H

#include "packet_batch.h"

/* The entries of some chunks, from selection or adding up until they are packets. */
typedef struct pl_entries {
    pl_range chunks;
    pl_slots slots;
    pl_tally *tallies; /* on the device, for each tile */
    bool has_hashes;   /* the tallies have theta's */

    /* pl_measure sets these. */
    pl_encode_args args;
    const pl_packet_size *sizes; /* in host memory, for each chunk */
    pl_totals totals;
    uint64_t count;

    /* pl_write_packets sets these. */
    pl_batch batch;   /* an item for each chunk */
    pl_mirror buffer; /* the packets, end to end; it has no host side */
} pl_entries;

/* Allocates the slots and tallies for a kernel to write. Its bit masks go to `bits`. */
pl_entries pl_take_entries(pl_gpu *gpu, pl_range chunks, uint16_t *bits);

/* The arguments of a kernel that selects some of the entries' chunks. */
pl_gate_args pl_gate_arguments(const pl_gpu *gpu, pl_geometry geometry, pl_range chunks,
                               const pl_entries *entries);

/* Sizes the packets, which are packed if `packs` is set and that makes them smaller, and waits for
 * the queue. */
bool pl_measure(pl_gpu *gpu, pl_entries *entries, bool packs);

/* Enqueues the writing of the packets into `heap`, and describes each in `written`. If all are
 * packed, the work uses no pinned memory, so the stage may end before it does. */
void pl_write_packets(pl_gpu *gpu, pl_entries *entries, pl_heap_name heap, pl_arrival *written);

#endif
