/* Many ranks in one process, a thread each, on the callback transport. */
#ifndef TEAM_H
#define TEAM_H

#include "support/expect.h"

typedef struct message {
    int from;
    int to;
    size_t number; /* counts this pair's messages; the first two make the communicator */
    uint8_t *data;
    size_t size;    /* may be lowered */
    int repeats;    /* further times that it arrives */
    double delay;   /* seconds */
    bool is_broken; /* the receiver's transport fails on it */
} message;

typedef struct member {
    int rank;
    int ranks;
    pulse_comm *comm;
    const pulse_transport *transport;
    void *context;
    const size_t *bytes_sent; /* as the transport counts them */
    const size_t *bytes_received;
    struct network *network;
} member;

typedef struct team {
    int ranks;
    void (*body)(member *self);
    void *context;
    const pulse_config *config;
    bool no_comm;    /* the body makes its own communicator */
    bool blocking;   /* the transport has no `test` */
    bool any_thread; /* it allows a background thread */
    /* Cut rounds finely, so that a few thousand elements make many windows and slices. */
    bool small_windows;
    /* Sees each message on its way, and may change it. Returns false to lose it. */
    bool (*tamper)(void *context, message *passing);
} team;

/* Returns whether all expectations held while it ran. */
bool run_team(team plan);

void team_barrier(member *self);

/* What `small_windows` does, for any communicator. */
void use_small_windows(pulse_comm *comm);

#endif
