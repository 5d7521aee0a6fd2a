/* An updater's digests and copies, on the GPU. */
#ifndef PL_CUDA_UPDATE_UPKEEP_H
#define PL_CUDA_UPDATE_UPKEEP_H

#include "update/updater.h"

bool pl_digest_theta_on_gpu(pulse_updater *updater, const pl_shards *shards, uint64_t *digests,
                            pl_error *error);
bool pl_copy_on_gpu(pulse_updater *updater, float *to, const float *from, size_t count,
                    pl_error *error);

#endif
