/* How a round is cut into chunks and windows. All ranks derive the same plan from the call header.
 *
 * A chunk is the unit of one thread's work and of one packet, and fits a core's cache. A window is
 * a run of chunks that are sent together. One window is computed while earlier ones are on the
 * wire. Sizes are in words of 64 elements. */
#ifndef PL_PLAN_H
#define PL_PLAN_H

#include "allreduce/algorithm.h"

/* Tests shrink these, to reach many windows with few elements. */
typedef struct pl_limits {
    size_t chunk_words;          /* the most words in a chunk, up to PL_CHUNK_WORDS */
    size_t min_window_chunks;    /* enough to keep threads busy */
    size_t device_window_chunks; /* the minimum on GPUs, to amortise kernel launches */
    size_t max_window_chunks;    /* bounds the size of a message, and the time between two */
    size_t windows;              /* the target: more overlap better, but each needs framing */
    size_t exchange_words;       /* the most that one message from each rank may cover together */
} pl_limits;

extern const pl_limits pl_default_limits;

typedef struct pl_plan {
    const pl_algorithm *algorithm;
    int rank;
    int ranks;
    size_t words;
    size_t chunks;
    size_t window_chunks;
    size_t windows;
    bool fills_chunks; /* all chunks but the last have PL_CHUNK_WORDS, as in an update */
} pl_plan;

pl_plan pl_make_plan(const pl_limits *limits, const pl_algorithm *algorithm, size_t elements,
                     int rank, int ranks);

/* The words of a chunk. A round's chunks differ by at most one word, and may be empty. */
pl_range pl_chunk_words(const pl_plan *plan, size_t chunk);

/* Returns the chunks of a window, or none if the window does not exist. Callers rely on that for
 * window numbers that have wrapped below 0. */
pl_range pl_window_chunks(const pl_plan *plan, size_t window);

/* Returns the shard of `rank` in a window: the chunks that it adds up. */
pl_range pl_shard(const pl_plan *plan, size_t window, int rank);

#endif
