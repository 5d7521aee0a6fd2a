/* Adds a step to a chain. */
#ifndef PL_PUBLISH_H
#define PL_PUBLISH_H

#include "sync/pipeline.h"

typedef struct pl_step_mark {
    uint64_t is_set;
    uint64_t step;
    uint64_t digest;
} pl_step_mark;

/* What a publisher remembers of a chain, to tell its own steps from another run's. It is all zeros
 * in a new one, which may take over any chain. */
typedef struct pl_history {
    pl_step_mark published;
    pl_step_mark attempted; /* a step may be in the chain though its call failed */
} pl_history;

/* A publisher that lasts for more than one step. */
typedef struct pl_publisher {
    pl_history *history;
    /* A base that holds the latest step shows that the caller means to go on from it. */
    bool base_takes_over;
    /* If this is not NULL and a file is written, it receives that file, open: the patch if there is
     * one, and otherwise the anchor. */
    pl_store *written;
    bool has_published; /* set if the step is in the chain, even if the call then fails */
} pl_publisher;

/* Does the work of pulse_chain_publish, but does not update the snapshot `base`. That and
 * `publisher` may be NULL. */
bool pl_publish(pulse_sync *sync, const char *directory, pl_checkpoint *base, pl_checkpoint *next,
                uint64_t step, const pulse_chain_config *config, pulse_sync_report *report,
                pl_publisher *publisher, pl_error *error);

#endif
