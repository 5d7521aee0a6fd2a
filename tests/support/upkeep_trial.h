/* Runs the calls of update/upkeep.h on any updater, and compares them with their definitions. */
#ifndef UPKEEP_TRIAL_H
#define UPKEEP_TRIAL_H

#include "support/sharding.h"

/* One element's share of a digest, written from the specification alone. */
uint64_t defined_digest(uint64_t index, uint64_t bits);

/* Everything is drawn from the seed. Of `place`, only the memory functions are used. */
void run_upkeep_trial(pulse_updater *updater, const trial_place *place, uint64_t seed,
                      size_t most_elements);

#endif
