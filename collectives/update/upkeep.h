/* What a run needs of an updater, besides select and apply: digests that no sharding changes,
 * copies between the host and the shards' memory, and a check of an update without any shards. */
#ifndef PL_UPKEEP_H
#define PL_UPKEEP_H

#include "update/updater.h"

/* Returns a block's digest. Runs store digests, so this definition can never change:
 *
 *     x = bits + (index + 1) * 0x9E3779B97F4A7C15
 *     four times:  x ^= (x & 0xFFFFFFFF) * 0xD1B54A32;  x = x << 32 | x >> 32
 *     digest = the sum of x over the elements
 *
 * All arithmetic is modulo 2^64. `bits` is an element read as an unsigned integer, and `index` is
 * its row-major index in the whole tensor. So the digests of blocks that tile a tensor add up to
 * the tensor's. Each step can be undone, so a change to one element always changes the digest. It
 * detects accidents, not forgery. `data` is in host memory, at any alignment, and its elements have
 * `width` bytes: 1, 2, 4 or 8. */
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
 *
 * Shards without local weights are left alone. If a residual would be out of range, it fails with
 * PULSE_ERROR_RANGE and changes nothing. */
bool pl_settle_shards(pulse_updater *updater, const pulse_shard *shards, size_t count,
                      pl_error *error);

typedef bool (*pl_record_visitor)(void *context, const char *name, const pl_block *block,
                                  pl_error *error);

/* Passes `visit` each shard that an update names. With `decodes`, it also checks every entry. Then
 * pulse_apply accepts the update, provided that it names no tensor twice, and only tensors that are
 * listed with the same whole shape. `visit` runs before the entries are checked, and its arguments
 * last only until it returns. An invalid update gives PULSE_ERROR_CORRUPT, with a clause for the
 * caller to quote. Thread-safe. */
bool pl_visit_update(const pl_kernels *kernels, pulse_update update, bool decodes,
                     pl_record_visitor visit, void *context, pl_error *error);

#endif
