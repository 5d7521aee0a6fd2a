#include "allreduce/state.h"

#include <stdlib.h>

#include "allreduce/host_backend.h"

pl_allreduce *pl_allreduce_create(pulse_comm *comm) {
    pl_allreduce *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    self->round.comm = comm;
    self->workers = (pl_workers){comm, pl_channel_advance};
    self->stats = (pulse_stats)PULSE_STATS_INIT;
    self->host = pl_make_host_backend(&self->workers, &comm->workspace);
    if (pl_pipeline_init(&self->pipeline, comm, self->host) && self->host &&
        pl_gather_init(&self->gather, comm))
        return self;
    pl_allreduce_destroy(self);
    return NULL;
}

void pl_allreduce_destroy(pl_allreduce *self) {
    if (!self)
        return;
    if (self->host)
        self->host->destroy(self->host);
    if (self->device)
        self->device->destroy(self->device);
    free((void *)self->pipeline.round.tensors.names.items);
    pl_pipeline_destroy(&self->pipeline);
    pl_gather_destroy(&self->gather);
    pl_workers_destroy(&self->workers);
    free(self);
}

void pl_allreduce_release_buffers(pl_allreduce *self) {
    pulse_comm *comm = self->round.comm;
    pl_gather_release(&self->gather);
    pl_workers_release(&self->workers);
    pl_buffer_release(&self->pipeline.spans, &comm->workspace);
    self->host->release(self->host);
    if (self->device)
        self->device->release(self->device);
}

void pl_allreduce_release(pl_allreduce *self) {
    pl_buffer_release(&self->pipeline.round.tensors.memory, &self->round.comm->workspace);
    pl_allreduce_release_buffers(self);
}
