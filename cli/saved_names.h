/* The names that a run's tensors have in a checkpoint. */
#ifndef CLI_SAVED_NAMES_H
#define CLI_SAVED_NAMES_H

#include "run/manifest.h"
#include "sync/checkpoint.h"

/* One of the names of a tensor or a buffer, or NULL after the last. `renamed` may be NULL. */
const char *saved_name(const pl_declared *tensor, size_t index, const json_t *renamed);

/* Returns an object with the names under which a PEFT adapter's file has the run's tensors. */
json_t *match_adapter_names(const pl_manifest *manifest, const pl_checkpoint *adapter);

/* Returns an object with the term that describes each frozen weight, by its saved name. A term is
 * either as in "float32 [2, 3] HASH", or opaque. */
json_t *list_frozen(const pl_manifest *manifest);

/* The checkpoint may be zero-initialised. */
static inline const pl_part *find_tensor(const pl_checkpoint *checkpoint, const char *name) {
    return checkpoint->count ? pl_find_namesake(checkpoint, &(pl_part){name, PULSE_F32}) : NULL;
}

#endif
