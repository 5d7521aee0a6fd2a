/* Runs select, apply, rebase and add_residual through the public API, on any updater, and compares
 * every bit with the definition. Each call gets a sharding of its own. */
#ifndef UPDATE_TRIAL_H
#define UPDATE_TRIAL_H

#include "support/sharding.h"

/* Everything is drawn from the seed. Of `place`, only the memory functions are used. */
void run_update_trial(pulse_updater *updater, const trial_place *place, uint64_t seed,
                      size_t most_elements);

/* The same for up to 70 sparse steps in one call. */
void run_replay_trial(pulse_updater *updater, const trial_place *place, uint64_t seed,
                      size_t most_elements);

/* Runs this many trials on host updaters of 1 to 4 threads. Sets PULSELOCO_ISA. */
bool updates_match_definition(const char *isa, int trials);

#endif
