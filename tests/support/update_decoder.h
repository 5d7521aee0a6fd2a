/* Reads updates by docs/update-format.md, a bit at a time. It shares no code with the library. */
#ifndef UPDATE_DECODER_H
#define UPDATE_DECODER_H

#include <stdbool.h>

#include "pulseloco_update.h"

typedef struct decoded_shard {
    const char *name;
    int ndim;
    size_t whole[8];
    size_t offsets[8];
    size_t shape[8];
    size_t count;
    float *values; /* dense */
} decoded_shard;

typedef struct decoded_update {
    decoded_shard *shards;
    size_t count;
    size_t entries;
    char *index;
    float *row;
} decoded_update;

/* Returns whether the update is valid. Free the result either way. */
bool decode_update(pulse_update update, decoded_update *decoded);
void free_decoded(decoded_update *decoded);

/* Rewrites the checksum of an update that a test has changed. */
void seal_update(void *data, size_t size);

#endif
