/* Implements `pulseloco status`. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "messages.h"
#include "progress.h"
#include "run.h"
#include "status_report.h"
#include "status_text.h"

enum {
    DIGITS = JSON_REAL_PRECISION(9), /* as in the run's files */
    PLOTTED_ROUNDS = 1500
};

typedef struct watcher {
    const request *asked;
    survey seen;
    json_t *shown; /* the last report */
    pl_error waiting_for;
} watcher;

static bool has_changed(const json_t *status, const json_t *before) {
    return pl_count_in(status, "round") != pl_count_in(before, "round") ||
           !json_equal(json_object_get(status, "sites"), json_object_get(before, "sites")) ||
           !json_equal(json_object_get(status, "snapshot"), json_object_get(before, "snapshot"));
}

static bool show(const watcher *self, const json_t *status, uint64_t now, pl_error *error) {
    const request *asked = self->asked;
    if (asked->json)
        return print_json(status, DIGITS | (asked->follow ? JSON_COMPACT : JSON_INDENT(1))) ||
               pl_no_memory(error);
    if (self->shown && !asked->quiet)
        print_status_changes(status, self->shown);
    else if (!asked->quiet)
        print_status(status, now);
    return true;
}

/* Takes over the report. Without one, it only checks that it could draw. */
static bool plot(const request *asked, json_t *status, pl_error *error) {
    if (!asked->package)
        return pl_fail(error, PULSE_ERROR_STATE,
                       "--plot needs the command that pip installs: pip install 'pulseloco[plot]'");
    const pulse_status failure = status ? PULSE_ERROR_IO : PULSE_ERROR_STATE;
    char *text = status ? json_dumps(status, JSON_COMPACT) : NULL;
    const char *cause = asked->package->plot(text, asked->plot);
    free(text);
    json_decref(status);
    return !cause || pl_fail(error, failure, "%s", cause);
}

static bool look(watcher *self, pl_error *error) {
    const request *asked = self->asked;
    if (!self->seen.run && !open_run(asked, &self->seen.run, error)) {
        pulse_run_destroy(self->seen.run);
        self->seen.run = NULL;
        return false;
    }
    if (!update_survey(&self->seen, asked->rounds, asked->plot ? PLOTTED_ROUNDS : 0, error))
        return false;
    const uint64_t now = (uint64_t)time(NULL);
    const uint64_t fresh = self->seen.head - pl_count_in(self->shown, "round");
    json_t *status = report_status(&self->seen, self->shown ? fresh : asked->rounds, now);
    if (!status)
        return pl_no_memory(error);
    if ((!self->shown || has_changed(status, self->shown)) &&
        (!asked->plot || plot(asked, report_status(&self->seen, UINT64_MAX, now), error)) &&
        show(self, status, now, error) && fflush(stdout) != 0)
        pl_fail_on(error, "write", "the standard output");
    json_decref(self->shown);
    self->shown = status;
    return error->status == PULSE_OK;
}

/* A run that has yet to be made is waited for, and so is a store that is out. */
static bool follow(watcher *self, pl_error *error) {
    for (; !stop_signal(); sleep_unless_stopped(self->asked->interval)) {
        pl_error cause = {0};
        if (!look(self, &cause) && !stop_signal()) {
            if (cause.status != PULSE_ERROR_NOT_FOUND && cause.status != PULSE_ERROR_TIMEOUT)
                return pl_fail(error, cause.status, "%s", cause.text);
            if (cause.status != self->waiting_for.status)
                print_error("%s; waiting", cause.text);
        }
        self->waiting_for = cause;
    }
    return true;
}

bool run_status(pulse_sync *sync, const request *asked, pl_error *error) {
    (void)sync;
    watcher self = {asked};
    const bool done =
        (!asked->plot || plot(asked, NULL, error)) && (asked->follow ? follow : look)(&self, error);
    pulse_run_destroy(self.seen.run);
    free_survey(&self.seen);
    json_decref(self.shown);
    return done;
}
