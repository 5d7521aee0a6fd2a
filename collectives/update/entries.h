/* Decodes and checks one chunk of an update. It is safe on any bytes, and fails with a clause for
 * the caller to quote. */
#ifndef PL_UPDATE_ENTRIES_H
#define PL_UPDATE_ENTRIES_H

#include "update/shards.h"

typedef struct pl_entries {
    size_t count;
    uint64_t *mask; /* scratch of PL_CHUNK_WORDS words */
    /* Each of these has room for PL_CHUNK_ELEMENTS + PL_SLACK items. Places rise. */
    uint16_t *places;
    float *values;
} pl_entries;

/* pl_decode, for the kinds of packet and the values that an update may hold. */
bool pl_read_entries(pl_codec *codec, size_t words, pl_span packet, pl_entries *entries,
                     pl_error *error);

#endif
