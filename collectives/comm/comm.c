#include "comm/comm.h"

#include <stdlib.h>

#include "base/cores.h"
#include "base/sized_struct.h"

enum {
    WIRE_VERSION = 3
};

/* The first message on a new communicator. Its size and its first field are the same in every
 * version, so that a version mismatch can be detected. */
typedef struct handshake {
    uint64_t wire_version;
    pl_affinity affinity;
} handshake;

_Static_assert(sizeof(handshake) == PL_OPENING_MAX, "the handshake is the largest opening");

bool pl_comm_init(pulse_comm *comm, const pulse_transport *transport, pl_error *error) {
    pl_read_environment(transport->rank, &comm->environment, error);
    comm->workspace.rank = comm->in_flight.rank = transport->rank;
    if (!pl_channel_init(&comm->channel, transport, &comm->in_flight,
                         comm->environment.kernels->hash))
        return false;
    comm->headers = calloc((size_t)transport->ranks, sizeof *comm->headers);
    if (!comm->headers)
        pl_out_of_memory(transport->rank, error);
    return true;
}

void pl_comm_finish(pulse_comm *comm) {
    pl_pool_destroy(comm->pool);
    pl_channel_destroy(&comm->channel);
    free(comm->headers);
}

bool pl_comm_configure(pulse_comm *comm, const pulse_config *config, pl_error *error) {
    int threads = config->threads ? config->threads : comm->default_threads;
    if (!comm->pool || threads != pl_pool_threads(comm->pool)) {
        pl_pool *pool = pl_pool_create(threads);
        if (!pool)
            return pl_out_of_memory(pulse_comm_rank(comm), error);
        pl_pool_destroy(comm->pool);
        comm->pool = pool;
    }
    comm->workspace.limit = config->workspace_limit;
    comm->channel.link.timeout_ms = config->timeout_ms;
    pl_channel_limit(&comm->channel, config->workspace_limit);
    comm->config = *config;
    return true;
}

static bool read_handshakes(pulse_comm *comm, pl_affinity *affinities) {
    pl_channel *channel = &comm->channel;
    int rank = pulse_comm_rank(comm);
    for (int peer = 0; peer < pulse_comm_size(comm); peer++) {
        handshake theirs;
        memcpy(&theirs, channel->box.peers[peer].opening, sizeof theirs);
        if (theirs.wire_version != WIRE_VERSION)
            return pl_fail(&channel->error, PULSE_ERROR_MISMATCH,
                           "the wire format differs between ranks: rank %d has version %llu, and "
                           "rank %d has version %d; install the same pulseloco on all",
                           peer, (unsigned long long)theirs.wire_version, rank, WIRE_VERSION);
        affinities[peer] = theirs.affinity;
    }
    int cores = pl_cores_usable(affinities, pulse_comm_size(comm), rank);
    comm->default_threads = PL_MIN(cores, PL_MAX_DEFAULT_THREADS);
    return true;
}

typedef struct connection {
    pulse_comm *comm;
    const pulse_config *config;
    pl_affinity *affinities;
} connection;

/* The vote's flag says that this rank's transport has streams. The vote also tells the peers of
 * this rank's budget, before their first round. */
static bool accept_peers(void *context) {
    const connection *self = context;
    pl_channel *channel = &self->comm->channel;
    if (!pl_channel_has_openings(channel))
        return false;
    if (read_handshakes(self->comm, self->affinities) &&
        pl_comm_configure(self->comm, self->config, &channel->error)) {
        pl_own(&channel->box)->info.budget_shift = channel->budget_shift;
        pl_channel_vote_yes(channel, channel->link.transport.send != NULL);
    }
    return true;
}

bool pl_comm_connect(pulse_comm *comm, const pulse_config *config, pl_error *error) {
    pl_channel *channel = &comm->channel;
    const handshake ours = {WIRE_VERSION, pl_own_affinity()};
    connection self = {comm, config, calloc((size_t)pulse_comm_size(comm), sizeof(pl_affinity))};
    if (!self.affinities)
        pl_out_of_memory(pulse_comm_rank(comm), error);

    channel->link.timeout_ms = config->timeout_ms;
    channel->error = *error;
    pl_channel_open(channel, &ours, sizeof ours);
    pl_progress progress = pl_channel_finish(channel, accept_peers, &self);
    free(self.affinities);
    *error = channel->error;
    channel->uses_streams = true;
    for (int rank = 0; rank < pulse_comm_size(comm); rank++)
        channel->uses_streams &= pl_channel_flag(channel, rank);
    return progress == PL_ARRIVED;
}

int pulse_comm_rank(const pulse_comm *comm) {
    return comm ? comm->channel.link.transport.rank : -1;
}

int pulse_comm_size(const pulse_comm *comm) {
    return comm ? comm->channel.link.transport.ranks : -1;
}

pulse_status pl_check_idle(const pulse_comm *comm) {
    if (!comm)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "comm is NULL");
    if (comm->round_state == PL_COMMUNICATING || comm->round_state == PL_READY)
        return pl_refuse(PULSE_ERROR_STATE,
                         "rank %d: a round is open on this communicator; commit or abort it first",
                         pulse_comm_rank(comm));
    return PULSE_OK;
}

pulse_status pl_check_usable(const pulse_comm *comm) {
    if (comm && comm->round_state != PL_COMMUNICATING && comm->channel.broken)
        return pl_refuse(PULSE_ERROR_STATE,
                         "the communicator cannot be used after a fatal error, which was: %s",
                         comm->channel.error.text);
    return pl_check_idle(comm);
}

pulse_status pulse_comm_get_config(const pulse_comm *comm, pulse_config *config) {
    if (!comm || !config)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "%s is NULL", comm ? "config" : "comm");
    pl_error error = {0};
    if (PL_CHECK_SIZE(config, PULSE_CONFIG_INIT, &error))
        *config = comm->config;
    return pl_report(&error);
}
