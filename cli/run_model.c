#include "run_model.h"

#include <stdlib.h>

bool open_run_model(run_model *self, const request *asked, pl_error *error) {
    *self = (run_model){.model = PULSE_RUN_MODEL_INIT};
    return open_run(asked, &self->run, error);
}

static pulse_shard shard_of(const pl_declared *each) {
    return (pulse_shard){each->name, .ndim = each->whole.ndim, .shape = each->whole.whole};
}

static bool make_room(run_model *self, int threads, pl_error *error) {
    const pl_manifest *manifest = &self->run->manifest;
    const size_t values = 2 * manifest->elements + manifest->buffer_elements;
    self->tensors = calloc(manifest->tensor_count + manifest->buffer_count, sizeof *self->tensors);
    self->memory = calloc(values + 1, sizeof(float));
    if (!self->tensors || !self->memory)
        return pl_fail(error, PULSE_ERROR_MEMORY,
                       "out of memory: replaying this run needs %.1f GB for theta and the momentum",
                       4e-9 * (double)values);
    self->buffers = self->tensors + manifest->tensor_count;
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        pulse_shard *shard = &self->tensors[i].shard;
        *shard = shard_of(&manifest->tensors[i]);
        shard->theta = self->memory + manifest->tensors[i].first;
        shard->momentum = shard->theta + manifest->elements;
    }
    for (size_t i = 0; i < manifest->buffer_count; i++) {
        self->buffers[i].shard = shard_of(&manifest->buffers[i]);
        self->buffers[i].shard.local =
            self->memory + 2 * manifest->elements + manifest->buffers[i].first;
    }
    self->model.tensors = self->tensors;
    self->model.tensor_count = manifest->tensor_count;
    self->model.buffers = self->buffers;
    self->model.buffer_count = manifest->buffer_count;
    return pl_succeeds(pulse_updater_create(threads, &self->model.updater), error);
}

bool replay_to(run_model *self, const request *asked, uint64_t round, uint64_t check_from,
               pl_error *error) {
    return (self->tensors || make_room(self, asked->threads, error)) &&
           pl_read_round(self->run, &self->model, round, check_from, error);
}

void close_run_model(run_model *self) {
    pulse_run_destroy(self->run);
    pulse_updater_destroy(self->model.updater);
    free(self->tensors);
    free(self->memory);
    *self = (run_model){0};
}
