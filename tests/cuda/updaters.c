#include "updaters.h"

#include <stdlib.h>

#include "update_call.h"

static void cut(cut_trainer *self, float *theta, float *momentum, float *residual) {
    static const char *const names[CUT_SHARDS] = {"a", "b", "c"};
    self->counts[0] = 1000;
    self->counts[2] = self->buffers.count - self->counts[0];
    for (size_t i = 0, at = 0; i < CUT_SHARDS; at += self->counts[i++])
        self->shards[i] =
            (pulse_shard){names[i],      theta + at, self->buffers.local + at, momentum + at,
                          residual + at, 1,          &self->counts[i]};
}

twins *make_twins(size_t count, bool offloads, const pulse_cuda_allocator *allocator) {
    twins *self = allocate(1, sizeof *self);
    const trainer *host = &self->host.buffers;
    const trainer *device = &self->device.buffers;
    self->host.buffers = make_trainer(0, count, DATA_TRAINING);
    self->device.buffers = send_trainer(host);
    cut(&self->host, host->theta, host->momentum, host->residual);
    cut(&self->device, device->theta, device->momentum, device->residual);
    if (offloads) {
        EXPECT_CUDA(cudaHostAlloc((void **)&self->pinned, 3 * count * sizeof(float), 0));
        cut(&self->device, self->pinned, self->pinned + count, self->pinned + 2 * count);
        send_twin(self);
    }
    EXPECT_OK(pulse_updater_create(2, &self->host.updater));
    EXPECT_OK(pulse_cuda_updater_create(2, allocator, own_stream, &self->device.updater));
    return self;
}

void free_twins(twins *self) {
    pulse_updater_destroy(self->host.updater);
    pulse_updater_destroy(self->device.updater);
    EXPECT_CUDA(cudaFreeHost(self->pinned));
    drop_trainer(&self->device.buffers);
    free_trainer(&self->host.buffers);
    free(self);
}

static void copy_state(const cut_trainer *to, const cut_trainer *from) {
    const size_t size = to->buffers.count * sizeof(float);
    on_gpu.copy(to->shards->theta, from->shards->theta, size);
    on_gpu.copy(to->shards->local, from->shards->local, size);
    on_gpu.copy(to->shards->momentum, from->shards->momentum, size);
    on_gpu.copy(to->shards->residual, from->shards->residual, size);
    on_gpu.copy(to->buffers.grad, from->buffers.grad, size);
    on_gpu.copy(to->buffers.out, from->buffers.out, size);
}

void send_twin(twins *self) {
    copy_state(&self->device, &self->host);
}

void fetch_twin(twins *self) {
    copy_state(&self->host, &self->device);
}

bool twins_match(twins *self) {
    const trainer *device = &self->device.buffers;
    const pulse_shard *state = self->device.shards;
    if (self->pinned) {
        on_gpu.copy(device->theta, state->theta, device->count * sizeof(float));
        on_gpu.copy(device->momentum, state->momentum, device->count * sizeof(float));
        on_gpu.copy(device->residual, state->residual, device->count * sizeof(float));
    }
    return matches_host(device, &self->host.buffers);
}

void shrink_windows(pulse_updater *updater) {
    pl_update_gpu *gpu = updater->device;
    gpu->window_chunks = 2;
    gpu->window_bytes = 30000;
}

pulse_status call_updater(const cut_trainer *self, update_call call, pulse_update update) {
    const float *onto[CUT_SHARDS];
    pulse_shard departed[CUT_SHARDS];
    for (size_t i = 0, at = 0; i < CUT_SHARDS; at += self->counts[i++]) {
        onto[i] = self->buffers.grad + at;
        departed[i] = (pulse_shard){self->shards[i].name, self->buffers.grad + at,
                                    self->buffers.out + at, .ndim = 1, .shape = &self->counts[i]};
    }
    const pulse_step step = {&update, 1, NULL, 3, 0.7F, 0.9F, 0, 1};
    if (call == CALL_SELECT)
        return pulse_select(self->updater, self->shards, CUT_SHARDS, NULL, &(pulse_selection){0});
    if (call == CALL_APPLY)
        return pulse_apply(self->updater, self->shards, CUT_SHARDS, &step, 1);
    if (call == CALL_REBASE)
        return pulse_rebase(self->updater, self->shards, CUT_SHARDS, onto, 0.5F, &update, 1);
    return pulse_add_residual(self->updater, self->shards, departed, CUT_SHARDS);
}

pulse_update host_update(const twins *self) {
    pulse_rule rule = PULSE_RULE_INIT;
    rule.dry_run = 1;
    pulse_selection selection = {0};
    EXPECT_OK(pulse_select(self->host.updater, self->host.shards, CUT_SHARDS, &rule, &selection));
    return selection.update;
}

void *allocate_anywhere(size_t size) {
    static rng random;
    if (random_below(&random, 3) == 0)
        return on_gpu.allocate(size);
    void *memory = NULL;
    EXPECT_CUDA(cudaHostAlloc(&memory, size, 0));
    return memory;
}

void release_anywhere(void *memory) {
    struct cudaPointerAttributes where;
    EXPECT_CUDA(cudaPointerGetAttributes(&where, memory));
    EXPECT_CUDA(where.type == cudaMemoryTypeHost ? cudaFreeHost(memory) : cudaFree(memory));
}
