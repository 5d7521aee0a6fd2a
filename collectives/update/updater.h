/* An updater, and the interface to the work on its elements, which a back end does in host memory
 * (host_backend.c) or on a GPU. Arguments are checked, and updates are written and read, on the
 * host, whatever the back end. */
#ifndef PL_UPDATER_H
#define PL_UPDATER_H

#include "base/pool.h"
#include "update/shards.h"

/* One update's entries in one piece of the reader's shards. */
typedef struct pl_entry_list {
    struct pl_entry_list *next;
    size_t piece;
    size_t step;
    float scale;
    bool is_own;
    size_t count;
    const uint16_t *places; /* rising, and counted from the start of the piece */
    const float *values;
} pl_entry_list;

/* Valid updates, decoded into the reader's own sharding. A back end may use up the lists. */
typedef struct pl_routed {
    const pulse_step *steps;
    size_t step_count;
    bool *takes;           /* [shard * step_count + step]: an update of the step names the shard */
    pl_entry_list **lists; /* for each piece, a chain in the order in which to add them */
} pl_routed;

/* What a back end's select gives. It starts as zeros. */
typedef struct pl_selected {
    pl_span *packets; /* plain or packed, for each chunk; in host memory, until the call returns */
    uint64_t entries;
    double squares;
    /* The sum of a round's two fingerprints: of theta's blocks, and of kernels/sampling.h. */
    uint64_t fingerprint;
} pl_selected;

/* Each function but `destroy` is the rest of a public call, or one of upkeep.h, and has its
 * contract. It runs in the default floating-point modes. */
typedef struct pl_update_backend {
    /* It writes the buffers of shards->written, in those shards that have a residual. */
    bool (*select)(pulse_updater *updater, const pl_shards *shards, const pl_rule *rule,
                   pl_selected *selected, pl_error *error);
    bool (*apply)(pulse_updater *updater, const pl_shards *shards, const pl_routed *routed,
                  pl_error *error);
    /* The new weights are the theta of `onto`. `taken` has one step. */
    bool (*rebase)(pulse_updater *updater, const pl_shards *shards, const pl_shards *onto,
                   float scale, const pl_routed *taken, pl_error *error);
    /* It leaves out shards that have no residual. A message calls the new residual `what`. */
    bool (*add_residual)(pulse_updater *updater, const pl_shards *shards, const pl_shards *departed,
                         const char *what, pl_error *error);
    /* `digests` starts as zeros. */
    bool (*digest)(pulse_updater *updater, const pl_shards *shards, uint64_t *digests,
                   pl_error *error);
    bool (*copy)(pulse_updater *updater, float *to, const float *from, size_t count,
                 pl_error *error);
    void (*destroy)(pulse_updater *updater); /* frees `device`, and is called only if that is set */
} pl_update_backend;

/* One thread's scratch. */
typedef struct pl_update_worker {
    _Alignas(64) uint64_t mask[PL_CHUNK_WORDS];
    float values[PL_CHUNK_ELEMENTS + PL_SLACK];
    uint16_t places[PL_CHUNK_ELEMENTS + PL_SLACK];
    pl_codec codec;
    pl_buffer packet;
    pl_error error;
    size_t failed_job;
} pl_update_worker;

struct pulse_updater {
    const pl_update_backend *backend;
    void *device; /* the back end's own state */
    const pl_kernels *kernels;
    pl_pool *pool;
    pl_update_worker *workers; /* one for each thread of the pool */
    pl_workspace workspace;
    pl_arena arena;   /* memory for one call */
    pl_buffer update; /* the last that was selected */
};

/* Returns NULL on failure. */
pulse_updater *pl_make_updater(int threads, const pl_update_backend *backend, pl_error *error);

/* A job leaves its failure in worker->error. */
typedef bool (*pl_update_job)(void *context, pl_update_worker *worker, size_t job);

/* Runs jobs 0 to count - 1 on the updater's threads, and reports the first of them that fails.
 * Later ones may then be left out. */
bool pl_run_update_jobs(pulse_updater *updater, size_t count, pl_update_job job, void *context,
                        pl_error *error);

#endif
