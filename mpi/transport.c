/* libpulseloco_mpi: a pulse_transport on MPI. Its exchanges, on MPI_Ialltoallv, make the
 * communicator in the way that every version does. Everything else goes by streams. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "private.h"
#include "pulseloco_mpi.h"
#include "streams.h"

typedef struct mpi_transport {
    MPI_Comm comm;
    MPI_Request request;
    int ranks;
    pl_mpi_streams streams;
    const pulse_comm *user; /* once it has been made */
    char error[MPI_MAX_ERROR_STRING + 32];
    int arguments[]; /* counts and displacements, which MPI reads until the request ends */
} mpi_transport;

static pulse_status check(mpi_transport *self, int code, const char *function) {
    if (code == MPI_SUCCESS)
        return PULSE_OK;
    char reason[MPI_MAX_ERROR_STRING] = "";
    int length;
    MPI_Error_string(code, reason, &length);
    snprintf(self->error, sizeof self->error, "%s: %s", function, reason);
    return PULSE_ERROR_TRANSPORT;
}

static pulse_status start(void *context, const pulse_exchange *exchange) {
    mpi_transport *self = context;
    const size_t *arrays[] = {exchange->send_sizes, exchange->send_offsets, exchange->recv_sizes,
                              exchange->recv_offsets};
    int *narrowed[4];
    for (size_t i = 0; i < 4; i++) {
        narrowed[i] = self->arguments + i * (size_t)self->ranks;
        for (int rank = 0; rank < self->ranks; rank++) {
            if (arrays[i][rank] > INT_MAX)
                return check(self, MPI_ERR_COUNT, "MPI_Ialltoallv");
            narrowed[i][rank] = (int)arrays[i][rank];
        }
    }
    return check(self,
                 MPI_Ialltoallv(exchange->send, narrowed[0], narrowed[1], MPI_BYTE, exchange->recv,
                                narrowed[2], narrowed[3], MPI_BYTE, self->comm, &self->request),
                 "MPI_Ialltoallv");
}

static pulse_status test(void *context, int *done) {
    mpi_transport *self = context;
    return check(self, MPI_Test(&self->request, done, MPI_STATUS_IGNORE), "MPI_Test");
}

static pulse_status check_streams(mpi_transport *self, int code) {
    return check(self, code, self->streams.failed_call);
}

static pulse_status send_bytes(void *context, int peer, const void *data, size_t size,
                               size_t *taken) {
    mpi_transport *self = context;
    return check_streams(self, pl_mpi_send(&self->streams, peer, data, size, taken));
}

static pulse_status receive_bytes(void *context, int peer, void *data, size_t capacity,
                                  size_t *received) {
    mpi_transport *self = context;
    return check_streams(self, pl_mpi_receive(&self->streams, peer, data, capacity, received));
}

static pulse_status progress(void *context, size_t *unsent) {
    mpi_transport *self = context;
    return check_streams(self, pl_mpi_progress(&self->streams, unsent));
}

static const char *last_error(void *context) {
    return ((mpi_transport *)context)->error;
}

static bool mpi_is_running(void) {
    int initialized = 0;
    int finalized = 0;
    MPI_Initialized(&initialized);
    MPI_Finalized(&finalized);
    return initialized && !finalized;
}

static void destroy(void *context) {
    mpi_transport *self = context;
    /* After a fatal error, messages may still be on their way. If the duplicate were freed, a later
     * one could get its context, and those messages with it. */
    bool is_quiet =
        pl_mpi_free_streams(&self->streams) && !(self->user && self->user->channel.broken);
    free(self->streams.incoming);
    if (mpi_is_running()) {
        /* A collective cannot be cancelled, so leak whatever a stuck one may still read. */
        if (self->request != MPI_REQUEST_NULL)
            return;
        if (is_quiet)
            MPI_Comm_free(&self->comm);
    }
    free(self);
}

static const char *unusable(MPI_Comm mpi) {
    if (!mpi_is_running())
        return "MPI is not running; call pulse_comm_from_mpi between MPI_Init and MPI_Finalize";
    if (mpi == MPI_COMM_NULL)
        return "the MPI communicator is MPI_COMM_NULL";
    int inter = 0;
    MPI_Comm_test_inter(mpi, &inter);
    return inter ? "the MPI communicator is an intercommunicator" : NULL;
}

static pulse_status duplicate(mpi_transport *self, MPI_Comm mpi, int64_t timeout_ms,
                              const pl_private *core) {
    double start_time = MPI_Wtime();
    int done = 0;
    pulse_status status =
        check(self, MPI_Comm_idup(mpi, &self->comm, &self->request), "MPI_Comm_idup");
    while (status == PULSE_OK && (status = test(self, &done)) == PULSE_OK && !done) {
        if (timeout_ms && 1e3 * (MPI_Wtime() - start_time) > (double)timeout_ms) {
            snprintf(self->error, sizeof self->error,
                     "not all ranks came to make the communicator within %lld ms (timeout_ms)",
                     (long long)timeout_ms);
            return PULSE_ERROR_TIMEOUT;
        }
        if (core->interrupted()) {
            snprintf(self->error, sizeof self->error,
                     "interrupted while waiting for all ranks to make the communicator");
            return PULSE_ERROR_TRANSPORT;
        }
        nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    }
    return status;
}

pulse_status pulse_comm_from_mpi(MPI_Comm mpi, const pulse_config *config, pulse_comm **comm) {
    if (comm)
        *comm = NULL;
    const pl_private *core = pulse_private_table(PL_VERSION);
    if (!core)
        return PULSE_ERROR_MISMATCH;
    const char *reason = unusable(mpi);
    if (reason)
        return core->refuse(PULSE_ERROR_ARGUMENT, "%s", reason);

    pulse_transport transport = PULSE_TRANSPORT_INIT;
    int thread_level;
    MPI_Comm_rank(mpi, &transport.rank);
    MPI_Comm_size(mpi, &transport.ranks);
    MPI_Query_thread(&thread_level);
    mpi_transport *self = calloc(1, sizeof *self + 4 * sizeof(int) * (size_t)transport.ranks);
    pl_piece_list *incoming = calloc((size_t)transport.ranks, sizeof *incoming);
    if (!self || !incoming) {
        free(self);
        free(incoming);
        return core->refuse(PULSE_ERROR_MEMORY, "rank %d: out of memory", transport.rank);
    }
    self->ranks = transport.ranks;
    self->request = MPI_REQUEST_NULL;
    pulse_status status = duplicate(self, mpi, pl_timeout_of(config), core);
    if (status != PULSE_OK) {
        core->refuse(status, "rank %d: %s", transport.rank, self->error);
        free(incoming);
        if (self->request == MPI_REQUEST_NULL)
            free(self);
        return status; /* NOLINT(clang-analyzer-unix.Malloc): MPI still writes to it */
    }
    MPI_Comm_set_errhandler(self->comm, MPI_ERRORS_RETURN);
    self->streams = (pl_mpi_streams){self->comm, transport.ranks, incoming};

    transport.context = self;
    transport.start = start;
    transport.test = test;
    transport.send = send_bytes;
    transport.receive = receive_bytes;
    transport.progress = progress;
    transport.last_error = last_error;
    transport.destroy = destroy;
    transport.flags = thread_level == MPI_THREAD_MULTIPLE ? PULSE_TRANSPORT_ANY_THREAD : 0;
    status = pulse_comm_from_transport(&transport, config, comm);
    if (status == PULSE_OK && comm)
        self->user = *comm;
    else
        destroy(self);
    return status;
}
