#include "sync/pull.h"

#include "sync/apply.h"
#include "sync/chain.h"

typedef struct puller {
    pulse_sync *sync;
    pl_checkpoint *buffers;
    pulse_sync_report *report;
    /* The error that left the buffers half written, until an anchor repairs them. */
    pl_error half_written;
} puller;

static bool take_entry(puller *own, pl_chain *chain, pl_entry *entry, const pulse_patch *patch,
                       pl_error *error) {
    pl_error cause = {0};
    bool was_intact = own->buffers->has_digests;
    bool applied = pl_apply(own->sync, patch, own->buffers, &cause);
    if (applied) {
        pl_count_entry(own->report, &patch->header);
        own->half_written.status = PULSE_OK;
        own->buffers->has_digests = true;
    } else if (was_intact && !own->buffers->has_digests) {
        own->half_written = cause;
        own->report->step = PULSE_ANY_STEP;
    }
    /* These errors are not the entry's fault, so another route would not help. */
    if (cause.status == PULSE_ERROR_MEMORY || cause.status == PULSE_ERROR_DEVICE ||
        cause.status == PULSE_ERROR_ARGUMENT || cause.status == PULSE_ERROR_ABORTED)
        return pl_fail(error, cause.status, "%s", cause.text);
    if (!applied)
        pl_mark_bad(chain, entry, &cause);
    return applied;
}

/* Only the goal's shapes count, since a tensor may have had others in the steps on the way. */
static bool take_route(void *context, pl_chain *chain, pl_chain_step *goal, pl_route route,
                       pl_error *error) {
    puller *own = context;
    pulse_patch *last = route.count > 0 ? pl_entry_open(chain, route.entries[route.count - 1])
                                        : pl_step_open(chain, goal);
    bool done = last && pl_check_shapes(&last->result, own->buffers, error);
    for (size_t i = 0; done && i < route.count; i++) {
        pulse_patch *patch = i + 1 < route.count ? pl_entry_open(chain, route.entries[i]) : last;
        done = patch && take_entry(own, chain, route.entries[i], patch, error);
        if (patch != last)
            pulse_patch_destroy(patch);
    }
    pulse_patch_destroy(last);
    if (done)
        own->report->step = goal->number;
    return done;
}

bool pl_pull(pulse_sync *sync, const char *directory, pl_checkpoint *buffers, uint64_t step,
             pulse_sync_report *report, pl_error *error) {
    puller own = {sync, buffers, report};
    pl_error cause = {0};
    if (pl_check_writable(buffers, &cause) && pl_take_digests(sync, buffers, &cause) &&
        pl_follow(directory, step, buffers, take_route, &own, &cause))
        return true;
    const pl_error *reported = own.half_written.status != PULSE_OK ? &own.half_written : &cause;
    return pl_fail(error, reported->status, "%s", reported->text);
}
