/* A pl_engine in virtual time, with a link from each process to the bucket. */
#ifndef ENGINE_H
#define ENGINE_H

#include "run/bucket.h"
#include "run/client.h"
#include "run/world.h"

enum {
    MOST_FLIGHTS = 256
};

/* One attempt at a request. */
typedef struct flight {
    struct machine *sender;
    pl_request *request; /* NULL if this is free */
    mishap mishap;
    double delay; /* on its way to the store, beyond the link's */
    bool has_arrived;
} flight;

/* A process that has one client in its life. */
typedef struct machine {
    actor actor;
    double round_trip;
    double bytes_per_second;
    double jitter;      /* the share by which its times vary */
    double busy;        /* the most that its program may be held up before it takes the lock */
    double out_until;   /* the store is out of its reach until then */
    bool hangs;         /* in an outage, instead of failing */
    bool leaves_writes; /* those under way at its end still land, late */
    bool has_met_loss;
    /* Told of each attempt as it starts, and may change it. It must not allocate. */
    void (*on_start)(struct machine *self, flight *attempt);
    /* Told of each that the store has answered. */
    void (*on_served)(struct machine *self, const pl_request *request);

    pl_client *client;
    double alarm;
    bool is_locked;
    bool is_waiting;
    flight flights[MOST_FLIGHTS];
} machine;

/* For the running actor, which must be a machine's. */
extern const pl_engine simulated_engine;

double jittered(const machine *self, double seconds);

#endif
