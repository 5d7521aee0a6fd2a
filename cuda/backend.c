/* The start of a round on the GPU, and its commit. round_stage.c has the work between them. */
#include "backend.h"

#include <stdlib.h>

#include "allreduce/state.h"
#include "buffers.h"
#include "offload.h"
#include "packet_batch.h"
#include "round_stage.h"

/* From enter_gpu to leave_gpu the GPU is current, and its queue collects failures. */
typedef struct gpu_scope {
    pl_gpu *gpu;
    pl_scope previous;
} gpu_scope;

static gpu_scope enter_gpu(pl_gpu *gpu, int device) {
    gpu->queue.error.status = PULSE_OK;
    return (gpu_scope){gpu, pl_enter(&gpu->queue, device < 0 ? gpu->source.device : device)};
}

static bool leave_gpu(gpu_scope own, pl_error *error) {
    const pl_queue *queue = &own.gpu->queue;
    pl_leave(own.previous);
    return pl_healthy(queue) || pl_fail(error, queue->error.status, "%s", queue->error.text);
}

static bool accept(pl_backend *base, const pl_round_spec *round, void *stream, pl_error *error) {
    pl_gpu *gpu = (pl_gpu *)base;
    int rank = gpu->queue.rank;
    int current;
    gpu->round = round;
    if (!pl_find_gpu(pl_rank_prefix(rank).text, &current, error))
        return false;
    int device =
        gpu->source.device >= 0 ? gpu->source.device : pl_gpu_of_buffers(&gpu->round->tensors);
    device = device < 0 ? current : device;
    gpu_scope own = enter_gpu(gpu, device);
    gpu->callers_stream = stream;
    if (pl_locate_buffers(gpu, device) && pl_open_gpu(gpu, device))
        pl_wait_for_caller(gpu, PULSE_ERROR_ARGUMENT);
    return leave_gpu(own, error);
}

static bool sample_momentum(pl_backend *base, uint64_t *fingerprint, pl_error *error) {
    pl_gpu *gpu = (pl_gpu *)base;
    if (gpu->round->tensors.elements == 0)
        return true;
    gpu_scope own = enter_gpu(gpu, -1);
    pl_describe_buffers(
        gpu, &(pl_plan){.words = pl_ceil_div(gpu->round->tensors.extent, PL_WORD), .chunks = 1});
    const pl_mirror sum = pl_sample_momentum(gpu);
    if (pl_finish(gpu))
        memcpy(fingerprint, sum.host, sum.size);
    return leave_gpu(own, error);
}

static bool begin(pl_backend *base, pl_error *error) {
    pl_gpu *gpu = (pl_gpu *)base;
    const pl_plan *plan = &gpu->round->plan;
    gpu_scope own = enter_gpu(gpu, -1);
    pl_describe_buffers(gpu, plan);
    gpu->has_begun = true;
    pl_prepare_offload(gpu);
    gpu->sent = pl_take_from(gpu, PL_ROUND,
                             pl_slot_count(gpu, plan->chunks) * PL_LANES * sizeof *gpu->sent);
    gpu->sums = pl_take_from(gpu, PL_ROUND, plan->chunks * sizeof *gpu->sums);
    size_t kept_chunks = PL_MIN(plan->windows, PL_KEPT_WINDOWS) * plan->window_chunks;
    gpu->own = pl_take_from(gpu, PL_PINNED_ROUND, kept_chunks * sizeof *gpu->own);
    memset(gpu->kept_until, 0, sizeof gpu->kept_until);
    pl_take_squares(gpu);
    if (plan->ranks == 1)
        pl_zero(&gpu->queue, gpu->sums, plan->chunks * sizeof *gpu->sums); /* no entries */
    if (gpu->round->rule.dither) {
        gpu->quanta = pl_take_for_round(gpu, pl_ceil_div(gpu->round->tensors.extent, PL_WORD));
        gpu->arithmetic.quanta = gpu->quanta.device;
    }
    return leave_gpu(own, error);
}

static bool run(pl_backend *base, pl_stage stage, pl_packets *packets, double *seconds,
                pl_error *error) {
    pl_gpu *gpu = (pl_gpu *)base;
    gpu_scope own = enter_gpu(gpu, -1);
    pl_run_stage(gpu, stage, packets, seconds);
    /* What is left in the queue otherwise only writes packets for NCCL, whose stream waits for it.
     */
    if (gpu->uses_pinned_stage || !pl_healthy(&gpu->queue))
        pl_finish(gpu);
    return leave_gpu(own, error);
}

/* A round that stopped early may have left work in the queue. */
static void end(pl_backend *base) {
    pl_gpu *gpu = (pl_gpu *)base;
    if (!gpu->has_begun)
        return;
    gpu_scope own = enter_gpu(gpu, -1);
    gpu->has_begun = false;
    pl_finish(gpu);
    pl_leave(own.previous);
}

static void launch_commit(pl_gpu *gpu, pl_geometry geometry, pl_range chunks, const void *unused) {
    (void)unused;
    const pl_commit_args args = {
        geometry,     gpu->arithmetic,
        chunks.first, gpu->sent + pl_slot_count(gpu, chunks.first) * PL_LANES,
        gpu->sums,    gpu->squares + chunks.first * geometry.tiles};
    const pl_kernel dithered =
        gpu->arithmetic.is_lean ? PL_LEAN_DITHER_COMMIT_KERNEL : PL_DITHER_COMMIT_KERNEL;
    pl_enqueue(&gpu->queue, gpu->arithmetic.dither ? dithered : PL_COMMIT_KERNEL,
               chunks.count * geometry.tiles, &args);
}

static void write_results(pl_gpu *gpu, double *squares) {
    pl_queue *queue = &gpu->queue;
    pl_enqueue_pass(gpu, (pl_range){0, gpu->round->plan.windows}, PL_ALL_ARRAYS, PL_ALL_ARRAYS,
                    launch_commit, NULL);
    pl_enqueue_squares(gpu);
    if (gpu->offload.tables && !pl_healthy(queue)) {
        pl_error cause = queue->error;
        queue->error.status = PULSE_OK;
        pl_fail(&queue->error, PULSE_ERROR_DEVICE, "%s, which leaves the buffers in no known state",
                cause.text);
        cudaStreamSynchronize(gpu->offload.stream);
    }
    /* This wait has no deadline, since a timeout would promise that nothing has changed. */
    if (!pl_cuda_worked(cudaStreamSynchronize(queue->stream),
                        "the GPU failed during commit, which leaves the buffers in no known state",
                        queue->rank, &queue->error) ||
        !pl_healthy(queue))
        return;
    *squares += pl_total_squares(gpu);
    const pl_source *source = &gpu->source;
    size_t held = atomic_load(&source->workspace->used) + atomic_load(&source->in_flight->used);
    bool is_over_limit = source->workspace->limit && held > source->workspace->limit;
    for (pl_heap *heap = gpu->heaps; heap < gpu->heaps + PL_HEAPS; heap++)
        (is_over_limit && heap->is_in_flight ? pl_heap_release : pl_heap_trim)(heap);
}

static bool commit(pl_backend *base, double *squares, pl_error *error) {
    pl_gpu *gpu = (pl_gpu *)base;
    gpu_scope own = enter_gpu(gpu, -1);
    pl_wait_for_caller(gpu, PULSE_ERROR_STATE);
    if (pl_healthy(&gpu->queue) && pl_finish(gpu))
        write_results(gpu, squares);
    return leave_gpu(own, error);
}

static bool refuse_own_memory(pl_backend *base, const pl_tensors *tensors, pl_error *error) {
    const pl_gpu *gpu = (pl_gpu *)base;
    if (gpu->source.device < 0)
        return true;
    pl_scope previous = pl_enter(&(pl_queue){0}, gpu->source.device);
    bool on_host = pl_refuse_device_buffers(tensors, gpu->queue.rank, error);
    pl_leave(previous);
    return on_host;
}

static void release(pl_backend *base) {
    pl_gpu_release((pl_gpu *)base);
}

static void destroy(pl_backend *base) {
    pl_gpu_close((pl_gpu *)base);
    free(base);
}

pl_gpu *pl_make_gpu(pl_workspace *workspace) {
    pl_gpu *gpu = malloc(sizeof *gpu);
    if (!gpu)
        return NULL;
    pl_gpu_init(gpu, workspace);
    gpu->base = (pl_backend){.name = "cuda",
                             .accept = accept,
                             .sample_momentum = sample_momentum,
                             .begin = begin,
                             .run = run,
                             .end = end,
                             .commit = commit,
                             .refuse_own_memory = refuse_own_memory,
                             .release = release,
                             .destroy = destroy};
    return gpu;
}

void pl_attach_gpu(pl_gpu *gpu, pulse_comm *comm) {
    pl_gpu_release(gpu);
    gpu->source.workspace = &comm->workspace;
    gpu->source.in_flight = &comm->in_flight;
    gpu->workers = &comm->allreduce->workers;
    comm->allreduce->device = &gpu->base;
}

pl_gpu *pl_gpu_of(pulse_comm *comm, pl_error *error) {
    if (comm->allreduce->device)
        return (pl_gpu *)comm->allreduce->device;
    pl_gpu *gpu = pl_make_gpu(&comm->workspace);
    if (gpu)
        pl_attach_gpu(gpu, comm);
    else
        pl_out_of_memory(comm->workspace.rank, error);
    return gpu;
}
