#include "run/engine.h"

#include <math.h>
#include <stdlib.h>

#include "support/expect.h"

static machine *machine_of(const pl_client *client) {
    return client->engine_state;
}

double jittered(const machine *self, double seconds) {
    return seconds * draw_between(1 - self->jitter, 1 + self->jitter);
}

static double way_of(const machine *self, size_t bytes) {
    return jittered(self, self->round_trip / 2) + (double)bytes / self->bytes_per_second;
}

static void set_lock(machine *self, bool is_locked) {
    EXPECT(self->is_locked != is_locked);
    self->is_locked = is_locked;
}

/* What one of the library's threads does with the lock. With no attempt, it is the alarm's. */
static void call_back(actor *owner, void *subject) {
    machine *self = (machine *)owner;
    flight *attempt = subject;
    if (!self->client || (!attempt && world_time() < self->alarm))
        return;
    set_lock(self, true);
    inject_malloc_faults(owner->faults);
    if (attempt) {
        pl_request *request = attempt->request;
        attempt->request = NULL;
        pl_end_attempt(self->client, request);
    } else {
        self->alarm = INFINITY;
        pl_tick(self->client);
    }
    inject_malloc_faults(NULL);
    set_lock(self, false);
}

static void perform(machine *self, flight *attempt) {
    the_bucket.next = attempt->mishap;
    the_bucket.lateness = draw_between(0, draw(2) ? 1 : 10);
    the_bucket.has_met_loss = false;
    attempt->has_arrived = true;
    inject_malloc_faults(self->actor.faults);
    pl_perform_request(&self->client->at, attempt->request);
    inject_malloc_faults(NULL);
    self->has_met_loss |= the_bucket.has_met_loss;
}

/* A request that is on its way arrives even if its sender is paused. */
static void arrive(actor *nobody, void *subject) {
    (void)nobody;
    flight *attempt = subject;
    machine *self = attempt->sender;
    if (!self->client)
        return;
    const pl_request *request = attempt->request;
    const double out = self->out_until - world_time();
    if (out > 0 && self->hangs) {
        schedule(out, arrive, NULL, attempt);
        return;
    }
    attempt->mishap = out > 0 ? UNHEARD : attempt->mishap;
    perform(self, attempt);
    self->on_served(self, request);
    schedule(way_of(self, request->verb == PL_READ ? request->bytes.size : 0), call_back,
             &self->actor, attempt);
}

static void start(pl_client *client, pl_request *request) {
    machine *self = machine_of(client);
    if (self->actor.is_dead)
        return;
    flight *attempt = self->flights;
    while (attempt->request)
        if (!EXPECT(++attempt < self->flights + MOST_FLIGHTS))
            abort();
    *attempt = (flight){self, request};
    self->on_start(self, attempt);
    schedule(attempt->delay + way_of(self, request->verb == PL_READ ? 0 : request->bytes.size),
             arrive, NULL, attempt);
}

static void set_alarm(pl_client *client, double seconds) {
    machine *self = machine_of(client);
    EXPECT(self->is_locked);
    self->alarm = world_time() + seconds;
    schedule(seconds, call_back, &self->actor, NULL);
    if (self->is_waiting)
        wake(&self->actor);
    self->is_waiting = false;
}

static bool create(pl_client *client, pl_error *error) {
    (void)error;
    machine *self = client->engine_state = running_actor();
    self->client = client;
    self->alarm = world_time() + 0.1;
    schedule(0.1, call_back, &self->actor, NULL);
    return true;
}

static void destroy(pl_client *client) {
    machine *self = machine_of(client);
    for (flight *each = self->flights; each < self->flights + MOST_FLIGHTS; each++) {
        each->mishap = LATE_WRITE;
        if (self->leaves_writes && each->request && !each->has_arrived)
            perform(self, each);
    }
    self->client = NULL;
}

static double now(pl_client *client) {
    (void)client;
    return world_time();
}

static void nap(machine *self, double seconds) {
    sleep_for(&self->actor, seconds);
    inject_malloc_faults(self->actor.faults);
}

static void wait_for_tick(pl_client *client, double seconds) {
    machine *self = machine_of(client);
    set_lock(self, false);
    self->is_waiting = true;
    nap(self, seconds);
    self->is_waiting = false;
    set_lock(self, true);
}

/* The library's threads may do anything while the program works without the lock. */
static void lock(pl_client *client) {
    machine *self = machine_of(client);
    if (self->busy > 0 && running_actor() && draw(8) == 0)
        nap(self, draw_between(0, self->busy));
    set_lock(self, true);
}

static void unlock(pl_client *client) {
    set_lock(machine_of(client), false);
}

const pl_engine simulated_engine = {create,    destroy,       now,  start,
                                    set_alarm, wait_for_tick, lock, unlock};
