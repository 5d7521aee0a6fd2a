/* The first half of a round: agree on the terms, run the pipeline, and vote. It only reads the
 * caller's buffers, and ends either with the engine ready to commit or with channel->error set. */
#ifndef PL_EXCHANGE_H
#define PL_EXCHANGE_H

#include "allreduce/engine.h"
#include "allreduce/terms.h"
#include "transport/channel.h"

typedef struct pl_exchange {
    /* For the life of the communicator. */
    pl_channel *channel;
    pl_engine *engine;
    pl_limits limits;
    uint64_t committed;     /* rounds so far */
    pl_terms *terms;        /* for each rank */
    uint64_t *fingerprints; /* for each rank */
    size_t *sizes;          /* for each rank */

    pl_tensors tensors;
    atomic_bool abort_asked; /* any thread may set it */

    size_t step;      /* the next message to post, counted from the one after the terms */
    size_t last_step; /* the vote */
    size_t lag;       /* 1 if a step is prepared while the one before is on the wire */
    bool awaiting;    /* the message before `step` has not yet arrived */
    bool prepared;    /* the work for `step` is done */
    uint64_t own_fingerprints[PL_KEPT_WINDOWS];

    double began;
    double seconds[PL_PHASES];
    pulse_stats stats;
} pl_exchange;

bool pl_exchange_init(pl_exchange *exchange, pl_channel *channel, pl_engine *engine);
void pl_exchange_release(pl_exchange *exchange);
void pl_exchange_destroy(pl_exchange *exchange);

/* Does not communicate. A bad call is reported by the exchange itself, on every rank. */
void pl_exchange_begin(pl_exchange *exchange, const pl_call *call, const pulse_config *config);

/* Goes as far as it can without waiting. PL_ARRIVED means that the round may be committed. */
pl_progress pl_exchange_advance(pl_exchange *exchange);

#endif
