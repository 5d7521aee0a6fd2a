/* A pulse_transport on grouped ncclSend and ncclRecv. Its communicator is nonblocking, so that no
 * call waits for a peer, and every wait is a poll that the timeout can end. */
#include "nccl_transport.h"

#include <sched.h>
#include <stdlib.h>

#include "base/clock.h"
#include "private.h"

enum {
    SHUTDOWN_MS = 5000 /* for an aborted stream to drain, and for the peers to let go */
};

bool pl_nccl_worked(pl_queue *queue, ncclResult_t code, const char *what) {
    if (code == ncclSuccess || code == ncclInProgress)
        return true;
    const char *detail = ncclGetLastError(NULL);
    return pl_fail(&queue->error, PULSE_ERROR_TRANSPORT, "%s: %s%s%s", what,
                   ncclGetErrorString(code), detail && *detail ? ": " : "", detail ? detail : "");
}

/* Whether NCCL has finished its part of the last call, and nothing has failed since.
 *
 * Before 2.26.2, a nonblocking call stays in the calling thread's own storage until the next call
 * that uses the communicator, and polling is no such call. In between, NCCL crashes if that thread
 * uses another communicator, such as the caller's, or ends. So ncclCommCount is the next call. */
static bool settled(pl_queue *queue, ncclComm_t comm) {
    ncclResult_t state = ncclInProgress;
    int ranks;
    return pl_nccl_worked(queue, ncclCommGetAsyncError(comm, &state), "ncclCommGetAsyncError") &&
           pl_nccl_worked(queue, state, "NCCL failed") && state == ncclSuccess &&
           pl_nccl_worked(queue, ncclCommCount(comm, &ranks), "ncclCommCount");
}

static void sleep_briefly(void) {
    nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
}

bool pl_nccl_wait(pl_queue *queue, ncclComm_t comm, int64_t timeout_ms) {
    double start = pl_now();
    for (; !settled(queue, comm); sleep_briefly())
        if (!pl_healthy(queue) || pl_out_of_time(start, timeout_ms))
            return false;
    return true;
}

static void post(pl_nccl *self) {
    pl_queue *queue = &self->staging.queue;
    if (!pl_healthy(queue) || !pl_nccl_worked(queue, ncclGroupStart(), "ncclGroupStart"))
        return;
    for (int peer = 0; peer < self->staging.ranks; peer++) {
        pl_span sends[PL_PARTS];
        pl_span receives[PL_PARTS];
        pl_list_transfers(&self->staging, peer, sends, receives);
        for (int part = 0; part < PL_PARTS && pl_healthy(queue); part++) {
            if (sends[part].size > 0)
                pl_nccl_worked(queue,
                               ncclSend(sends[part].data, sends[part].size, ncclUint8, peer,
                                        self->comm, queue->stream),
                               "ncclSend");
            if (receives[part].size > 0)
                pl_nccl_worked(queue,
                               ncclRecv((void *)receives[part].data, receives[part].size, ncclUint8,
                                        peer, self->comm, queue->stream),
                               "ncclRecv");
        }
    }
    pl_nccl_worked(queue, ncclGroupEnd(), "ncclGroupEnd");
}

static pl_scope enter(pl_nccl *self) {
    return pl_enter(&self->staging.queue, self->staging.gpu->source.device);
}

static pulse_status leave(const pl_nccl *self, pl_scope previous) {
    pl_leave(previous);
    return pl_healthy(&self->staging.queue) ? PULSE_OK : PULSE_ERROR_TRANSPORT;
}

typedef struct shutdown_call {
    ncclResult_t (*end)(ncclComm_t comm);
    ncclComm_t comm;
    int device;
    atomic_bool was_read; /* set once the thread has copied this struct, which it may outlive */
} shutdown_call;

static void *run_shutdown_call(void *argument) {
    shutdown_call *given = argument;
    const shutdown_call job = {given->end, given->comm, given->device};
    atomic_store(&given->was_read, true);
    pl_scope previous = pl_enter(&(pl_queue){0}, job.device);
    job.end(job.comm);
    pl_leave(previous);
    return NULL;
}

/* ncclCommAbort and ncclCommDestroy both wait for the whole GPU, where the caller's own work may be
 * stuck on a dead peer. So another thread makes the call, and this one gives it SHUTDOWN_MS. An
 * interrupt does not shorten that: a healthy abort can take half a second, and a program must not
 * exit in the middle of it. */
static void end_comm(pl_nccl *self, ncclResult_t (*end)(ncclComm_t comm)) {
    pl_gpu *gpu = self->staging.gpu;
    if (!self->comm)
        return;
    pthread_t thread;
    shutdown_call job = {end, self->comm, gpu->source.device};
    bool running = pl_thread_start(&thread, run_shutdown_call, &job);
    while (running && !atomic_load(&job.was_read))
        sched_yield();
    self->comm = NULL;
    gpu->stuck |= !running;
    pl_queue queue = {.stream = self->staging.queue.stream};
    pl_scope previous = pl_enter(&queue, gpu->source.device);
    for (double start = pl_now(); !gpu->stuck; sleep_briefly()) {
        running = running && pthread_tryjoin_np(thread, NULL) != 0;
        if (!running && pl_drained(&queue))
            break;
        gpu->stuck = 1e3 * (pl_now() - start) > SHUTDOWN_MS;
    }
    if (running)
        pthread_detach(thread);
    pl_leave(previous);
}

/* Only aborting a communicator ends a receive that will never be matched. The stream never touches
 * the exchange's own buffers, so those are always free. */
static pulse_status cancel(void *context) {
    end_comm(context, ncclCommAbort);
    return PULSE_OK;
}

static pulse_status start(void *context, const pulse_exchange *exchange) {
    pl_nccl *self = context;
    pl_scope previous = enter(self);
    self->launched = false;
    const pl_link_exchange *transfer = (const pl_link_exchange *)exchange;
    if (pl_healthy(&self->staging.queue) && transfer->slice == 0)
        pl_stage_outgoing(&self->staging, transfer);
    post(self);
    if (!pl_healthy(&self->staging.queue))
        cancel(self);
    return leave(self, previous);
}

static pulse_status test(void *context, int *done) {
    pl_nccl *self = context;
    pl_queue *queue = &self->staging.queue;
    pl_scope previous = enter(self);
    const pl_link_exchange *transfer = self->staging.transfer;
    bool is_last = transfer->slice + 1 == transfer->slices;
    /* A nonblocking communicator enqueues its receives late, so work enqueued before it has settled
     * would run ahead of them. */
    if (settled(queue, self->comm)) {
        if (!self->launched && is_last)
            pl_stage_incoming(&self->staging);
        self->launched = true;
        /* NCCL's kernels also end when it fails, so check its status again after the stream
         * drains. */
        *done = pl_drained(queue) && pl_healthy(queue) && settled(queue, self->comm);
    }
    if (*done && is_last)
        pl_deliver(&self->staging);
    return leave(self, previous);
}

static const char *last_error(void *context) {
    return ((pl_nccl *)context)->staging.queue.error.text;
}

void pl_nccl_disconnect(pl_nccl *self) {
    pl_queue queue = {0};
    pl_scope previous = pl_enter(&queue, self->staging.gpu->source.device);
    /* Finalizing lets the last messages leave, which aborting would cut off. */
    bool flushed = self->comm && !self->staging.gpu->stuck &&
                   pl_nccl_worked(&queue, ncclCommFinalize(self->comm), "") &&
                   pl_nccl_wait(&queue, self->comm, SHUTDOWN_MS);
    end_comm(self, flushed ? ncclCommDestroy : ncclCommAbort);
    pl_close_queue(&self->staging.queue);
    pl_leave(previous);
}

static void destroy(void *context) {
    pl_nccl_disconnect(context);
    free(context);
}

pulse_transport pl_nccl_callbacks(pl_nccl *self) {
    pulse_transport transport = PULSE_TRANSPORT_INIT;
    transport.context = self;
    transport.rank = self->staging.queue.rank;
    transport.ranks = self->staging.ranks;
    transport.start = start;
    transport.test = test;
    transport.cancel = cancel;
    transport.last_error = last_error;
    transport.destroy = destroy;
    transport.flags = PULSE_TRANSPORT_ANY_THREAD;
    return transport;
}
