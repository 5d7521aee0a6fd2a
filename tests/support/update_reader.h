/* The model of the golden updates and of the fuzzer's, and a check of how the library reads them.
 */
#ifndef UPDATE_READER_H
#define UPDATE_READER_H

#include "support/sharding.h"

extern const model_layout golden_model;

/* Shardings from this seed on leave out the last tensor, which is large, and are quick to check. */
enum {
    FIRST_QUICK_SEED = MOST_RANKS
};

/* Applies the update in a sharding that is drawn from the seed, and returns the status. Expects the
 * verdict and the values of update_decoder.h, that a failure writes nothing, and that
 * pl_visit_update agrees. If `digest` is not NULL, it gets a hash of the whole model's values. */
pulse_status read_both_ways(pulse_updater *updater, const trial_place *place, pulse_update update,
                            uint64_t seed, uint64_t *digest);

#endif
