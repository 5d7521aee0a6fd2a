/* Select, in device memory. */
#ifndef PL_CUDA_UPDATE_SELECT_H
#define PL_CUDA_UPDATE_SELECT_H

#include "update/updater.h"

bool pl_select_on_gpu(pulse_updater *updater, const pl_shards *shards, const pl_rule *rule,
                      pl_selected *selected, pl_error *error);

#endif
