/* The four things that the host does to one chunk. Failures go to worker->error. */
#ifndef PL_CHUNK_H
#define PL_CHUNK_H

#include "allreduce/workers.h"

/* Slots for each chunk of a window: its entries' packet, its sums' packet, and its own values. */
enum {
    PL_ENTRIES_SLOT,
    PL_SUMS_SLOT,
    PL_KEPT_SLOT,
    PL_CHUNK_SLOTS = PL_KEPT_SLOT + PL_KEPT_WINDOWS
};

bool pl_select_chunk(pl_engine *engine, pl_worker *worker, size_t chunk);
bool pl_add_up_chunk(pl_engine *engine, pl_worker *worker, size_t chunk);
bool pl_collect_chunk(pl_engine *engine, pl_worker *worker, size_t chunk);
void pl_commit_chunk(pl_engine *engine, size_t chunk);

#endif
