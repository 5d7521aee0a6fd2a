/* Makes a patch: compares two checkpoints, and writes the header, the records and the index. */
#ifndef PL_PATCH_WRITE_H
#define PL_PATCH_WRITE_H

#include "sync/patch.h"
#include "sync/pipeline.h"

/* Writes the patch from `base` to `next` into an empty store, and sets both checkpoints' digests.
 * With `base` NULL the patch is an anchor. The caller sets the header's two step numbers, and this
 * fills in the rest. */
bool pl_diff(pulse_sync *sync, pl_checkpoint *base, pl_checkpoint *next, pl_header *header,
             pl_store *out, pl_error *error);

/* Runs pl_diff into memory, and returns the opened patch, or NULL on failure. */
pulse_patch *pl_make_patch(pulse_sync *sync, pl_checkpoint *base, pl_checkpoint *next,
                           pl_header header, pl_error *error);

/* Appends the index and writes the header. `out` must hold space for the header and then the
 * records. The parts of `result` must have their records and base digests, and `header` its flags,
 * steps and digests. */
bool pl_finish_patch(pl_store *out, pl_header *header, const pl_checkpoint *result,
                     const pl_removal *removals, size_t removal_count, pl_error *error);

#endif
