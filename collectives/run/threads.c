#include "run/threads.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/interrupt.h"

enum {
    MOST_WORKERS = 40
};

typedef struct threads {
    pthread_mutex_t mutex;
    pthread_cond_t has_work;
    pthread_cond_t alarm_moved;
    pthread_cond_t has_ticked;
    atomic_bool is_stopping;
    double alarm;
    pl_request *queue;
    int queued;
    int idle;
    int count; /* the alarm's thread is the first */
    pthread_t all[1 + MOST_WORKERS];
} threads;

static void wait_until(threads *self, pthread_cond_t *condition, double time) {
    const struct timespec at = {(time_t)time, (long)(1e9 * (time - (double)(time_t)time))};
    pthread_cond_timedwait(condition, &self->mutex, &at);
}

static bool is_stopping(void *state) {
    return ((threads *)state)->is_stopping;
}

static void *serve_requests(void *context) {
    pl_client *client = context;
    threads *self = client->engine_state;
    pl_swap_interrupt_source((pl_interrupt_source){is_stopping, self});
    pthread_mutex_lock(&self->mutex);
    while (!self->is_stopping) {
        pl_request *request = self->queue;
        if (!request) {
            pthread_cond_wait(&self->has_work, &self->mutex);
            continue;
        }
        self->queue = request->next_queued;
        self->queued--;
        self->idle--;
        pthread_mutex_unlock(&self->mutex);
        pl_perform_request(&client->at, request);
        pthread_mutex_lock(&self->mutex);
        self->idle++;
        if (!self->is_stopping)
            pl_end_attempt(client, request);
    }
    pthread_mutex_unlock(&self->mutex);
    return NULL;
}

static void *serve_alarm(void *context) {
    pl_client *client = context;
    threads *self = client->engine_state;
    pthread_mutex_lock(&self->mutex);
    while (!self->is_stopping) {
        if (pl_now() >= self->alarm)
            pl_tick(client);
        else
            wait_until(self, &self->alarm_moved, self->alarm);
    }
    pthread_mutex_unlock(&self->mutex);
    return NULL;
}

/* The new thread blocks signals, which are for the program's own threads. */
static bool add_thread(pl_client *client, void *(*serve)(void *)) {
    threads *self = client->engine_state;
    sigset_t blocked;
    sigset_t before;
    sigfillset(&blocked);
    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    bool has_started = pthread_create(&self->all[self->count], NULL, serve, client) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    self->count += has_started;
    self->idle += has_started && serve == serve_requests;
    return has_started;
}

static bool create(pl_client *client, pl_error *error) {
    threads *self = client->engine_state = calloc(1, sizeof *self);
    if (!self)
        return pl_no_memory(error);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_mutex_init(&self->mutex, NULL);
    pthread_cond_init(&self->has_work, &monotonic);
    pthread_cond_init(&self->alarm_moved, &monotonic);
    pthread_cond_init(&self->has_ticked, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_lock(&self->mutex);
    self->alarm = pl_now() + 0.1;
    bool has_threads = add_thread(client, serve_alarm) && add_thread(client, serve_requests);
    pthread_mutex_unlock(&self->mutex);
    return has_threads || pl_fail(error, PULSE_ERROR_MEMORY, "cannot start a thread");
}

static void destroy(pl_client *client) {
    threads *self = client->engine_state;
    pthread_mutex_lock(&self->mutex);
    self->is_stopping = true;
    pthread_cond_broadcast(&self->has_work);
    pthread_cond_broadcast(&self->alarm_moved);
    pthread_mutex_unlock(&self->mutex);
    for (int i = 0; i < self->count; i++)
        pthread_join(self->all[i], NULL);
    pthread_cond_destroy(&self->has_work);
    pthread_cond_destroy(&self->alarm_moved);
    pthread_cond_destroy(&self->has_ticked);
    pthread_mutex_destroy(&self->mutex);
    free(self);
}

static double now(pl_client *client) {
    (void)client;
    return pl_now();
}

static void start(pl_client *client, pl_request *request) {
    threads *self = client->engine_state;
    pl_request **last = &self->queue;
    while (*last)
        last = &(*last)->next_queued;
    *last = request;
    request->next_queued = NULL;
    if (++self->queued > self->idle && self->count <= MOST_WORKERS)
        add_thread(client, serve_requests); /* or else the request waits its turn */
    pthread_cond_signal(&self->has_work);
}

/* Every tick ends with this. */
static void set_alarm(pl_client *client, double seconds) {
    threads *self = client->engine_state;
    double before = self->alarm;
    self->alarm = pl_now() + seconds;
    if (self->alarm < before)
        pthread_cond_signal(&self->alarm_moved);
    pthread_cond_signal(&self->has_ticked);
}

static void wait_for_tick(pl_client *client, double seconds) {
    threads *self = client->engine_state;
    wait_until(self, &self->has_ticked, pl_now() + seconds);
}

static void lock(pl_client *client) {
    pthread_mutex_lock(&((threads *)client->engine_state)->mutex);
}

static void unlock(pl_client *client) {
    pthread_mutex_unlock(&((threads *)client->engine_state)->mutex);
}

const pl_engine pl_thread_engine = {create,    destroy,       now,  start,
                                    set_alarm, wait_for_tick, lock, unlock};
