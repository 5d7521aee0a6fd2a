/* The public calls that create, configure and destroy a communicator and its all-reduce state. */
#include <stdlib.h>

#include "allreduce/state.h"
#include "base/sized_struct.h"
#include "comm/log.h"

static bool read_transport(const pulse_transport *given, pulse_transport *transport,
                           pl_error *error) {
    const pulse_status bad = PULSE_ERROR_ARGUMENT;
    if (!given)
        return pl_fail(error, bad, "transport is NULL");
    if (!PL_CHECK_SIZE(given, PULSE_TRANSPORT_INIT, error))
        return false;
    *transport = *given;
    if (transport->rank < 0 || transport->rank >= transport->ranks)
        return pl_fail(error, bad,
                       "the transport has rank %d of %d; it must be from 0 to ranks - 1",
                       transport->rank, transport->ranks);
    if (!transport->send != !transport->receive)
        return pl_fail(error, bad, "rank %d: the transport has only one of send and receive",
                       transport->rank);
    if (transport->progress && !transport->send)
        return pl_fail(error, bad, "rank %d: the transport has progress, but no send or receive",
                       transport->rank);
    if (!transport->start && !transport->send && transport->ranks > 1)
        return pl_fail(error, bad, "rank %d: the transport's start is NULL, and so is its send",
                       transport->rank);
    if (transport->flags & ~(uint64_t)(PULSE_TRANSPORT_ANY_THREAD | PL_TRANSPORT_JOINS_SITES))
        return pl_fail(error, bad, "rank %d: the transport has unknown flags", transport->rank);
    return true;
}

static void free_comm(pulse_comm *comm) {
    pl_allreduce_destroy(comm->allreduce);
    pl_comm_finish(comm);
    free(comm);
}

pulse_status pulse_comm_from_transport(const pulse_transport *transport, const pulse_config *config,
                                       pulse_comm **comm) {
    pl_error error = {0};
    pulse_transport ours = PULSE_TRANSPORT_INIT;
    if (comm)
        *comm = NULL;
    if (!read_transport(transport, &ours, &error))
        return pl_report(&error);
    pulse_config settings = PULSE_CONFIG_INIT;
    pl_read_config(config, ours.rank, &settings, &error);
    pulse_comm *made = calloc(1, sizeof *made);
    if (!made || !pl_comm_init(made, &ours, &error)) {
        free(made);
        return pl_refuse(PULSE_ERROR_MEMORY, "rank %d: out of memory", ours.rank);
    }
    if (!comm)
        pl_fail(&error, PULSE_ERROR_ARGUMENT, "rank %d: comm is NULL", ours.rank);
    if (!(made->allreduce = pl_allreduce_create(made)))
        pl_out_of_memory(ours.rank, &error);
    if (!pl_comm_connect(made, &settings, &error) || !comm) {
        free_comm(made);
        return pl_report(&error);
    }
    pl_log_settings(made);
    *comm = made;
    return PULSE_OK;
}

void pulse_comm_destroy(pulse_comm *comm) {
    if (!comm)
        return;
    if (comm->round_state != PL_IDLE)
        pulse_round_abort(&comm->allreduce->round);
    /* Destroy the transport first, in case it is still using an exchange's buffers. */
    const pulse_transport *transport = &comm->channel.link.transport;
    if (transport->destroy)
        transport->destroy(transport->context);
    free_comm(comm);
}

void pulse_comm_interrupt(pulse_comm *comm) {
    if (comm)
        atomic_store(&comm->channel.link.interrupted, true);
}

pulse_status pulse_comm_set_tensor_names(pulse_comm *comm, const char *const *names, size_t count) {
    pulse_status status = pl_check_idle(comm);
    if (status != PULSE_OK)
        return status;
    pl_error error = {0};
    pl_set_names(&comm->allreduce->pipeline.round.tensors.names, names, count,
                 pulse_comm_rank(comm), &error);
    return pl_report(&error);
}

pulse_status pulse_comm_set_config(pulse_comm *comm, const pulse_config *config) {
    pulse_status status = pl_check_idle(comm);
    if (status != PULSE_OK)
        return status;
    pl_error error = {0};
    pulse_config settings;
    size_t old_limit = comm->config.workspace_limit;
    if (!pl_read_config(config, pulse_comm_rank(comm), &settings, &error) ||
        !pl_comm_configure(comm, &settings, &error))
        return pl_report(&error);
    if (settings.workspace_limit != old_limit)
        pl_allreduce_release(comm->allreduce);
    pl_log_settings(comm);
    return PULSE_OK;
}

pulse_status pulse_comm_release_workspace(pulse_comm *comm) {
    pulse_status status = pl_check_idle(comm);
    if (status == PULSE_OK)
        pl_allreduce_release(comm->allreduce);
    return status;
}
