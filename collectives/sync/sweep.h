/* Takes a task through the chunks of many parts, a batch at a time, on a back end. */
#ifndef PL_SWEEP_H
#define PL_SWEEP_H

#include "base/pool.h"
#include "sync/index.h"
#include "sync/steps.h"

typedef enum pl_chore {
    PL_DIGEST, /* hashes `part`, and copies it to `out` if there is one */
    PL_DIFF,   /* hashes both, and codes `part` against `base`, if there is one */
    /* In these, `part` is a patch's, and `base` is the buffer that it is for. */
    PL_CHECK, /* hashes the result, and the base if it needs one */
    PL_LIST,  /* fills the lists of chunks that are coded as steps */
    PL_WRITE  /* must not fail for lack of memory once PL_CHECK has passed */
} pl_chore;

/* A chunk's changes, in no order. Both arrays are one allocation from malloc. */
typedef struct pl_list {
    uint32_t *places;
    uint8_t *values;
} pl_list;

typedef struct pl_pair {
    const pl_part *part;
    const pl_part *base;
    pl_store *out;
    uint64_t offset;
    pl_list *lists; /* for each chunk; PL_CHECK may fill some, to spare PL_WRITE the decoding */

    uint64_t digest;
    uint64_t base_digest;
    bool malformed; /* which it also seems on the wrong base */
} pl_pair;

/* One chunk of a pair. */
typedef struct pl_piece {
    pl_pair *pair;
    size_t chunk;
    size_t size; /* in bytes */
    size_t count;
    pl_layout layout;

    uint64_t digest;
    uint64_t base_digest;
    bool malformed;
    pl_record record; /* PL_DIFF sets all but the offset */
    uint8_t *bytes;   /* PL_CHUNK_ROOM, for the record's */
    pl_error error;
} pl_piece;

enum {
    PL_CHUNK_ROOM = PL_MOST_RECORD_BYTES + PL_STEPS_SLACK + 32
};

/* One thread's scratch. It is allocated whole, but only as much is touched as the data needs. */
typedef struct pl_desk {
    const pl_kernels *kernels;
    pl_whole_codec whole;
    pl_changes changes;
    pl_changes spare;
    uint8_t *before; /* PL_CHUNK_ROOM each */
    uint8_t *after;
    uint8_t *coded;
    uint64_t *mask; /* a bit for each element */
    uint64_t *planes;
    uint32_t *totals; /* one for each word, and one more */
    void *memory;
} pl_desk;

typedef struct pl_sync_backend {
    /* Checks where a caller's buffers lie, and waits until they are ready. */
    bool (*accept)(pulse_sync *sync, const pl_checkpoint *checkpoint, pl_error *error);
    /* A failure may be told in a piece instead. */
    bool (*run)(pulse_sync *sync, pl_chore chore, pl_piece *pieces, size_t count, pl_error *error);
    void (*destroy)(pulse_sync *sync);
    size_t batch; /* the fewest pieces that it wants at a time */
} pl_sync_backend;

extern const pl_sync_backend pl_host_sync;

struct pulse_sync {
    const pl_kernels *kernels;
    pl_pool *pool;
    pl_desk *desks;
    pl_piece *pieces;
    size_t batch;
    const pl_sync_backend *backend;
    void *device;
    atomic_llong list_budget; /* bytes left for PL_CHECK's lists */

    /* Called after each batch, with the bytes of this sweep. Returns false to give up. */
    bool (*progress)(uint64_t done, uint64_t total);
};

/* Returns NULL on failure. */
pulse_sync *pl_make_sync(int threads, const pl_sync_backend *backend, pl_error *error);

/* Gets each piece in order, on the caller's thread, once its batch is done. */
typedef bool (*pl_receiver)(void *context, const pl_piece *piece, pl_error *error);

/* PL_LIST and PL_WRITE skip the chunks that stay the same. `receive` may be NULL. */
bool pl_sweep(pulse_sync *sync, pl_chore chore, pl_pair *pairs, size_t count, pl_receiver receive,
              void *context, pl_error *error);

/* Gives a checkpoint its digests, unless it has them. */
bool pl_take_digests(pulse_sync *sync, pl_checkpoint *checkpoint, pl_error *error);

/* A caller's list, on this back end. Free it whether or not this succeeds. */
bool pl_accept_tensors(pulse_sync *sync, const pulse_tensor *tensors, size_t count,
                       const char *label, pl_checkpoint *checkpoint, pl_error *error);

#endif
