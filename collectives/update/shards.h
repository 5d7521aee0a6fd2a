/* A caller's list of shards, checked and copied. */
#ifndef PL_SHARDS_H
#define PL_SHARDS_H

#include "allreduce/call.h"
#include "codec/codec.h"
#include "pulseloco_update.h"
#include "update/block.h"

enum {
    PL_CHUNK_ELEMENTS = PL_CHUNK_WORDS * PL_WORD
};

/* Sets of a shard's buffers. */
enum {
    PL_USES_LOCAL = 1 << PL_INPUT,
    PL_USES_MOMENTUM = 1 << PL_OUTPUT,
    PL_USES_THETA = 1 << PL_THETA,
    PL_USES_RESIDUAL = 1 << PL_RESIDUAL
};

/* What a call does with each shard's buffers. */
typedef struct pl_usage {
    unsigned needed;
    unsigned optional;
    unsigned written;
} pl_usage;

typedef struct pl_shard_place {
    const char *name;
    pl_block block;
    size_t first_piece;
} pl_shard_place;

/* A *piece* is a job's worth of one shard: PL_CHUNK_ELEMENTS elements, or fewer at its end. */
typedef struct pl_piece {
    size_t shard;
    size_t first;
    size_t count;
} pl_piece;

typedef struct pl_shards {
    /* The buffers, laid end to end with each shard at the start of a word. That is the layout of a
     * dithered round, and of an update's chunks. Buffers that the call does not use are NULL. */
    pl_tensors tensors;
    unsigned written;
    pl_shard_place *places; /* one for each tensor */
    const pl_shard_place **by_name;
    pl_piece *pieces;
    size_t piece_count;
} pl_shards;

/* `list` is the argument's name, for messages. Free the shards whether or not this succeeds. */
bool pl_accept_shards(const pulse_shard *given, size_t count, const char *list, pl_usage usage,
                      pl_shards *shards, pl_error *error);
void pl_free_shards(pl_shards *shards);

/* Fails if a buffer that is written overlaps any other. `sources` is NULL, or holds more buffers
 * for the same shards, which messages call `source_name`. */
bool pl_check_overlap(const pl_shards *shards, const pl_shards *sources, const char *source_name,
                      pl_error *error);

/* Returns NULL if no shard has that name. */
const pl_shard_place *pl_find_shard(const pl_shards *shards, const char *name);

/* Fails with PULSE_ERROR_RANGE. `what` is the value's name, and `index` counts in the shard. */
bool pl_blame_value(const pl_shards *shards, size_t shard, const char *what, size_t index,
                    float value, pl_error *error);

static inline size_t pl_shards_words(const pl_shards *shards) {
    return pl_ceil_div(shards->tensors.extent, PL_WORD);
}

/* A shard's buffers, from its element `first` on. */
static inline pl_arrays pl_shard_arrays(const pl_shards *shards, size_t shard, size_t first) {
    pl_arrays arrays = shards->tensors.items[shard].arrays;
    for (unsigned array = 0; array < PL_ARRAYS; array++)
        if (arrays.all[array])
            arrays.all[array] += first;
    return arrays;
}

static inline bool pl_lacks_memory(pl_error *error) {
    return pl_fail(error, PULSE_ERROR_MEMORY, "out of memory");
}

#endif
