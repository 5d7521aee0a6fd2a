/* The file that a site uploads for a round: a document, a newline, the updates of its ranks and
 * groups, and any buffers. Readers are safe on any bytes, and thread-safe. */
#ifndef PL_RUN_UPDATE_FILE_H
#define PL_RUN_UPDATE_FILE_H

#include "kernels/kernels.h"
#include "run/manifest.h"
#include "run/offer.h"

/* Adds "sizes" and "hash" to the header. Returns the file from malloc, or NULL. */
uint8_t *pl_write_update_file(json_t *header, const pl_span *sections, size_t count,
                              pl_span buffers, size_t *size);

/* Checks the checksums, and that the file is the run's and has this path. Returns its header. */
json_t *pl_open_update_file(const pl_manifest *manifest, const char *path, pl_span bytes,
                            pl_error *error);

/* Checks all else, so that a round which takes the file can be applied by every reader. */
bool pl_validate_update_file(const pl_manifest *manifest, const pl_kernels *kernels,
                             const char *path, const json_t *header, pl_span bytes,
                             pl_error *error);

/* All that follows the header, in a file that has been opened. Its "sizes" cut that up. */
pl_span pl_payload_of(pl_span bytes);

/* No valid file is larger. */
uint64_t pl_update_file_limit(const pl_manifest *manifest);

/* Whether an object has valid "rates" and "groups", as an update's header and a round do. */
bool pl_has_rates(const pl_manifest *manifest, const json_t *object);

#endif
