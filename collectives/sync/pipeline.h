/* Runs one operation (hash, diff, check, list or write) over the chunks of many parts, a batch at a
 * time, on the CPU or GPU back end. */
#ifndef PL_SYNC_PIPELINE_H
#define PL_SYNC_PIPELINE_H

#include "base/pool.h"
#include "sync/delta_codec.h"
#include "sync/patch_index.h"

typedef enum pl_sync_op {
    PL_DIGEST, /* hashes `part`, and copies it to `out` if there is one */
    PL_DIFF,   /* hashes `part` and any `base`, and encodes `part` against `base` */
    /* In the remaining operations, `part` belongs to a patch, and `base` is the buffer that it
     * applies to. */
    PL_CHECK,        /* hashes the result without writing it, and the base if the patch needs one */
    PL_LIST_CHANGES, /* fills the pl_list of each chunk that is coded as deltas */
    PL_WRITE_RESULT  /* writes the result; must not run out of memory once PL_CHECK has passed */
} pl_sync_op;

/* A chunk's changed elements, unsorted: their indices in the chunk (`places`) and their new values.
 * Both arrays are in one allocation from malloc, which starts at `places`. */
typedef struct pl_list {
    uint32_t *places;
    uint8_t *values;
    uint8_t *packed; /* from malloc: the changes as PL_CHECK keeps them, in packed_changes.h */
} pl_list;

/* The operands of an operation on one part, and its results, summed over the part's chunks. */
typedef struct pl_pair {
    const pl_part *part;
    const pl_part *base;
    size_t first_chunk; /* the chunks before it are left out */
    pl_store *out;
    uint64_t offset;
    pl_list
        *lists; /* for each chunk; PL_CHECK may pack some, to spare PL_WRITE_RESULT the decoding */

    uint64_t digest;
    uint64_t base_digest;
    bool malformed; /* a record did not decode, which a wrong base can also cause */
} pl_pair;

/* The operands and results of an operation on one chunk of a pair. */
typedef struct pl_chunk_job {
    pl_pair *pair;
    size_t chunk;
    size_t size; /* in bytes */
    size_t count;
    pl_layout layout;

    uint64_t digest;
    uint64_t base_digest;
    bool malformed;
    pl_record record; /* PL_DIFF sets all but the offset */
    uint8_t *bytes;   /* PL_CHUNK_ROOM bytes, for the record that PL_DIFF encodes */
    pl_error error;
} pl_chunk_job;

enum {
    PL_CHUNK_ROOM = PL_MOST_RECORD_BYTES + PL_DELTA_SLACK + 32
};

/* One thread's scratch. It is allocated for the worst case, but only as much is touched as the data
 * needs. */
typedef struct pl_sync_worker {
    const pl_kernels *kernels;
    pl_raw_codec raw;
    pl_changes changes;
    pl_changes spare;
    uint8_t *before; /* `before`, `after` and `coded` have PL_CHUNK_ROOM bytes each */
    uint8_t *after;
    uint8_t *coded;
    uint64_t *mask; /* a bit for each element */
    uint8_t *block; /* PL_BLOCK_BYTES */
    pl_block_changes *block_changes;
    void *memory;
} pl_sync_worker;

typedef struct pl_sync_backend {
    /* Checks where a caller's buffers lie, and waits until they are ready. */
    bool (*accept)(pulse_sync *sync, const pl_checkpoint *checkpoint, pl_error *error);
    /* Runs a batch of jobs. It may report a failure in a job's error and still return true. */
    bool (*run)(pulse_sync *sync, pl_sync_op op, pl_chunk_job *jobs, size_t count, pl_error *error);
    void (*destroy)(pulse_sync *sync);
    size_t batch;                          /* jobs; 0 for a few for each thread */
    const struct pl_segment_ops *segments; /* NULL if its buffers are in host memory */
    /* If this is set, `run` leaves PL_DIFF's records to it, so that a large batch needs no room for
     * them all. It encodes the first few of the batch's remaining jobs, and returns how many, or 0
     * on failure. It owns their `bytes`, which last until the next call. */
    size_t (*encode)(pulse_sync *sync, pl_chunk_job *jobs, size_t count, pl_error *error);
} pl_sync_backend;

extern const pl_sync_backend pl_host_sync;

struct pulse_sync {
    const pl_kernels *kernels;
    pl_pool *pool;
    pl_sync_worker *workers;
    pl_chunk_job *jobs;
    size_t batch;
    const pl_sync_backend *backend;
    void *device;
    pl_store histories;       /* what pl_publish remembers of each chain */
    atomic_llong list_budget; /* bytes left for PL_CHECK's lists */

    /* Called after each batch, with the bytes done and the total for the current operation. Returns
     * false to abort it. */
    bool (*progress)(uint64_t done, uint64_t total);
};

/* Returns NULL on failure. */
pulse_sync *pl_make_sync(int threads, const pl_sync_backend *backend, pl_error *error);

/* A callback that gets each job in order, on the caller's thread, once its batch is done. */
typedef bool (*pl_receiver)(void *context, const pl_chunk_job *job, pl_error *error);

/* Runs an operation on every chunk of the pairs, except that PL_LIST_CHANGES and PL_WRITE_RESULT
 * skip unchanged chunks. `receive` may be NULL. */
bool pl_run_op(pulse_sync *sync, pl_sync_op op, pl_pair *pairs, size_t count, pl_receiver receive,
               void *context, pl_error *error);

/* Gives a checkpoint its digests, unless it has them. */
bool pl_take_digests(pulse_sync *sync, pl_checkpoint *checkpoint, pl_error *error);

/* Makes a checkpoint of a caller's tensor list, and has the back end check the buffers. Free the
 * checkpoint whether or not this succeeds. */
bool pl_accept_tensors(pulse_sync *sync, const pulse_tensor *tensors, size_t count,
                       const char *label, pl_checkpoint *checkpoint, pl_error *error);

#endif
