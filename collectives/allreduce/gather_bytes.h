/* Runs an all-gather of bytes up to its commit, as the pipeline runs an all-reduce. A rank sends
 * its call header, which has its size, and then its bytes, without waiting for the others. It votes
 * once it has the bytes of all. */
#ifndef PL_GATHER_BYTES_H
#define PL_GATHER_BYTES_H

#include "comm/comm.h"

/* This rank's copy of one rank's bytes. */
typedef struct pl_gathered {
    pl_buffer memory;
    bool is_expected; /* `size` is known, and `memory` has room for it */
    size_t size;
    size_t copied;
} pl_gathered;

typedef struct pl_gather {
    pulse_comm *comm;
    pl_gathered *from; /* for each rank */
    bool is_committed; /* `from` has the result of the last all-gather */

    /* The rest belongs to the current call. */
    const uint8_t *data;
    bool has_opened;
    bool has_agreed; /* all call headers have come, and are those of an all-gather */
    double began;
    pulse_stats stats;
} pl_gather;

/* Returns false if out of memory. Call pl_gather_destroy even then. */
bool pl_gather_init(pl_gather *gather, pulse_comm *comm);
void pl_gather_destroy(pl_gather *gather);

/* Frees the gathered bytes. */
void pl_gather_release(pl_gather *gather);

/* These are like pl_pipeline_begin and pl_pipeline_advance. */
void pl_gather_begin(pl_gather *gather, const void *data, size_t size);
pl_progress pl_gather_advance(pl_gather *gather);

/* What pulse_comm_gathered gives. */
pl_span pl_gather_result(const pl_gather *gather, int rank);

#endif
