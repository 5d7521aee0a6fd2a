/* Writes and parses a patch's index, in its uncompressed form. */
#ifndef PL_PATCH_INDEX_H
#define PL_PATCH_INDEX_H

#include "sync/patch.h"
#include "sync/raw_codec.h"

enum {
    PL_MOST_RECORD_BYTES = PL_CHUNK_BYTES + PL_RAW_OVERHEAD
};

/* Appends the index to `out`. Fails if it exceeds the limits that readers enforce. */
bool pl_write_index(pl_store *out, const pl_checkpoint *result, const pl_removal *removals,
                    size_t removal_count, pl_error *error);

/* Parses the `size` bytes at patch->index into the patch, whose header must be set. Safe on any
 * input. */
bool pl_read_index(pulse_patch *patch, size_t size, pl_error *error);

#endif
