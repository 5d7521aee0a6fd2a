/* What the Python package needs of PULSESync beyond the public API: a look at a chain's tensors,
 * and the parts of a publication that several ranks share. */
#ifndef PL_PYTHON_GLUE_SYNC_H
#define PL_PYTHON_GLUE_SYNC_H

#include "pulseloco_sync.h"

/* Opens the index of a chain's step. The patch serves only to describe its tensors. */
PULSE_API pulse_status pulse_python_open_step(const char *directory, uint64_t step,
                                              pulse_patch **patch);

/* Returns the pl_type_label of a tensor that the patch has. */
PULSE_API int pulse_python_label(const pulse_patch *patch, size_t index);

/* Hashes the names, types and shapes of the step that a follower has prepared. */
PULSE_API uint64_t pulse_python_prepared_layout(const pulse_follower *follower);

/* pulse_chain_publish, for a publisher that keeps its own pl_history of six words. */
PULSE_API pulse_status pulse_python_publish(pulse_sync *sync, const char *directory,
                                            const pulse_tensor *snapshot, const pulse_tensor *next,
                                            size_t count, uint64_t step,
                                            const pulse_chain_config *config, void *history,
                                            pulse_sync_report *report);

/* Brings a follower's slices to the latest step, with no second copy. They must be whole chunks,
 * and hold garbage after a failure. */
PULSE_API pulse_status pulse_python_restore(pulse_follower *follower);

/* Encodes a run of whole chunks of one tensor, which starts at chunk `first`. `next` describes the
 * run, and `base` is the data of its old version, or NULL for an anchor's records. `out` needs room
 * for the run and 1 KiB for each chunk; if it is NULL, `next` is only hashed.
 *
 * The three results are the size of what is in `out`, and what the run adds to the tensor's new
 * digest and to its old one. */
PULSE_API pulse_status pulse_python_encode(pulse_sync *sync, const pulse_tensor *next, void *base,
                                           size_t first, void *out, uint64_t *results);

/* Returns what pulse_python_encode gave for the run that starts at a chunk, and sets its size.
 * Returns NULL on failure. The bytes must last until the next call. */
typedef const void *(*pulse_python_fetch_run)(int is_anchor, size_t tensor, size_t chunk,
                                              size_t *size);

/* pulse_python_publish, for tensors whose chunks are encoded elsewhere. Each file's runs are
 * fetched in order. `base_digests` is NULL if there is no snapshot. */
PULSE_API pulse_status pulse_python_publish_runs(const char *directory, const pulse_tensor *tensors,
                                                 size_t count, const uint64_t *digests,
                                                 const uint64_t *base_digests,
                                                 pulse_python_fetch_run fetch, uint64_t step,
                                                 const pulse_chain_config *config, void *history,
                                                 pulse_sync_report *report);

#endif
