/* Apply and rebase, in device memory. The host has decoded the updates, and their entries go up a
 * window at a time. */
#ifndef PL_CUDA_UPDATE_STEPS_H
#define PL_CUDA_UPDATE_STEPS_H

#include "update/updater.h"

bool pl_apply_steps_on_gpu(pulse_updater *updater, const pl_shards *shards, const pl_routed *routed,
                           pl_error *error);
bool pl_rebase_on_gpu(pulse_updater *updater, const pl_shards *shards, const pl_shards *onto,
                      float scale, const pl_routed *taken, pl_error *error);

#endif
