/* A pulse_transport between threads, with exchanges and streams, whose messages a test can change
 * or delay. It also holds the library to what the callbacks promise. */
#ifndef NETWORK_H
#define NETWORK_H

#include <stdbool.h>

#include "pulseloco.h"

/* What one rank sends to another in one exchange, or with one call of `send`. */
typedef struct transit {
    int from;
    int to;
    size_t number; /* counts this pair's transfers; the first two make the communicator */
    uint8_t *data;
    size_t size;    /* may be lowered */
    int repeats;    /* further times that it arrives */
    double delay;   /* seconds */
    bool is_broken; /* the receiver's transport fails on it */
} transit;

/* Sees each transfer on its way, and may change it. Returns false to lose it. */
typedef bool (*tamperer)(void *context, transit *passing);

typedef enum transport_kind {
    POLLED_EXCHANGES,
    BLOCKING_EXCHANGES, /* it has no `test` */
    STREAMS,            /* and polled exchanges, as MPI has */
    /* No exchanges. The streams take and give bytes in random amounts, and at random times. */
    ERRATIC_STREAMS,
    TRANSPORT_KINDS
} transport_kind;

typedef struct network network;

network *make_network(int ranks, transport_kind kind, tamperer tamper, void *context);
/* Returns whether any bytes were never received, though none were lost or repeated. */
bool free_network(network *net);

pulse_transport transport_of(network *net, int rank);

typedef struct traffic {
    size_t sent;
    size_t received;
} traffic;

const traffic *traffic_of(const network *net, int rank);

/* While any rank is on the simulated clock, computing takes no time, and every transfer takes one
 * tick: the clock ticks once all those ranks are waiting. Pass NULL to leave it. */
void use_simulated_clock(network *net, int rank, const pulse_comm *comm);
size_t simulated_ticks(network *net);

#endif
