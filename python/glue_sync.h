/* What the Python package needs of PULSESync beyond the public API, mostly to publish from several
 * ranks. Each rank encodes its *stripes*, which are stretches of whole chunks of one tensor. */
#ifndef PL_PYTHON_GLUE_SYNC_H
#define PL_PYTHON_GLUE_SYNC_H

#include "pulseloco_sync.h"

/* Hashes the names, types and shapes of all tensors of the step that was prepared last. */
PULSE_API uint64_t pulse_python_follower_layout(const pulse_follower *follower);

/* Brings a follower's slices to the latest step, with no second copy. They must be stripes, and
 * hold garbage after a failure. */
PULSE_API pulse_status pulse_python_restore_stripes(pulse_follower *follower);

/* Encodes the stripe `next`, which starts at chunk `first`. `base` is the data of its old version,
 * or NULL for an anchor's records. `out` needs room for the stripe and 1 KiB for each chunk. */
PULSE_API pulse_status pulse_python_encode_stripe(pulse_sync *sync, const pulse_tensor *next,
                                                  void *base, size_t first, void *out,
                                                  size_t *size);

/* Returns the encoded stripe that starts at a chunk, and sets its size. It must be an anchor's if
 * `is_anchor` is set. Returns NULL on failure. The bytes must last until the next call. */
typedef const void *(*pulse_python_fetch_stripe)(int is_anchor, size_t tensor, size_t chunk,
                                                 size_t *size);

/* pulse_chain_publish, for tensors whose stripes are encoded elsewhere. Each pass over the weights
 * fetches them in order. `has_base` says whether they are encoded against a snapshot. */
PULSE_API pulse_status pulse_python_publish_stripes(pulse_sync *sync, const char *directory,
                                                    const pulse_tensor *tensors, size_t count,
                                                    int has_base, pulse_python_fetch_stripe fetch,
                                                    uint64_t step, const pulse_chain_config *config,
                                                    pulse_sync_report *report);

/* Replaces a chain's side files. Each is given as a U8 tensor with the file's name. */
PULSE_API pulse_status pulse_python_publish_files(pulse_sync *sync, const char *directory,
                                                  const pulse_tensor *files, size_t count);

/* Sets *training_step to that of a step's note, or to PULSE_ANY_STEP if it has none. */
PULSE_API pulse_status pulse_python_read_note(const char *directory, uint64_t step,
                                              uint64_t *training_step);

/* pl_write_note. */
PULSE_API pulse_status pulse_python_write_note(const char *directory, uint64_t step,
                                               uint64_t training_step, uint64_t *earlier);

#endif
