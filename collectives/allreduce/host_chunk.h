/* The host's work on one chunk: select, add up, collect and commit. Failures are left in
 * worker->error. */
#ifndef PL_HOST_CHUNK_H
#define PL_HOST_CHUNK_H

#include "allreduce/workers.h"

/* The buffers that each chunk of a window has, for its packets. */
enum {
    PL_ENTRIES_SLOT,
    PL_SUMS_SLOT,
    PL_CHUNK_SLOTS
};

/* The results for one chunk, which are kept until commit. */
typedef struct pl_chunk_result {
    uint64_t *own;        /* the mask of this rank's entries */
    pl_buffer own_values; /* only until they have been added up */
    /* Under the dithered rule: each word's quantum, and this rank's values in place of the above.
     */
    uint8_t *quanta;
    float *sent;
    pl_sparse sums;
    double squares;
} pl_chunk_result;

/* The memory that a round's jobs share. Each job writes only its own chunk's items. */
typedef struct pl_host_round {
    const pl_round_spec *spec;
    pl_workspace *workspace;
    pl_workspace *in_flight;
    pl_packets *packets;      /* of the stage that is running */
    double effort;            /* likewise */
    pl_chunk_result *results; /* for each chunk */
    pl_arena *arena;          /* holds the masks and sums of `results` */
    pl_buffer *slots;         /* PL_CHUNK_SLOTS for each chunk of a window */
} pl_host_round;

bool pl_select_chunk(const pl_host_round *host, pl_worker *worker, size_t chunk);
bool pl_add_up_chunk(const pl_host_round *host, pl_worker *worker, size_t chunk);
bool pl_collect_chunk(const pl_host_round *host, pl_worker *worker, size_t chunk);
void pl_commit_chunk(const pl_host_round *host, size_t chunk);

#endif
