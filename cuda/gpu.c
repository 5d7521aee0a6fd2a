#include "gpu.h"

#include <inttypes.h>
#include <sched.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/clock.h"
#include "private.h"

void pl_gpu_release(pl_gpu *gpu) {
    pl_buffer_release(&gpu->offload.places, gpu->source.workspace);
    if (gpu->source.device < 0)
        return;
    pl_scope previous = pl_enter(&(pl_queue){0}, gpu->source.device);
    for (pl_heap *heap = gpu->heaps; heap < gpu->heaps + PL_HEAPS; heap++)
        (gpu->stuck ? pl_heap_abandon : pl_heap_release)(heap);
    pl_leave(previous);
}

void pl_gpu_close(pl_gpu *gpu) {
    pl_gpu_release(gpu);
    if (gpu->source.device >= 0) {
        pl_scope previous = pl_enter(&gpu->queue, gpu->source.device);
        pl_close_queue(&gpu->queue);
        pl_close_queue(&(pl_queue){gpu->offload.stream});
        pl_cuda_worked(cudaEventDestroy(gpu->event), "", 0, &gpu->queue.error);
        pl_cuda_worked(cudaEventDestroy(gpu->packets_written), "", 0, &gpu->queue.error);
        pl_leave(previous);
    }
}

void pl_gpu_init(pl_gpu *gpu, pl_workspace *workspace) {
    *gpu = (pl_gpu){.source = {.workspace = workspace, .in_flight = workspace, .device = -1},
                    .queue.rank = workspace->rank};
    for (int name = 0; name < PL_HEAPS; name++)
        gpu->heaps[name] = (pl_heap){.source = &gpu->source,
                                     .pinned = name >= PL_PINNED_STAGE && name < PL_STAGING,
                                     .is_in_flight = name >= PL_PINNED_STAGING};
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
    if (!PL_CUDA(queue, cudaEventCreateWithFlags, &gpu->packets_written, cudaEventDisableTiming)) {
        pl_cuda_worked(cudaEventDestroy(gpu->event), "", 0, &queue->error);
        pl_close_queue(queue);
        return false;
    }
    gpu->source.device = device;
    return true;
}

void pl_wait_for_caller(pl_gpu *gpu, pulse_status if_capturing) {
    pl_queue *queue = &gpu->queue;
    if (pl_is_capturing(queue, gpu->callers_stream))
        pl_fail(&queue->error, if_capturing,
                "rank %d: the stream is capturing a CUDA graph, which cannot hold this call, since "
                "the sizes of its packets depend on the data",
                queue->rank);
    (void)PL_CUDA(queue, cudaEventRecord, gpu->event, gpu->callers_stream);
    (void)PL_CUDA(queue, cudaStreamWaitEvent, queue->stream, gpu->event, 0);
}

void *pl_take_from(pl_gpu *gpu, pl_heap_name heap, size_t size) {
    if (!pl_healthy(&gpu->queue))
        return NULL;
    /* Growing a heap may wait for the whole GPU with no deadline, and so hang on an NCCL receive
     * from a rank that has died. Finish the exchange first, since the timeout bounds that wait. */
    if (gpu->nccl && !pl_heap_has_room(&gpu->heaps[heap], size) &&
        !pulse_private_table(PL_VERSION)->finish_exchange(gpu->nccl, &gpu->queue.error))
        return NULL;
    return pl_heap_take(&gpu->heaps[heap], size, gpu->queue.stream, &gpu->queue.error);
}

pl_mirror pl_take_mirror(pl_gpu *gpu, pl_heap_name heap, size_t size) {
    void *device = pl_take_from(gpu, heap, size);
    return (pl_mirror){pl_take_from(gpu, PL_PINNED_STAGE, size), device, size};
}

pl_mirror pl_take_for_round(pl_gpu *gpu, size_t size) {
    void *device = pl_take_from(gpu, PL_ROUND, size);
    return (pl_mirror){pl_take_from(gpu, PL_PINNED_ROUND, size), device, size};
}

static size_t tile_count(const pl_gpu *gpu) {
    return gpu->round->plan.chunks * gpu->geometry.tiles;
}

void pl_take_squares(pl_gpu *gpu) {
    gpu->squares = pl_take_from(gpu, PL_ROUND, tile_count(gpu) * sizeof(double));
    gpu->square_sums =
        pl_take_for_round(gpu, pl_ceil_div(tile_count(gpu), PL_TILE) * sizeof(double));
}

void pl_enqueue_squares(pl_gpu *gpu) {
    pl_enqueue(&gpu->queue, PL_SQUARES_KERNEL, gpu->square_sums.size / sizeof(double),
               &(pl_sum_args){gpu->squares, tile_count(gpu), gpu->square_sums.device});
    pl_download(&gpu->queue, gpu->square_sums);
}

double pl_total_squares(const pl_gpu *gpu) {
    double total = 0;
    for (size_t i = 0; i < gpu->square_sums.size / sizeof(double); i++)
        total += ((const double *)gpu->square_sums.host)[i];
    return total;
}

bool pl_out_of_time(double start, int64_t timeout_ms) {
    enum {
        GRACE_MS = 400
    };
    double waited_ms = 1e3 * (pl_now() - start);
    return (timeout_ms && waited_ms > (double)timeout_ms) ||
           (waited_ms > GRACE_MS && pulse_private_table(PL_VERSION)->interrupted());
}

/* A healthy queue's stream waits for the second one, so only a failure leaves that to be drained.
 */
static bool is_drained(pl_gpu *gpu) {
    return pl_drained(&gpu->queue) &&
           (pl_healthy(&gpu->queue) || pl_drained(&(pl_queue){gpu->offload.stream}));
}

bool pl_finish(pl_gpu *gpu) {
    double start = pl_now();
    while (!gpu->stuck && !is_drained(gpu)) {
        if (gpu->workers) {
            pl_keep_transport_moving(gpu->workers);
            gpu->stuck = pl_out_of_time(start, gpu->round->timeout_ms);
        }
        if (pl_now() - start < 0.05)
            sched_yield();
        else
            nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    }
    gpu->uses_pinned_stage = false;
    if (gpu->stuck) {
        /* The timeout is fatal, so it replaces any earlier error. */
        gpu->queue.error.status = PULSE_OK;
        pl_fail(&gpu->queue.error, PULSE_ERROR_TIMEOUT,
                "rank %d: the GPU made no progress for %" PRId64
                " ms (timeout_ms); the caller's stream may be stuck",
                gpu->queue.rank, gpu->round->timeout_ms);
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
