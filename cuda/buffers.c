#include "buffers.h"

#include "kernels/sampling.h"

_Static_assert((int)PL_GPU_THETA == PL_THETA && (int)PL_GPU_OUTPUT == PL_OUTPUT &&
                   (int)PL_GPU_RESIDUAL == PL_RESIDUAL && (int)PL_GPU_STEP == PL_FORM_STEP &&
                   (int)PL_GPU_LOSSLESS == PL_FORM_LOSSLESS,
               "the kernels number arrays and forms as the host does");
_Static_assert(PL_TILE == PL_BLOCK_WORDS * PL_WORD, "a tile is a block of the fingerprint");

static bool lies_pinned(const struct cudaPointerAttributes *where, const float *address) {
    return where->type == cudaMemoryTypeHost && where->devicePointer == address;
}

bool pl_locate(const float *start, size_t count, int device, int rank, bool *is_pinned,
               pl_error *fault) {
    const pulse_status bad = PULSE_ERROR_ARGUMENT;
    if ((uintptr_t)start % sizeof(float) != 0)
        return pl_fail(fault, bad, "is not aligned to a float");
    struct cudaPointerAttributes first;
    struct cudaPointerAttributes last;
    const char *what = "cudaPointerGetAttributes";
    if (!pl_cuda_worked(cudaPointerGetAttributes(&first, start), what, rank, fault) ||
        !pl_cuda_worked(cudaPointerGetAttributes(&last, start + count - 1), what, rank, fault))
        return false;
    if (is_pinned &&
        (*is_pinned = lies_pinned(&first, start) && lies_pinned(&last, start + count - 1)))
        return true;
    if (!pl_is_device_memory(&first))
        return pl_fail(fault, bad, "is host memory; the CUDA calls take device memory%s",
                       is_pinned ? ", or for this array pinned memory" : "");
    if (!pl_is_device_memory(&last))
        return pl_fail(fault, bad, "ends before its count of %zu", count);
    return first.type != cudaMemoryTypeDevice || first.device == device ||
           pl_fail(fault, bad, "is on GPU %d, and this call works on GPU %d", first.device, device);
}

/* Checks one array. If that may be in pinned memory, `on_host` gets a bit for it when it is. */
static bool locate(const pl_tensors *tensors, size_t index, unsigned array, int rank, int device,
                   uint8_t *on_host, pl_error *error) {
    const pl_tensor *tensor = &tensors->items[index];
    bool is_pinned = false;
    pl_error fault = {0};
    if (!pl_locate(tensor->arrays.all[array], tensor->count, device, rank,
                   on_host ? &is_pinned : NULL, &fault))
        return fault.status == PULSE_ERROR_ARGUMENT
                   ? pl_fail(error, fault.status, "rank %d: %s %s", rank,
                             pl_name(tensors, index, array).text, fault.text)
                   : pl_fail(error, fault.status, "%s", fault.text);
    if (on_host)
        *on_host |= (uint8_t)(is_pinned << array);
    return true;
}

int pl_gpu_of_buffers(const pl_tensors *tensors) {
    int device = -1;
    for (const pl_tensor *t = tensors->items; t < tensors->items + tensors->count; t++)
        for (unsigned array = 0; array < PL_ARRAYS && t->count > 0; array++)
            if (t->arrays.all[array] && (device = pl_gpu_holding(t->arrays.all[array])) >= 0)
                return device;
    return device;
}

static bool locate_tensor(const pl_tensors *tensors, size_t index, int rank, int device,
                          uint8_t *on_host, pl_error *error) {
    const pl_tensor *tensor = &tensors->items[index];
    for (unsigned array = 0; array < PL_ARRAYS; array++) {
        bool is_state = pl_is_step(tensors->form) && array != PL_INPUT;
        if (tensor->arrays.all[array] &&
            !locate(tensors, index, array, rank, device, is_state ? on_host : NULL, error))
            return false;
    }
    return true;
}

bool pl_locate_buffers(pl_gpu *gpu, int device) {
    const pl_tensors *tensors = &gpu->round->tensors;
    pl_error *error = &gpu->queue.error;
    uint8_t *places =
        pl_buffer_reserve(&gpu->offload.places, tensors->count + 1, gpu->source.workspace, error);
    gpu->offload.is_used = false;
    for (size_t index = 0; places && index < tensors->count; index++) {
        places[index] = 0;
        if (tensors->items[index].count > 0 &&
            !locate_tensor(tensors, index, gpu->queue.rank, device, &places[index], error))
            return false;
        gpu->offload.is_used |= places[index] != 0;
    }
    return places != NULL;
}

bool pl_refuse_device_buffers(const pl_tensors *tensors, int rank, pl_error *error) {
    for (size_t index = 0; index < tensors->count; index++) {
        for (unsigned array = 0; array < PL_ARRAYS && tensors->items[index].count > 0; array++) {
            const float *start = tensors->items[index].arrays.all[array];
            struct cudaPointerAttributes where;
            if (start &&
                pl_cuda_worked(cudaPointerGetAttributes(&where, start), "", 0, &(pl_error){0}) &&
                where.type == cudaMemoryTypeDevice)
                return pl_fail(error, PULSE_ERROR_ARGUMENT,
                               "rank %d: %s is device memory; use the calls of pulseloco_cuda.h",
                               rank, pl_name(tensors, index, array).text);
        }
    }
    return true;
}

/* The tables that one copy uploads. After `tensors` comes the index of each chunk's first
 * tensor. */
typedef struct tables {
    unsigned long long first_bad;
    pl_hash_keys keys;
    pl_gpu_tensor tensors[];
} tables;

static void fill_tables(pl_gpu *gpu, const pl_plan *plan, tables *out) {
    const pl_tensors *tensors = &gpu->round->tensors;
    const uint8_t *places = gpu->offload.places.data;
    out->first_bad = ~0ULL;
    pl_fill_keys(&out->keys);
    pl_gpu_tensor *next = out->tensors;
    for (const pl_tensor *t = tensors->items; t < tensors->items + tensors->count; t++) {
        if (t->count == 0)
            continue;
        *next = (pl_gpu_tensor){
            .first = t->first, .end = t->first + t->count, .on_host = places[t - tensors->items]};
        memcpy(next++->arrays, t->arrays.all, sizeof t->arrays.all);
    }
    *next = (pl_gpu_tensor){.first = tensors->extent, .end = UINT64_MAX};

    uint32_t *first_tensors = (uint32_t *)(out->tensors + tensors->count + 1);
    uint32_t tensor = 0;
    for (size_t chunk = 0; chunk <= plan->chunks; chunk++) {
        while (out->tensors[tensor].end <= pl_chunk_words(plan, chunk).first * PL_WORD)
            tensor++;
        first_tensors[chunk] = tensor;
    }
    gpu->tensors = out->tensors;
    gpu->first_tensors = first_tensors;
}

void pl_describe_buffers(pl_gpu *gpu, const pl_plan *plan) {
    if (!pl_finish(gpu))
        return;
    pl_heap_reset(&gpu->heaps[PL_SCRATCH]);
    pl_heap_reset(&gpu->heaps[PL_ROUND]);
    pl_heap_reset(&gpu->heaps[PL_PINNED_STAGE]);
    pl_heap_reset(&gpu->heaps[PL_PINNED_ROUND]);
    const size_t chunks = plan->chunks;
    const pl_tensors *tensors = &gpu->round->tensors;
    const pl_rule *rule = &gpu->round->rule;
    /* With one tensor, every chunk's first is that one, and the device can clear the list itself.
     */
    const size_t listed = tensors->count > 1 ? chunks + 1 : 0;
    pl_mirror mirror =
        pl_take_for_round(gpu, sizeof(tables) + (tensors->count + 1) * sizeof(pl_gpu_tensor) +
                                   (chunks + 1) * sizeof(uint32_t));
    if (!pl_healthy(&gpu->queue))
        return;
    fill_tables(gpu, plan, mirror.host);
    const size_t cleared = (chunks + 1 - listed) * sizeof(uint32_t);
    pl_copy(&gpu->queue, mirror.device, mirror.host, mirror.size - cleared);
    pl_zero(&gpu->queue, (uint8_t *)mirror.device + mirror.size - cleared, cleared);

    tables *on_device = mirror.device;
    size_t longest = pl_chunk_words(plan, 0).count;
    gpu->geometry =
        (pl_geometry){.tensors = on_device->tensors,
                      .first_tensors = (const uint32_t *)(on_device->tensors + tensors->count + 1),
                      .words = plan->fills_chunks ? longest : plan->words / chunks,
                      .longer = plan->fills_chunks ? 0 : plan->words % chunks,
                      .last = chunks - 1,
                      .last_words = (uint32_t)pl_chunk_words(plan, chunks - 1).count,
                      .tiles = (uint32_t)PL_MAX(pl_ceil_div(longest, PL_BLOCK_WORDS), 1)};
    gpu->arithmetic = (pl_arithmetic){.form = pl_is_step(rule->form) ? PL_FORM_STEP : rule->form,
                                      .unit = 1U << (23 - rule->mantissa_bits),
                                      .gate_scale = rule->gate_scale,
                                      .divisor = rule->divisor,
                                      .lr = rule->lr,
                                      .mu = rule->mu,
                                      .adds_own = rule->add_own && rule->form != PL_FORM_LOSSLESS,
                                      .dither = rule->dither,
                                      .first_counter = rule->first_counter,
                                      .is_lean = rule->form == PL_FORM_LEAN};
    gpu->keys = &on_device->keys;
    gpu->first_bad = &on_device->first_bad;
}

_Static_assert((int)PL_SAMPLE_RUN == PL_LANES, "a warp reads a run of the sample at once");

pl_mirror pl_sample_momentum(pl_gpu *gpu) {
    enum {
        ENOUGH_BLOCKS = 8192
    };
    const pl_tensors *tensors = &gpu->round->tensors;
    size_t filled = 0;
    size_t most_runs = 0;
    for (const pl_tensor *t = tensors->items; t < tensors->items + tensors->count; t++) {
        filled += t->count > 0;
        most_runs = PL_MAX(most_runs, pl_ceil_div(t->count, pl_sample_stride(t->count)));
    }
    pl_mirror sum = pl_take_mirror(gpu, PL_SCRATCH, sizeof(uint64_t));
    size_t tiles =
        PL_MIN(pl_ceil_div(most_runs, PL_WARPS), pl_ceil_div(ENOUGH_BLOCKS, PL_MAX(filled, 1)));
    const pl_sample_args args = {(uint32_t)tiles, gpu->geometry.tensors, sum.device};
    pl_zero(&gpu->queue, sum.device, sum.size);
    pl_enqueue(&gpu->queue, PL_SAMPLE_KERNEL, filled * tiles, &args);
    pl_download(&gpu->queue, sum);
    return sum;
}

bool pl_find_bad_element(pl_gpu *gpu, pl_bad_element *found) {
    struct {
        unsigned long long element;
        float values[PL_ARRAYS];
    } *seen = pl_take_from(gpu, PL_PINNED_STAGE, sizeof *seen);
    if (!seen)
        return false;
    pl_copy(&gpu->queue, &seen->element, gpu->first_bad, sizeof seen->element);
    if (!pl_finish(gpu) || seen->element == ~0ULL)
        return false;
    found->tensor = pl_tensor_at(&gpu->round->tensors, seen->element);
    const pl_tensor *tensor = &gpu->round->tensors.items[found->tensor];
    found->index = seen->element - tensor->first;
    for (unsigned array = 0; array < PL_ARRAYS; array++) {
        seen->values[array] = 0;
        if (tensor->arrays.all[array])
            pl_copy(&gpu->queue, &seen->values[array], tensor->arrays.all[array] + found->index,
                    sizeof(float));
    }
    if (!pl_finish(gpu))
        return false;
    memcpy(found->values, seen->values, sizeof found->values);
    return true;
}

bool pl_blame_element(pl_gpu *gpu) {
    const pl_tensors *tensors = &gpu->round->tensors;
    pl_queue *queue = &gpu->queue;
    pl_bad_element bad;
    if (!pl_find_bad_element(gpu, &bad))
        return false;
    pl_arrays values;
    for (unsigned array = 0; array < PL_ARRAYS; array++)
        values.all[array] =
            tensors->items[bad.tensor].arrays.all[array] ? &bad.values[array] : NULL;
    return pl_check_element(tensors, bad.tensor, bad.index, values, queue->rank, &queue->error) &&
           pl_blame_change(queue->rank, &queue->error);
}
