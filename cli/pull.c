/* Implements `pulseloco pull`, with and without --follow. */
#include <inttypes.h>
#include <math.h>

#include "base/clock.h"
#include "commands.h"
#include "export.h"
#include "folder_swap.h"
#include "messages.h"
#include "origin.h"
#include "output_layout.h"
#include "paths.h"
#include "progress.h"
#include "read_checkpoint.h"
#include "run_commands.h"
#include "run_reader.h"
#include "sync/notes.h"

enum {
    EARLIER_STEPS = 3,
    ATTEMPTS = 3, /* A pull is tried this often if someone else writes to the checkpoint. */
    LONGEST_DELAY = 60,
    REMINDER_SECONDS = 600
};

typedef struct job {
    pulse_sync *sync;
    const request *asked;
    source own;
    pulse_sync_report report;
    bool changed; /* A copy of destination.changed. */
} job;

/* An object store has no modes to go by. */
static readers readers_of(const pl_chain *chain, pl_route route, const char *output) {
    readers allowed = {0};
    if (chain->location.is_remote)
        return allowed;
    narrow_to_path(&allowed, chain->directory);
    narrow_to_parents(&allowed, chain->directory, output);
    char path[PATH_MAX];
    if (chain->has_side_files && join_path(path, chain->directory, PL_SIDE_FILES))
        narrow_to_path(&allowed, path);
    for (size_t i = 0; i < route.count; i++) {
        const pl_entry *entry = route.entries[i];
        if (join_path(path, chain->directory, pl_entry_name(entry->step, entry->kind).text))
            narrow_to_path(&allowed, path);
    }
    return allowed;
}

static bool write_route(void *context, pl_chain *chain, pl_chain_step *goal, pl_route route,
                        pl_error *error) {
    job *self = context;
    const pl_checkpoint *own = self->own.checkpoint.has_digests ? &self->own.checkpoint : NULL;
    patch_stack stack = start_patch_stack(own);
    destination out = {self->asked->paths[1], &stack, own, chain, self->asked->force};
    out.readers = readers_of(chain, route, out.path);
    pl_error cause = {0};
    bool done = route.count == 0 || (push_route(self->sync, &stack, chain, route, error) &&
                                     lay_out_result(&stack, chain, out.path, error) &&
                                     (write_output(self->sync, &out, &cause) ||
                                      mark_bad_entries(&stack, chain, route, &cause, error)));
    for (size_t i = 0; done && i < route.count; i++)
        pl_count_entry(&self->report, &route.entries[i]->header);
    self->report.step = goal->number;
    self->changed = out.changed;
    free_patch_stack(&stack);
    return done;
}

/* Pulls one of the few steps before `step`. A mirror may be in the middle of copying the latest
 * file every time that we look, and the worker should still advance. */
static void pull_earlier_step(job *self, uint64_t step) {
    const char *directory = self->asked->paths[0];
    pl_chain chain;
    pl_chain_list_near(&chain, directory, PL_LIST_LATEST, step, &(pl_error){0});
    for (size_t i = chain.count, tries = 0; i > 0 && tries < EARLIER_STEPS; i--) {
        if (chain.steps[i - 1].number >= step)
            continue;
        tries++;
        if (pl_follow(directory, chain.steps[i - 1].number, &self->own.checkpoint, write_route,
                      self, &(pl_error){0}))
            break;
    }
    pl_chain_free(&chain);
}

/* Reads the worker's checkpoint. One that cannot be read counts as absent, and errors in the chain
 * are left for pl_follow to report, except that a store that does not answer is not asked twice. */
static bool read_own(job *self, uint64_t step, pl_error *error) {
    const char *path = self->asked->paths[1];
    pl_error cause = {0};
    pl_chain chain;
    pl_chain_step *found =
        pl_chain_list_near(&chain, self->asked->paths[0], PL_LIST_LATEST, step, &cause)
            ? pl_chain_find(&chain, step, &cause)
            : NULL;
    pulse_patch *goal = found && is_folder(path) ? pl_step_open(&chain, found) : NULL;
    const selection wanted = {.patch = goal, .chain = chain_key(self->asked->paths[0])};
    bool is_remote = chain.location.is_remote;
    bool is_unreachable = is_remote && (cause.status == PULSE_ERROR_IO || chain.lost_access);
    bool is_open = pl_had_access(&chain, &cause) && !is_unreachable && chain.count > 0 &&
                   open_source(&self->own, path, &wanted, &cause);
    pulse_patch_destroy(goal);
    pl_chain_free(&chain);
    if (is_open)
        begin_phase("checking", &self->own.checkpoint);
    if (!is_open || !pl_take_digests(self->sync, &self->own.checkpoint, &cause))
        close_source(&self->own);
    if (is_unreachable || cause.status == PULSE_ERROR_MEMORY)
        return pl_fail(error, cause.status, "%s", cause.text);
    return check_signal(error);
}

/* Pulls one step, and fills self->report. */
static bool pull(job *self, uint64_t step, pl_error *error) {
    const request *asked = self->asked;
    pl_error cause;
    int attempts = 0;
    do {
        cause = (pl_error){0};
        *self = (job){self->sync, asked, .report = PULSE_SYNC_REPORT_INIT};
        if (finish_killed_swap(asked->paths[1], &cause) && read_own(self, step, &cause))
            pl_follow(asked->paths[0], step, &self->own.checkpoint, write_route, self, &cause);
        if (asked->follow && cause.status == PULSE_ERROR_NOT_FOUND)
            pull_earlier_step(self, step);
        close_source(&self->own);
    } while (self->changed && ++attempts < ATTEMPTS);
    return cause.status == PULSE_OK || pl_fail(error, cause.status, "%s", cause.text);
}

/* What --follow learns from one look at the chain. */
typedef struct poll_result {
    uint64_t latest;
    uint64_t goal;
    /* The checksum of the goal's header changes if the chain is made anew. It is 0 if there is no
     * header. */
    uint64_t checksum;
    origin origin; /* This identifies the goal. */
    /* Nothing shows that this chain had the step that was pulled last. */
    bool has_lost_step;
} poll_result;

static bool poll_chain(const request *asked, origin reached, poll_result *seen, pl_error *error) {
    pl_chain chain;
    bool listed = pl_chain_list_near(&chain, asked->paths[0], PL_LIST_LATEST, asked->step, error);
    if (listed && chain.count == 0 && !is_chain(asked->paths[0]))
        pl_fail(error, PULSE_ERROR_NOT_FOUND, "the chain %s does not exist",
                pl_brief(asked->paths[0]));
    const pl_chain_step *latest = listed ? pl_chain_find(&chain, PULSE_ANY_STEP, error) : NULL;
    if (latest) {
        uint64_t number = PL_MIN(latest->number, asked->step);
        pl_chain_step *goal = pl_chain_find(&chain, number, &(pl_error){0});
        const pl_header *header = goal ? pl_step_header(&chain, goal) : NULL;
        uint64_t key = chain_key(chain.directory);
        *seen = (poll_result){latest->number,
                              number,
                              header ? header->check : 0,
                              {key, number, header ? header->digest : 0},
                              find_step_state(&chain, key, reached) == STEP_UNKNOWN};
    }
    pl_chain_free(&chain);
    return latest != NULL;
}

typedef struct follower {
    job job;
    poll_result tried; /* Its goal is PULSE_ANY_STEP until the first pull. */
    origin reached;    /* Its step is PULSE_ANY_STEP until a pull succeeds. */
    double delay;
    double retry_at;
    /* This reason was printed last. It is cleared once there is a chain again. */
    pl_error waiting_for;
    double remind_at;
    /* The training step of the last pulled step that had a note, or 0. */
    uint64_t training_step;
    bool awaits_note; /* That of the step that was reached has yet to be read. */
} follower;

/* A trainer that has not begun looks the same as a mistyped path, so this warns and does not
 * fail. */
static void report_waiting(follower *self, const pl_error *reason) {
    if (strcmp(reason->text, self->waiting_for.text) == 0 && pl_now() < self->remind_at)
        return;
    print_error("%s; waiting%s", reason->text,
                reason->status == PULSE_ERROR_NOT_FOUND ? " for a first step (is the path right?)"
                                                        : " until it can be read");
    self->waiting_for = *reason;
    self->remind_at = pl_now() + REMINDER_SECONDS;
}

/* Says if the step that was reached is from earlier in training than the one before. A publisher
 * writes a step's note after the step, so it may take several looks. */
static void read_note(follower *self) {
    pl_chain chain = {self->job.asked->paths[0]};
    pl_note note;
    if (!self->awaits_note || !pl_locate(chain.directory, &chain.location, &(pl_error){0}) ||
        !pl_read_note(&chain, self->reached.step, &note))
        return;
    if (note.training_step < self->training_step)
        print_error("step %" PRIu64 " of %s goes back from training step %" PRIu64 " to %" PRIu64,
                    self->reached.step, chain.directory, self->training_step, note.training_step);
    self->training_step = note.training_step;
    self->awaits_note = false;
}

/* Pulls the goal, and returns whether to keep following. A failed pull is tried again at the next
 * step, and until then at growing intervals, since a file that a mirror is still copying looks
 * truncated. */
static bool catch_up(follower *self, poll_result seen, pl_error *error) {
    const request *asked = self->job.asked;
    const pulse_sync_report *report = &self->job.report;
    bool is_retry = seen.goal == self->tried.goal && seen.checksum == self->tried.checksum;
    if (!is_retry || self->training_step > 0) /* so that a chain without notes costs little */
        read_note(self);
    if (is_retry && pl_now() < self->retry_at)
        return true;
    self->delay = is_retry ? fmin(2 * self->delay, LONGEST_DELAY) : asked->interval;
    self->tried = seen;
    pl_error cause = {0};
    bool done = pull(&self->job, seen.goal, &cause);
    uint64_t before = self->reached.step;
    if (done && report->bytes > 0 && before != PULSE_ANY_STEP &&
        (seen.goal <= before || seen.has_lost_step))
        print_error("%s was made anew%s: its step %" PRIu64 " has replaced step %" PRIu64,
                    asked->paths[0], seen.goal <= before ? "" : ", or has lost steps", seen.goal,
                    before);
    if (report->bytes > 0 || (done && seen.goal != before))
        print_report(asked, "pulled", report);
    if (done) {
        self->reached = seen.origin;
        self->awaits_note = true;
        read_note(self);
    }
    if ((done && seen.goal == asked->step) || stop_signal())
        return false;
    self->retry_at = done ? INFINITY : pl_now() + self->delay;
    if (done)
        return true;
    bool is_transient = cause.status == PULSE_ERROR_NOT_FOUND || cause.status == PULSE_ERROR_IO ||
                        self->job.changed;
    if (!is_transient || (seen.goal == asked->step && seen.latest > seen.goal))
        return pl_fail(error, cause.status, "%s", cause.text);
    print_error("%s", cause.text);
    return true;
}

static bool follow(pulse_sync *sync, const request *asked, pl_error *error) {
    follower self = {{sync, asked}, .tried.goal = PULSE_ANY_STEP, .reached.step = PULSE_ANY_STEP};
    for (; !stop_signal(); sleep_unless_stopped(asked->interval)) {
        poll_result seen;
        pl_error cause = {0};
        if (poll_chain(asked, self.reached, &seen, &cause)) {
            self.waiting_for = (pl_error){0};
            if (!catch_up(&self, seen, error))
                break;
        } else if (stop_signal()) {
            break;
        } else if (cause.status == PULSE_ERROR_NOT_FOUND && is_run(asked->paths[0])) {
            return pull_from_run(sync, asked, error);
        } else if (cause.status == PULSE_ERROR_NOT_FOUND || self.tried.goal != PULSE_ANY_STEP ||
                   (cause.status == PULSE_ERROR_IO && pl_is_url(asked->paths[0]))) {
            report_waiting(&self, &cause);
        } else {
            return pl_fail(error, cause.status, "%s", cause.text);
        }
    }
    return error->status == PULSE_OK;
}

bool run_pull(pulse_sync *sync, const request *asked, pl_error *error) {
    if (asked->round != PULSE_ANY_STEP)
        return pull_from_run(sync, asked, error);
    if (asked->follow)
        return follow(sync, asked, error);
    job self = {sync, asked};
    bool done = pull(&self, asked->step, error);
    if (done)
        print_report(asked, "pulled", &self.report);
    return done || try_as_run(pull_from_run, sync, asked, error);
}
