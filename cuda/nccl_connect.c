/* Makes a pulse_comm on an NCCL communicator of the library's own, which it is free to abort. */
#include "nccl_connect.h"

#include <stdlib.h>

#include "backend.h"
#include "nccl_transport.h"
#include "private.h"

/* Where the NCCL communicator comes from: a split of the caller's `parent`, or else a new one from
 * `id`. */
typedef struct origin {
    ncclComm_t parent;
    const ncclUniqueId *id;
    int rank;
    int ranks;
    int device;
} origin;

static bool read_parent(origin *from, int64_t timeout_ms, pl_error *error) {
    pl_queue queue = {0};
    if (pl_nccl_wait(&queue, from->parent, timeout_ms) &&
        pl_nccl_worked(&queue, ncclCommUserRank(from->parent, &from->rank), "ncclCommUserRank") &&
        pl_nccl_worked(&queue, ncclCommCount(from->parent, &from->ranks), "ncclCommCount") &&
        pl_nccl_worked(&queue, ncclCommCuDevice(from->parent, &from->device), "ncclCommCuDevice"))
        return true;
    *error = queue.error;
    return pl_fail(error, PULSE_ERROR_TIMEOUT,
                   "the NCCL communicator was still busy after %lld ms (timeout_ms)",
                   (long long)timeout_ms);
}

/* The variable overrides a communicator's own setting, and nothing can end a blocking call's wait
 * for a dead peer. It is parsed as NCCL parses it. */
static bool may_be_nonblocking(pl_queue *queue) {
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    return !blocking || strtoll(blocking, NULL, 0) != 1 ||
           pl_fail(&queue->error, PULSE_ERROR_ARGUMENT,
                   "NCCL_COMM_BLOCKING=1 would let NCCL wait for a dead rank for ever, whatever "
                   "the timeout; remove it from the environment or from nccl.conf");
}

/* Reports failure in the queue's error. Returns false only if it gave up while NCCL may still write
 * self->comm. */
static bool make_own_comm(pl_nccl *self, const origin *from, int64_t timeout_ms) {
    pl_queue *queue = &self->staging.queue;
    /* A split goes ahead, since peers with a blocking parent would wait in it for ever. */
    if (!from->parent && !may_be_nonblocking(queue))
        return true;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t code =
        from->parent
            ? ncclCommSplit(from->parent, 0, from->rank, &self->comm, &config)
            : ncclCommInitRankConfig(&self->comm, from->ranks, *from->id, from->rank, &config);
    if (!pl_nccl_worked(queue, code, from->parent ? "ncclCommSplit" : "ncclCommInitRankConfig"))
        return true;
    bool exists = !from->parent || pl_nccl_wait(queue, from->parent, timeout_ms);
    bool in_progress = !exists && pl_healthy(queue);
    if (!exists || !pl_nccl_wait(queue, self->comm, timeout_ms))
        pl_fail(&queue->error, PULSE_ERROR_TIMEOUT,
                "not all ranks came to make the communicator within %lld ms (timeout_ms)",
                (long long)timeout_ms);
    may_be_nonblocking(queue); /* by now, NCCL has added nccl.conf to the environment */
    return !in_progress;
}

/* Reports failure in `error`. Returns false only if NCCL may still write to `self`, which must then
 * be leaked. */
static bool connect_ranks(pl_nccl *self, const origin *from, int64_t timeout_ms, pl_error *error) {
    pl_gpu *gpu = self->staging.gpu;
    pl_queue *queue = &self->staging.queue;
    self->setup_workspace.rank = gpu->queue.rank = queue->rank = from->rank;
    self->staging.ranks = from->ranks;
    pl_scope previous = pl_enter(&gpu->queue, from->device);
    bool released = true;
    if (pl_open_gpu(gpu, from->device) && pl_open_queue(queue)) {
        released = make_own_comm(self, from, timeout_ms);
        if (!pl_healthy(queue))
            pl_fail(error, queue->error.status, "rank %d: %s", queue->rank, queue->error.text);
    } else {
        *error = pl_healthy(queue) ? gpu->queue.error : queue->error;
    }
    pl_leave(previous);
    return released;
}

static pulse_status join(pl_nccl *self, const pulse_config *config, pulse_comm **comm) {
    const pulse_transport transport = pl_nccl_callbacks(self);
    pulse_status status = pulse_comm_from_transport(&transport, config, comm);
    if (status != PULSE_OK || !comm)
        return status;
    pl_gpu *gpu = self->staging.gpu;
    pl_attach_gpu(gpu, *comm);
    gpu->nccl = &(*comm)->channel.link;
    gpu->nccl->carries_device_payloads = true;
    return PULSE_OK;
}

static pulse_status make_comm(origin from, const pulse_config *config, pulse_comm **comm) {
    if (comm)
        *comm = NULL;
    const pl_private *core = pulse_private_table(PL_VERSION);
    if (!core)
        return PULSE_ERROR_MISMATCH;
    pl_error error = {0};
    int current;
    if (!pl_find_gpu("", &current, &error))
        return core->report(&error);
    if (!from.id && !from.parent)
        return core->refuse(PULSE_ERROR_ARGUMENT, "the NCCL communicator is NULL");
    if (from.parent && !read_parent(&from, pl_timeout_of(config), &error))
        return core->report(&error);
    pl_nccl *self = calloc(1, sizeof *self);
    pl_gpu *gpu = self ? pl_make_gpu(&self->setup_workspace) : NULL;
    if (!gpu) {
        free(self);
        return core->refuse(PULSE_ERROR_MEMORY, "out of memory");
    }
    self->staging.gpu = gpu;
    bool released = connect_ranks(self, &from, pl_timeout_of(config), &error);
    pulse_status status = error.status ? core->report(&error) : join(self, config, comm);
    if (status == PULSE_OK)
        return status;
    if (released && gpu->source.device >= 0)
        pl_nccl_disconnect(self);
    gpu->base.destroy(&gpu->base);
    if (released)
        free(self);
    return status; /* NOLINT(clang-analyzer-unix.Malloc): NCCL still writes to it */
}

pulse_status pulse_comm_from_nccl(ncclComm_t nccl, const pulse_config *config, pulse_comm **comm) {
    return make_comm((origin){.parent = nccl}, config, comm);
}

pulse_status pl_comm_from_nccl_id(const ncclUniqueId *id, int rank, int ranks, int device,
                                  const pulse_config *config, pulse_comm **comm) {
    return make_comm((origin){NULL, id, rank, ranks, device}, config, comm);
}
