/* The host back end's apply and rebase. */
#ifndef PL_HOST_STEPS_H
#define PL_HOST_STEPS_H

#include "update/updater.h"

bool pl_apply_steps_on_host(pulse_updater *updater, const pl_shards *shards,
                            const pl_routed *routed, pl_error *error);
bool pl_rebase_on_host(pulse_updater *updater, const pl_shards *shards, const pl_shards *onto,
                       float scale, const pl_routed *taken, pl_error *error);

#endif
