#include "gpu.h"

#include <inttypes.h>
#include <sched.h>
#include <stdlib.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "allreduce/private.h"
#include "base/clock.h"
#include "buffers.h"

static void exchange_mode(enum cudaStreamCaptureMode *mode) {
    pl_cuda_worked(cudaThreadExchangeStreamCaptureMode(mode), "", 0, &(pl_error){0});
}

pl_scope pl_enter(pl_queue *queue, int device) {
    pl_scope previous = {-1, cudaStreamCaptureModeRelaxed};
    exchange_mode(&previous.mode);
    int current = device;
    /* A new thread starts on device 0, and going back there would make a context on it. */
    if (PL_CUDA(queue, cudaGetDevice, &current) && current != device &&
        PL_CUDA(queue, cudaSetDevice, device) && !pulse_private_table(PL_VERSION)->in_background())
        previous.device = current;
    return previous;
}

void pl_leave(pl_scope previous) {
    if (previous.device >= 0)
        cudaSetDevice(previous.device);
    exchange_mode(&previous.mode);
}

static void release(pl_device *base) {
    pl_gpu *gpu = (pl_gpu *)base;
    if (gpu->source.device < 0)
        return;
    pl_scope previous = pl_enter(&(pl_queue){0}, gpu->source.device);
    for (pl_heap *heap = gpu->heaps; heap < gpu->heaps + PL_HEAPS; heap++)
        (gpu->stuck ? pl_heap_abandon : pl_heap_release)(heap);
    pl_leave(previous);
}

static void destroy(pl_device *base) {
    pl_gpu *gpu = (pl_gpu *)base;
    release(base);
    pl_close_queue(&gpu->queue);
    if (gpu->event)
        pl_cuda_worked(cudaEventDestroy(gpu->event), "", 0, &gpu->queue.error);
    free(gpu);
}

pl_gpu *pl_make_gpu(pl_workspace *workspace) {
    pl_gpu *gpu = malloc(sizeof *gpu);
    if (!gpu)
        return NULL;
    *gpu = (pl_gpu){.base = {pl_refuse_device_buffers, release, destroy},
                    .source = {.workspace = workspace, .device = -1},
                    .queue.rank = workspace->rank};
    for (int name = 0; name < PL_HEAPS; name++)
        gpu->heaps[name] = (pl_heap){.source = &gpu->source, .pinned = name >= PL_PINNED_STAGE};
    return gpu;
}

pl_gpu *pl_gpu_of(pl_engine *engine, pl_error *error) {
    pl_gpu *gpu = engine->device ? (pl_gpu *)engine->device : pl_make_gpu(engine->workspace);
    if (!gpu) {
        pl_fail(error, PULSE_ERROR_MEMORY, "rank %d: out of memory", engine->workspace->rank);
        return NULL;
    }
    gpu->engine = engine;
    engine->device = &gpu->base;
    return gpu;
}

static bool usable(cudaError_t code, const char *prefix, const char *problem, pl_error *error) {
    return pl_cuda_worked(code, "", 0, &(pl_error){0}) ||
           pl_fail(error,
                   code == cudaErrorMemoryAllocation ? PULSE_ERROR_MEMORY : PULSE_ERROR_DEVICE,
                   "%s%s: %s", prefix, problem, cudaGetErrorString(code));
}

bool pl_find_gpu(const char *prefix, int *current, pl_error *error) {
    int count = 0;
    cudaError_t code = cudaGetDeviceCount(&count);
    if (code == cudaSuccess)
        code = cudaGetDevice(current);
    return usable(code, prefix,
                  code == cudaErrorInsufficientDriver
                      ? "there is no usable GPU, as NVIDIA's driver is missing or too old"
                      : "there is no usable GPU",
                  error);
}

bool pl_load_kernels(const char *prefix, pl_error *error) {
    /* Newer runtimes of the same major version may fill a longer struct. */
    struct cudaFuncAttributes attributes[2];
    for (int kernel = 0; kernel < PL_KERNEL_COUNT; kernel++)
        if (!usable(cudaFuncGetAttributes(attributes, pl_kernel_function(kernel)), prefix,
                    "this GPU cannot load the kernels, which need compute capability 8.0", error))
            return false;
    return true;
}

bool pl_open_gpu(pl_gpu *gpu, int device) {
    pl_queue *queue = &gpu->queue;
    if (gpu->source.device >= 0)
        return pl_healthy(queue);
    if (!pl_healthy(queue) || !pl_load_kernels(pl_rank_prefix(queue->rank).text, &queue->error) ||
        !pl_open_queue(queue) ||
        !PL_CUDA(queue, cudaEventCreateWithFlags, &gpu->event, cudaEventDisableTiming)) {
        pl_close_queue(queue);
        return false;
    }
    gpu->source.device = device;
    return true;
}

void *pl_take_from(pl_gpu *gpu, pl_heap_name heap, size_t size) {
    if (!pl_healthy(&gpu->queue))
        return NULL;
    return pl_heap_take(&gpu->heaps[heap], size, gpu->source.workspace->limit, gpu->queue.stream,
                        &gpu->queue.error);
}

pl_mirror pl_take_mirror(pl_gpu *gpu, pl_heap_name heap, size_t size) {
    void *device = pl_take_from(gpu, heap, size);
    return (pl_mirror){pl_take_from(gpu, PL_PINNED_STAGE, size), device, size};
}

bool pl_finish(pl_gpu *gpu) {
    const pl_engine *engine = gpu->engine;
    double start = pl_now();
    while (!gpu->stuck && !pl_drained(&gpu->queue)) {
        engine->nudge(engine->nudge_context);
        double waited = pl_now() - start;
        gpu->stuck = engine->timeout_ms && 1e3 * waited > (double)engine->timeout_ms;
        if (waited < 0.05)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    }
    if (gpu->stuck) {
        gpu->queue.error.status = PULSE_OK; /* this one is fatal, so it comes first */
        pl_fail(&gpu->queue.error, PULSE_ERROR_TIMEOUT,
                "rank %d: the GPU made no progress for %" PRId64
                " ms (timeout_ms); the caller's stream may be stuck",
                gpu->queue.rank, engine->timeout_ms);
    }
    return pl_healthy(&gpu->queue);
}

void pl_fill_keys(pl_hash_keys *keys) {
    static const uint64_t start[] = XXH3_INIT_ACC;
    memcpy(keys->stripes, XXH3_kSecret, sizeof keys->stripes);
    memcpy(keys->last_stripe, XXH3_kSecret + 121, sizeof keys->last_stripe);
    memcpy(keys->merge, XXH3_kSecret + 11, sizeof keys->merge);
    memcpy(keys->start, start, sizeof keys->start);
}
