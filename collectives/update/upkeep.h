/* What a run needs of an updater, besides select and apply: digests that no sharding changes,
 * copies between the host and the shards' memory, and a check of an update without any shards. */
#ifndef PL_UPKEEP_H
#define PL_UPKEEP_H

#include "update/updater.h"

/* Adds up a hash of each element's bits and its index in the whole tensor, modulo 2^64. The digests
 * of blocks that tile a tensor therefore add up to the tensor's. `data` is in host memory, and its
 * elements have 1, 2, 4 or 8 bytes. */
uint64_t pl_digest_block(const pl_kernels *kernels, const pl_block *block, const void *data,
                         size_t width);

/* Sets digests[i] to the same for the theta of shards[i], wherever the updater's buffers lie. */
bool pl_digest_shards(pulse_updater *updater, const pulse_shard *shards, size_t count,
                      uint64_t *digests, pl_error *error);

/* Copies floats between host memory and any buffer that the updater's calls accept, in either
 * direction. It follows earlier calls, and has ended when it returns. */
bool pl_copy_floats(pulse_updater *updater, float *to, const float *from, size_t count,
                    pl_error *error);

/* Moves unsent progress into the residual, if there is one, and sets the weights to theta:
 *
 *     residual += theta - local;   local = theta
 */
bool pl_settle_shards(pulse_updater *updater, const pulse_shard *shards, size_t count,
                      pl_error *error);

typedef bool (*pl_record_visitor)(void *context, const char *name, const pl_block *block,
                                  pl_error *error);

/* Passes `visit` each shard that an update names. With `decodes`, it also checks every entry. Then
 * pulse_apply accepts the update, provided that it names no tensor twice, and only tensors that are
 * listed with the same whole shape. Thread-safe. */
bool pl_visit_update(const pl_kernels *kernels, pulse_update update, bool decodes,
                     pl_record_visitor visit, void *context, pl_error *error);

#endif
