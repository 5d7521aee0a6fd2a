/* Chooses the all-reduce algorithm that is predicted to end sooner. A rank starts to send before it
 * has heard from the others, so the choice rests only on what all ranks know already: the totals of
 * an earlier round of the same size, and the link's speed. */
#ifndef PL_CHOOSE_ALGORITHM_H
#define PL_CHOOSE_ALGORITHM_H

#include "allreduce/algorithm.h"
#include "transport/meter.h"

enum {
    PL_REMEMBERED_SIZES = 16
};

typedef struct pl_round_totals {
    uint64_t elements;
    uint64_t selected; /* by all ranks together */
    uint64_t in_union;
} pl_round_totals;

/* The latest round of each size, most recent first. It starts zero-initialised. */
typedef struct pl_history {
    pl_round_totals rounds[PL_REMEMBERED_SIZES];
} pl_history;

/* Every rank must call this for the same rounds. */
void pl_remember_round(pl_history *history, pl_round_totals totals);

/* `extra_trips` is how many more round trips split takes on this transport. */
const pl_algorithm *pl_choose_algorithm(const pl_history *history, uint64_t elements, bool dithered,
                                        int ranks, pl_link_speed speed, double extra_trips);

#endif
