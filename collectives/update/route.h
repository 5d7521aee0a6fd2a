/* Validates updates, and decodes their entries into the reader's own sharding. Nothing that
 * follows can then fail for an update's sake. */
#ifndef PL_UPDATE_ROUTE_H
#define PL_UPDATE_ROUTE_H

#include "update/updater.h"

/* The result lies in the updater's arena, and takes 6 bytes for each entry that falls in the
 * shards. */
bool pl_route_updates(pulse_updater *updater, const pl_shards *shards, const pulse_step *steps,
                      size_t step_count, pl_routed *routed, pl_error *error);

#endif
