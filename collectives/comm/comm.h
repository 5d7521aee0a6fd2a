/* The communicator: the settings, threads, memory and channel that all collectives share. */
#ifndef PL_COMM_H
#define PL_COMM_H

#include "base/pool.h"
#include "comm/call_header.h"
#include "comm/config.h"
#include "transport/channel.h"

/* While a round is open, the communicator can be used for nothing else. */
typedef enum pl_round_state {
    PL_IDLE,
    PL_COMMUNICATING,
    PL_READY, /* to commit */
    PL_FAILED /* channel.error says why; another round may begin */
} pl_round_state;

struct pulse_comm {
    pulse_config config;
    pl_environment environment;
    int default_threads;
    pl_pool *pool;
    pl_workspace workspace;
    /* Memory whose amount depends on timing: messages, and what waits for their answers. It has no
     * limit, since the channel's budget bounds it. */
    pl_workspace in_flight;
    pl_channel channel;
    pl_call_header *headers; /* each rank's, of the collective under way */

    uint64_t rounds_committed;
    pl_round_state round_state;
    atomic_bool abort_asked;        /* of the open round; any thread may set it */
    bool holds_vote;                /* while set, the open round stops short of voting yes */
    struct pl_allreduce *allreduce; /* created and freed by init.c */
};

/* Sets up a zeroed communicator. If this returns false, there is nothing to free, and the other
 * ranks cannot be told. Any other failure is left in *error, for pl_comm_connect to report on all
 * ranks. */
bool pl_comm_init(pulse_comm *comm, const pulse_transport *transport, pl_error *error);

/* Collective. Checks that all ranks use the same wire format, divides each host's cores among its
 * ranks, and applies the settings. If *error is already set on any rank, all ranks fail. */
bool pl_comm_connect(pulse_comm *comm, const pulse_config *config, pl_error *error);

/* Applies settings that pl_read_config has checked. It fails only for lack of memory, and the old
 * settings then stay. */
bool pl_comm_configure(pulse_comm *comm, const pulse_config *config, pl_error *error);

/* Frees what the communicator owns, except for the struct itself and the transport. */
void pl_comm_finish(pulse_comm *comm);

/* Refuses a NULL communicator, or one with an open round. */
pulse_status pl_check_idle(const pulse_comm *comm);

/* Refuses what pl_check_idle does, and also a communicator that has had a fatal error. */
pulse_status pl_check_usable(const pulse_comm *comm);

#endif
