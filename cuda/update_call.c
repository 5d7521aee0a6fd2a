#include "update_call.h"

#include "private.h"

/* Checks all buffers of a list, and notes in `places`, unless that is NULL, which are pinned. */
static bool locate(pl_gpu *gpu, int device, const pl_shards *shards, const char *owner,
                   uint8_t *places) {
    static const char *const names[PL_ARRAYS] = {"local", "momentum", "theta", "residual"};
    for (size_t i = 0; i < shards->tensors.count; i++) {
        const pl_tensor *tensor = &shards->tensors.items[i];
        unsigned on_host = 0;
        for (unsigned array = 0; array < PL_ARRAYS; array++) {
            bool is_pinned = false;
            pl_error fault = {0};
            if (tensor->arrays.all[array] &&
                !pl_locate(tensor->arrays.all[array], tensor->count, device, 0, &is_pinned, &fault))
                return fault.status == PULSE_ERROR_ARGUMENT
                           ? pl_fail(&gpu->queue.error, fault.status,
                                     "%s%s of tensor \"%.160s\" %s", owner, names[array],
                                     shards->places[i].name, fault.text)
                           : pl_fail(&gpu->queue.error, fault.status, "%s", fault.text);
            on_host |= (unsigned)is_pinned << array;
        }
        /* The offload has no room for local weights, so kernels reach pinned ones directly. */
        if (places)
            gpu->offload.is_used |= (places[i] = (uint8_t)(on_host & ~PL_USES_LOCAL)) != 0;
    }
    return true;
}

bool pl_begin_update(pl_update_gpu *self, const pl_shards *shards) {
    pl_gpu *gpu = &self->gpu;
    pl_error *error = &gpu->queue.error;
    const size_t count = shards->tensors.count;
    self->shards = shards;
    if (shards->tensors.elements == 0)
        return false;
    error->status = PULSE_OK;
    int device = gpu->source.device >= 0 ? gpu->source.device : pl_gpu_of_buffers(&shards->tensors);
    if (device < 0)
        pl_find_gpu("", &device, error);
    self->previous = pl_enter(&gpu->queue, device);
    self->has_written = gpu->offload.is_used = false;

    pl_tensors *tensors = &self->spec.tensors;
    pl_buffer memory = tensors->memory;
    *tensors = shards->tensors;
    tensors->memory = memory;
    tensors->items = pl_buffer_reserve(&tensors->memory, count * sizeof(pl_tensor),
                                       gpu->source.workspace, error);
    uint8_t *places = pl_buffer_reserve(&gpu->offload.places, count, gpu->source.workspace, error);
    if (!pl_healthy(&gpu->queue) || !locate(gpu, device, shards, "", places) ||
        !pl_open_gpu(gpu, device))
        return false;
    memcpy(tensors->items, shards->tensors.items, count * sizeof(pl_tensor));
    pl_wait_for_caller(gpu, PULSE_ERROR_ARGUMENT);
    return pl_healthy(&gpu->queue);
}

bool pl_end_update(pl_update_gpu *self, pl_error *error) {
    pl_gpu *gpu = &self->gpu;
    if (self->shards->tensors.elements == 0)
        return true;
    if (pl_finish(gpu))
        for (pl_heap *heap = gpu->heaps; heap < gpu->heaps + PL_HEAPS; heap++)
            pl_heap_trim(heap);
    pl_leave(self->previous);
    const pl_error *cause = &gpu->queue.error;
    bool is_torn = self->has_written && cause->status == PULSE_ERROR_DEVICE;
    return cause->status == PULSE_OK ||
           pl_fail(error, cause->status, "%s%s", pl_without_rank(cause->text),
                   is_torn ? ", which leaves the buffers in no known state" : "");
}

bool pl_add_sources(pl_update_gpu *self, const pl_shards *sources, const char *owner) {
    self->gpu.offload.is_used = false;
    return locate(&self->gpu, self->gpu.source.device, sources, owner, NULL);
}

void pl_align_to_chunks(pl_update_gpu *self) {
    pl_tensors *tensors = &self->spec.tensors;
    tensors->extent = 0;
    for (pl_tensor *t = tensors->items; t < tensors->items + tensors->count; t++) {
        t->first = tensors->extent;
        tensors->extent += pl_ceil_div(t->count, PL_CHUNK_ELEMENTS) * PL_CHUNK_ELEMENTS;
    }
}

bool pl_plan_update(pl_update_gpu *self, size_t window_chunks) {
    const size_t words = pl_ceil_div(self->spec.tensors.extent, PL_WORD);
    const size_t chunks = pl_ceil_div(words, PL_CHUNK_WORDS);
    if (chunks == 0)
        return false;
    self->spec.plan = (pl_plan){.ranks = 1,
                                .words = words,
                                .chunks = chunks,
                                .window_chunks = PL_MIN(window_chunks, chunks),
                                .windows = pl_ceil_div(chunks, window_chunks),
                                .fills_chunks = true};
    pl_describe_buffers(&self->gpu, &self->spec.plan);
    pl_prepare_offload(&self->gpu);
    return pl_healthy(&self->gpu.queue);
}

void pl_enqueue_writes(pl_update_gpu *self, pl_range windows, unsigned reads, unsigned writes,
                       pl_pass pass, const void *context) {
    pl_queue *queue = &self->gpu.queue;
    if (!pl_healthy(queue))
        return;
    self->has_written = writes != 0;
    pl_enqueue_pass(&self->gpu, windows, reads, writes, pass, context);
    /* Any other status would promise that nothing is lost. */
    if (self->has_written && !pl_healthy(queue))
        queue->error.status = PULSE_ERROR_DEVICE;
}

void pl_blame_bad_element(pl_update_gpu *self, pl_bad_element found, const char *what,
                          float value) {
    pulse_private_table(PL_VERSION)
        ->blame_value(self->shards, found.tensor, what, found.index, value, &self->gpu.queue.error);
}
