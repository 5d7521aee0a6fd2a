/* A pulse_transport on grouped ncclSend and ncclRecv. Its communicator is nonblocking, so that no
 * call waits for a peer, and every wait is a poll that the timeout can end. */
#include <stdlib.h>

#include "allreduce/private.h"
#include "base/clock.h"
#include "buffers.h"
#include "freight.h"

enum {
    PARTING_MS = 5000 /* for an aborted stream to drain, and for the peers to let go */
};

typedef struct nccl_transport {
    ncclComm_t comm;
    pl_freight freight;
    bool launched;      /* NCCL has put the exchange into the stream */
    pl_workspace early; /* until the pulse_comm has one */
} nccl_transport;

static bool worked(pl_queue *queue, ncclResult_t code, const char *what) {
    if (code == ncclSuccess || code == ncclInProgress)
        return true;
    const char *detail = ncclGetLastError(NULL);
    return pl_fail(&queue->error, PULSE_ERROR_TRANSPORT, "%s: %s%s%s", what,
                   ncclGetErrorString(code), detail && *detail ? ": " : "", detail ? detail : "");
}

/* Whether NCCL has finished its part of the last call, and nothing has failed since. */
static bool settled(pl_queue *queue, ncclComm_t comm) {
    ncclResult_t state = ncclInProgress;
    return worked(queue, ncclCommGetAsyncError(comm, &state), "ncclCommGetAsyncError") &&
           worked(queue, state, "NCCL failed") && state == ncclSuccess;
}

/* Sleeps a little, and returns whether there is time left. A timeout of 0 is none. */
static bool pause_within(double start, int64_t timeout_ms) {
    nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    return timeout_ms == 0 || 1e3 * (pl_now() - start) < (double)timeout_ms;
}

static bool settle(pl_queue *queue, ncclComm_t comm, int64_t timeout_ms) {
    double start = pl_now();
    while (!settled(queue, comm))
        if (!pl_healthy(queue) || !pause_within(start, timeout_ms))
            return false;
    return true;
}

static void post(nccl_transport *self) {
    pl_queue *queue = &self->freight.queue;
    if (!pl_healthy(queue) || !worked(queue, ncclGroupStart(), "ncclGroupStart"))
        return;
    for (int peer = 0; peer < self->freight.ranks; peer++) {
        pl_span sends[PL_PARTS];
        pl_span receives[PL_PARTS];
        pl_parts(&self->freight, peer, sends, receives);
        for (int part = 0; part < PL_PARTS && pl_healthy(queue); part++) {
            if (sends[part].size > 0)
                worked(queue,
                       ncclSend(sends[part].data, sends[part].size, ncclUint8, peer, self->comm,
                                queue->stream),
                       "ncclSend");
            if (receives[part].size > 0)
                worked(queue,
                       ncclRecv((void *)receives[part].data, receives[part].size, ncclUint8, peer,
                                self->comm, queue->stream),
                       "ncclRecv");
        }
    }
    worked(queue, ncclGroupEnd(), "ncclGroupEnd");
}

static pl_scope enter(nccl_transport *self) {
    return pl_enter(&self->freight.queue, self->freight.gpu->source.device);
}

static pulse_status leave(const nccl_transport *self, pl_scope previous) {
    pl_leave(previous);
    return pl_healthy(&self->freight.queue) ? PULSE_OK : PULSE_ERROR_TRANSPORT;
}

static void *abort_comm(void *comm) {
    ncclCommAbort(comm);
    return NULL;
}

/* Only aborting a communicator ends a receive that will never be matched. NCCL then waits for the
 * whole GPU, where the caller's own work may be stuck on the same peer, so another thread does it.
 * The stream never touches the exchange's own buffers, so those are always free. */
static pulse_status cancel(void *context) {
    nccl_transport *self = context;
    pl_gpu *gpu = self->freight.gpu;
    if (!self->comm)
        return PULSE_OK;
    pthread_t thread;
    bool running = pl_thread_start(&thread, abort_comm, self->comm);
    self->comm = NULL;
    gpu->stuck |= !running;
    pl_queue queue = {.stream = self->freight.queue.stream};
    pl_scope previous = pl_enter(&queue, gpu->source.device);
    for (double start = pl_now(); !gpu->stuck; gpu->stuck = !pause_within(start, PARTING_MS)) {
        running = running && pthread_tryjoin_np(thread, NULL) != 0;
        if (!running && pl_drained(&queue))
            break;
    }
    if (running)
        pthread_detach(thread);
    pl_leave(previous);
    return PULSE_OK;
}

static pulse_status start(void *context, const pulse_exchange *exchange) {
    nccl_transport *self = context;
    pl_scope previous = enter(self);
    self->launched = false;
    const pl_shipment *shipment = (const pl_shipment *)exchange;
    if (pl_healthy(&self->freight.queue) && shipment->slice == 0)
        pl_load(&self->freight, shipment);
    post(self);
    if (!pl_healthy(&self->freight.queue))
        cancel(self);
    return leave(self, previous);
}

static pulse_status test(void *context, int *done) {
    nccl_transport *self = context;
    pl_queue *queue = &self->freight.queue;
    pl_scope previous = enter(self);
    const pl_shipment *shipment = self->freight.shipment;
    bool is_last = shipment->slice + 1 == shipment->slices;
    /* Work that is enqueued sooner than this would run before the receives. */
    if (settled(queue, self->comm)) {
        if (!self->launched && is_last)
            pl_unload(&self->freight);
        self->launched = true;
        /* NCCL's kernels also end when it fails, so it is asked once more. */
        *done = pl_drained(queue) && pl_healthy(queue) && settled(queue, self->comm);
    }
    if (*done && is_last)
        pl_deliver(&self->freight);
    return leave(self, previous);
}

static const char *last_error(void *context) {
    return ((nccl_transport *)context)->freight.queue.error.text;
}

static void disconnect(nccl_transport *self) {
    pl_queue queue = {0};
    pl_scope previous = pl_enter(&queue, self->freight.gpu->source.device);
    if (self->comm && !self->freight.gpu->stuck &&
        worked(&queue, ncclCommFinalize(self->comm), "") && settle(&queue, self->comm, PARTING_MS))
        ncclCommDestroy(self->comm);
    else
        cancel(self);
    pl_close_queue(&self->freight.queue);
    pl_leave(previous);
}

static void destroy(void *context) {
    disconnect(context);
    free(context);
}

/* Returns false if NCCL may yet write self->comm. */
static bool split(nccl_transport *self, ncclComm_t parent, int64_t timeout_ms) {
    pl_queue *queue = &self->freight.queue;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (!worked(queue, ncclCommSplit(parent, 0, queue->rank, &self->comm, &config),
                "ncclCommSplit"))
        return true;
    bool made = settle(queue, parent, timeout_ms);
    bool in_progress = !made && pl_healthy(queue);
    if (!made || !settle(queue, self->comm, timeout_ms))
        pl_fail(&queue->error, PULSE_ERROR_TIMEOUT,
                "not all ranks came to make the communicator within %lld ms (timeout_ms)",
                (long long)timeout_ms);
    return !in_progress;
}

/* Returns false if `self` must never be freed. */
static bool connect_ranks(nccl_transport *self, ncclComm_t nccl, int64_t timeout_ms,
                          pl_error *error) {
    pl_gpu *gpu = self->freight.gpu;
    pl_queue *queue = &self->freight.queue;
    int device = 0;
    if (settle(queue, nccl, timeout_ms) &&
        worked(queue, ncclCommUserRank(nccl, &queue->rank), "ncclCommUserRank") &&
        worked(queue, ncclCommCount(nccl, &self->freight.ranks), "ncclCommCount"))
        worked(queue, ncclCommCuDevice(nccl, &device), "ncclCommCuDevice");
    else
        pl_fail(&queue->error, PULSE_ERROR_TIMEOUT,
                "the NCCL communicator was still busy after %lld ms (timeout_ms)",
                (long long)timeout_ms);
    if (!pl_healthy(queue)) {
        *error = queue->error;
        return true;
    }
    self->early.rank = gpu->queue.rank = queue->rank;
    pl_scope previous = pl_enter(&gpu->queue, device);
    bool released = true;
    if (pl_open_gpu(gpu, device) && pl_open_queue(queue)) {
        released = split(self, nccl, timeout_ms);
        if (!pl_healthy(queue))
            pl_fail(error, queue->error.status, "rank %d: %s", queue->rank, queue->error.text);
    } else {
        *error = pl_healthy(queue) ? gpu->queue.error : queue->error;
    }
    pl_leave(previous);
    return released;
}

static pulse_status join(nccl_transport *self, const pulse_config *config, pulse_comm **comm) {
    pulse_transport transport = PULSE_TRANSPORT_INIT;
    transport.context = self;
    transport.rank = self->freight.queue.rank;
    transport.ranks = self->freight.ranks;
    transport.start = start;
    transport.test = test;
    transport.cancel = cancel;
    transport.last_error = last_error;
    transport.destroy = destroy;
    transport.flags = PULSE_TRANSPORT_ANY_THREAD;
    pulse_status status = pulse_comm_from_transport(&transport, config, comm);
    if (status != PULSE_OK || !comm)
        return status;
    pl_gpu *gpu = self->freight.gpu;
    gpu->base.release(&gpu->base);
    gpu->source.workspace = &(*comm)->workspace;
    gpu->engine = &(*comm)->engine;
    gpu->engine->device = &gpu->base;
    (*comm)->channel.link.carries_cargo = true;
    return PULSE_OK;
}

pulse_status pulse_comm_from_nccl(ncclComm_t nccl, const pulse_config *config, pulse_comm **comm) {
    if (comm)
        *comm = NULL;
    const pl_private *core = pulse_private_table(PL_VERSION);
    if (!core)
        return PULSE_ERROR_MISMATCH;
    pl_error error = {0};
    int current;
    if (!pl_find_gpu("", &current, &error))
        return core->report(&error);
    if (!nccl)
        return core->refuse(PULSE_ERROR_ARGUMENT, "the NCCL communicator is NULL");
    nccl_transport *self = calloc(1, sizeof *self);
    pl_gpu *gpu = self ? pl_make_gpu(&self->early) : NULL;
    if (!gpu) {
        free(self);
        return core->refuse(PULSE_ERROR_MEMORY, "out of memory");
    }
    self->freight.gpu = gpu;
    bool released = connect_ranks(self, nccl, pl_timeout_of(config), &error);
    pulse_status status = error.status ? core->report(&error) : join(self, config, comm);
    if (status == PULSE_OK)
        return status;
    if (released && gpu->source.device >= 0)
        disconnect(self);
    gpu->base.destroy(&gpu->base);
    if (released)
        free(self);
    return status; /* NOLINT(clang-analyzer-unix.Malloc): NCCL still writes to it */
}
