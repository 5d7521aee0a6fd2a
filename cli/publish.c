/* Implements `pulseloco publish`. */
#include "sync/publish.h"

#include <inttypes.h>

#include "commands.h"
#include "messages.h"
#include "outgoing.h"
#include "patch_stack.h"
#include "paths.h"
#include "progress.h"
#include "read_checkpoint.h"
#include "readers.h"

typedef struct job {
    pulse_sync *sync;
    const request *asked;
    source own;
    pulse_chain_config config;
    pulse_sync_report report;
    /* This failure came after the step was written, as in pruning. It is held back, since a retry
     * would publish the step twice. */
    pl_error afterwards;
} job;

static bool publish_on(job *self, pl_checkpoint *base, pl_error *error) {
    const request *asked = self->asked;
    begin_phase("publishing", &self->own.checkpoint);
    pl_error cause = {0};
    bool done = pl_publish(self->sync, asked->paths[0], base, &self->own.checkpoint, asked->step,
                           &self->config, &self->report, NULL, &cause);
    if (!done && self->report.bytes == 0)
        return pl_fail(error, cause.status, "%s", cause.text);
    self->afterwards = cause;
    return true;
}

static bool publish_on_route(void *context, pl_chain *chain, pl_chain_step *goal, pl_route route,
                             pl_error *error) {
    (void)goal;
    job *self = context;
    patch_stack stack = start_patch_stack(NULL);
    pl_error cause = {0};
    /* The chain has a damaged file. An anchor now saves the workers from needing it. */
    if (chain->fault.status != PULSE_OK)
        self->config.anchor_every = 1;
    bool done = push_route(self->sync, &stack, chain, route, error) &&
                (publish_on(self, (pl_checkpoint *)stack.top, &cause) ||
                 mark_bad_entries(&stack, chain, route, &cause, error));
    free_patch_stack(&stack);
    return done;
}

static bool publish_on_chain(job *self, pl_error *error) {
    pl_error cause = {0};
    if (pl_follow(self->asked->paths[0], PULSE_ANY_STEP, NULL, publish_on_route, self, &cause))
        return true;
    return cause.status == PULSE_ERROR_NOT_FOUND ? publish_on(self, NULL, error)
                                                 : pl_fail(error, cause.status, "%s", cause.text);
}

/* A step has no patch if its publisher did not hold the step before. So if only such steps follow
 * the base, another run has taken the chain over, and going on would make workers alternate. A run
 * that resumes from an earlier checkpoint finds its own patches after that. */
static bool check_no_takeover(job *self, pl_chain *chain, pl_checkpoint *base, pl_error *error) {
    size_t after = chain->count;
    while (after > 1 && chain->steps[after - 1].entries[PL_PATCH_FILE].state == PL_ABSENT)
        after--;
    if (after == chain->count || self->asked->step != PULSE_ANY_STEP)
        return true;
    if (!pl_take_digests(self->sync, base, error))
        return false;
    pl_chain_step *latest = &chain->steps[chain->count - 1];
    pl_chain_step *own = latest;
    while (own >= &chain->steps[after] && !pl_is_at(chain, own, base))
        own--;
    if (own == latest || !pl_is_at(chain, own, base))
        return true;
    /* If the latest step is this checkpoint, its publisher was a copy of this run. */
    return pl_take_digests(self->sync, &self->own.checkpoint, error) &&
           (pl_is_at(chain, latest, &self->own.checkpoint) ||
            pl_fail(error, PULSE_ERROR_CONFLICT,
                    "--base is step %" PRIu64 ", and another publisher has written step %" PRIu64
                    " since; give each run a chain of its own, or leave --base out to take this "
                    "one over",
                    own->number, latest->number));
}

/* Takes from the base the files that the latest step has, whatever was included at the time. */
static bool open_base(job *self, source *base, pl_error *error) {
    const request *asked = self->asked;
    pl_chain chain = {0};
    bool done = pl_chain_list_near(&chain, asked->paths[0], PL_LIST_LATEST, PULSE_ANY_STEP, error);
    pl_chain_step *latest = done && chain.count > 0 ? &chain.steps[chain.count - 1] : NULL;
    pulse_patch *patch = latest && is_folder(asked->base) ? pl_step_open(&chain, latest) : NULL;
    const selection wanted = {.patch = patch};
    done = done && pl_had_access(&chain, error) && open_source(base, asked->base, &wanted, error) &&
           (!latest || check_no_takeover(self, &chain, &base->checkpoint, error));
    pulse_patch_destroy(patch);
    pl_chain_free(&chain);
    return done;
}

bool run_publish(pulse_sync *sync, const request *asked, pl_error *error) {
    const char *chain = asked->paths[0];
    job self = {sync, asked, .config = asked->chain, .report = PULSE_SYNC_REPORT_INIT};
    source base = {0};
    bool done = open_outgoing(&self.own, asked, error);
    readers allowed = {0};
    narrow_to_checkpoint(&allowed, &self.own.checkpoint, asked->paths[1]);
    mode_t usual = narrow_umask(&allowed, chain);
    readers of_folder = allowed;
    narrow_to_parents(&of_folder, asked->paths[1], chain);
    done = done && (pl_is_url(chain) || make_chain_folder(&of_folder, chain, error));
    if (done && lies_in(chain, asked->paths[1]))
        done = pl_fail(error, PULSE_ERROR_ARGUMENT,
                       "the chain lies inside the checkpoint; give it a folder elsewhere");
    if (done && asked->base)
        done = open_base(&self, &base, error) && publish_on(&self, &base.checkpoint, error);
    else if (done)
        done = publish_on_chain(&self, error);
    umask(usual);
    if (self.afterwards.status != PULSE_OK)
        done = pl_fail(error, self.afterwards.status, "%s", self.afterwards.text);
    if (done)
        print_report(asked, "published", &self.report);
    if (done && !asked->quiet && self.report.bytes > 0 && admits_others(&allowed, chain))
        print_error("the step is as private as %s, though the chain's folder is not; if workers "
                    "run as another user, run chmod -R go+rX on both",
                    asked->paths[1]);
    close_source(&base);
    close_source(&self.own);
    return done;
}
