/* Many ranks in one process, a thread each, on the callback transport. */
#ifndef TEAM_H
#define TEAM_H

#include <pthread.h>

#include "support/expect.h"
#include "support/network.h"

typedef struct member {
    int rank;
    int ranks;
    pulse_comm *comm;
    const pulse_transport *transport;
    void *context;
    const size_t *bytes_sent; /* as the transport counts them */
    const size_t *bytes_received;
    network *network;
    pthread_barrier_t *barrier;
} member;

typedef struct team {
    int ranks;
    void (*body)(member *self);
    void *context;
    const pulse_config *config;
    bool no_comm; /* the body makes its own communicator */
    transport_kind transport;
    bool any_thread; /* it allows a background thread */
    /* Cut rounds finely, so that a few thousand elements make many windows and slices, spend the
     * budget of bytes in flight, and mix codings. */
    bool small_windows;
    tamperer tamper;
} team;

/* Returns whether all expectations held while it ran. One is that no bytes are left over in the
 * network, unless a communicator has had a fatal error. */
bool run_team(team plan);
bool run_on_each_transport(team plan);

void team_barrier(member *self);

/* What `small_windows` does, for any communicator. */
void use_small_windows(pulse_comm *comm);

#endif
