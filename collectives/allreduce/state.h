/* The all-reduce's state in a communicator. */
#ifndef PL_ALLREDUCE_STATE_H
#define PL_ALLREDUCE_STATE_H

#include "allreduce/gather_bytes.h"
#include "allreduce/pipeline.h"
#include "allreduce/workers.h"

/* The handle of the communicator's one round, whose state is comm->round_state. */
struct pulse_round {
    pulse_comm *comm;
    bool is_allgather; /* `gather` runs it, and not `pipeline` */
    /* While a background thread runs the round, the caller's thread may use only the atomic
     * fields of the round and the communicator to reach it. */
    bool in_background;
    pthread_t thread;
    atomic_bool awaited;
    _Atomic pl_progress progress;
};

typedef struct pl_allreduce {
    pulse_round round;
    pl_pipeline pipeline;
    pl_gather gather;
    pl_workers workers;
    pl_backend *host;
    pl_backend *device; /* NULL until a GPU is used */
    pulse_stats stats;  /* of the last round that all ranks accepted */
    bool warned_of_density;
    bool warned_of_tcp;
} pl_allreduce;

/* Returns NULL if out of memory. */
pl_allreduce *pl_allreduce_create(pulse_comm *comm);
/* NULL is ignored. */
void pl_allreduce_destroy(pl_allreduce *self);

/* Frees the memory that rounds reuse. */
void pl_allreduce_release(pl_allreduce *self);
/* Like pl_allreduce_release, but keeps the tensor list, which a round that has just been accepted
 * still needs. */
void pl_allreduce_release_buffers(pl_allreduce *self);

#endif
