/* Many requests to a run's store, of which a few are under way at a time. */
#ifndef PL_RUN_BATCH_H
#define PL_RUN_BATCH_H

#include "run/client.h"

typedef struct pl_batch {
    size_t count;
    pl_request (*make)(void *owner, size_t index);
    /* Gets each request in turn, with its error if the file is missing or invalid. It may be NULL,
     * and may fail the batch. */
    bool (*take)(void *owner, size_t index, const pl_request *request, pl_error *error);
    void *owner;
} pl_batch;

/* With the lock. Stops at the first failure of the store. */
bool pl_carry_out_batch(pl_client *client, pl_batch batch, pl_error *error);

/* Whether an error says that one file is missing or invalid, and not that the store has failed. */
static inline bool pl_is_damage(const pl_error *fault) {
    return fault->status == PULSE_ERROR_NOT_FOUND || fault->status == PULSE_ERROR_CORRUPT ||
           fault->status == PULSE_ERROR_MISMATCH;
}

#endif
