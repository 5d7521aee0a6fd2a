/* A run's connection to its store: requests that run at once, are tried again, and are timed.
 *
 * All of a run's shared state is guarded by its client's lock, and every function here but the
 * first two needs it. The protocol has no threads and no clock of its own. An *engine* gives it
 * both: threads.c in the library, and a simulation in the tests. */
#ifndef PL_RUN_CLIENT_H
#define PL_RUN_CLIENT_H

#include "run/request.h"

typedef struct pl_client pl_client;

typedef struct pl_engine {
    bool (*create)(pl_client *client, pl_error *error); /* sets client->engine_state */
    /* Without the lock. Once it returns, no request runs and nothing is called back. */
    void (*destroy)(pl_client *client);
    double (*now)(pl_client *client); /* at any time, even before `create` */
    /* Later calls pl_perform_request without the lock, and then pl_end_attempt with it. */
    void (*start)(pl_client *client, pl_request *request);
    /* Has pl_tick called, with the lock, after this many seconds. It replaces any earlier alarm. */
    void (*set_alarm)(pl_client *client, double seconds);
    /* Lets go of the lock until the next tick, or for this many seconds if that is sooner. */
    void (*wait)(pl_client *client, double seconds);
    void (*lock)(pl_client *client);
    void (*unlock)(pl_client *client);
} pl_engine;

struct pl_client {
    pl_location at;
    const pl_engine *engine;
    void *engine_state;
    double timeout;
    /* The store has been seen to work, so any failure may pass. Until then, a refusal is final, and
     * the timeout is short. */
    bool is_proven;
    /* Starts whatever is due, and returns the seconds until more will be. It may be NULL. */
    double (*on_tick)(void *owner);
    void *owner;
    pl_request *pending;
    double clock;
    double engine_clock;
    double round_trip; /* of a small request, lately */
    uint64_t sent;     /* the bytes of files */
    uint64_t received;
};

/* Close it whether or not this succeeds. Closing a zero-initialised one does nothing. */
bool pl_open_client(pl_client *client, const char *url, const pl_engine *engine, double timeout,
                    pl_error *error);
void pl_close_client(pl_client *client);

static inline void pl_lock(pl_client *client) {
    client->engine->lock(client);
}

static inline void pl_unlock(pl_client *client) {
    client->engine->unlock(client);
}

/* The seconds for which this process has been awake. Time in which it was stopped does not count,
 * or it would wake to find that the store and the other sites had all been too slow. */
double pl_clock(pl_client *client);

/* Starts a copy of `request`, which takes over what that owns, and returns it. Returns NULL if out
 * of memory. If it has no `done`, the caller must release it. */
pl_request *pl_submit(pl_client *client, pl_request request);
/* Frees a request, now or when it ends. NULL is ignored. */
void pl_release(pl_request *request);

/* Waits for the next tick. Fails if the thread is interrupted, or an outage outlasts the
 * timeout. */
bool pl_wait(pl_client *client, pl_error *error);
/* Waits for a request that has no `done`, which may be NULL, and gives its error too. */
bool pl_await(pl_client *client, const pl_request *request, pl_error *error);
/* Submits, awaits and releases. Returns NULL on failure, and otherwise `found`, or JSON's null. */
json_t *pl_carry_out(pl_client *client, pl_request request, pl_error *error);

/* The cause of trouble in which no request has failed. */
extern const char PL_NO_ANSWER[];
/* Returns for how long some request has been failing, or a small one has had no reply. `cause`
 * may be NULL. */
double pl_trouble(pl_client *client, const char **cause);
bool pl_check_timeout(pl_client *client, pl_error *error);

/* For engines. Anyone who changes what on_tick would do calls pl_tick too. */
void pl_tick(pl_client *client);
void pl_end_attempt(pl_client *client, pl_request *request);

#endif
