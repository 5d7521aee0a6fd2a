/* Runs the calls of update/upkeep.h on any updater, and compares them with their definitions. */
#ifndef UPKEEP_TRIAL_H
#define UPKEEP_TRIAL_H

#include "kernels/kernels.h"
#include "support/sharding.h"

/* Tries every width, alignment and short length, in two rows far into a huge tensor. */
bool digests_match_definition(const pl_kernels *kernels);

/* Everything is drawn from the seed. Of `place`, only the memory functions are used. */
void run_upkeep_trial(pulse_updater *updater, const trial_place *place, uint64_t seed,
                      size_t most_elements);

#endif
