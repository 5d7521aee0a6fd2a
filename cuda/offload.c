#include "offload.h"

enum {
    PIECE_CHUNKS = 64, /* 16 MiB of each array, which is enough for a copy to reach full speed */
    LEAST_PIECES = 4   /* in a window, so that a small one overlaps too */
};

static size_t piece_chunks(const pl_plan *plan) {
    return PL_MIN(pl_ceil_div(plan->window_chunks, LEAST_PIECES), PIECE_CHUNKS);
}

static size_t pieces_in_a_window(const pl_plan *plan) {
    return pl_ceil_div(plan->window_chunks, piece_chunks(plan));
}

/* The last window's last pieces may be empty. */
static pl_range chunks_of(const pl_plan *plan, size_t piece) {
    const pl_range window = pl_window_chunks(plan, piece / pieces_in_a_window(plan));
    size_t skipped = PL_MIN(piece % pieces_in_a_window(plan) * piece_chunks(plan), window.count);
    return (pl_range){window.first + skipped, PL_MIN(window.count - skipped, piece_chunks(plan))};
}

static uint64_t first_element(const pl_plan *plan, size_t chunk) {
    return pl_chunk_words(plan, chunk).first * PL_WORD;
}

/* Returns where a piece's stream keeps an array's element, which need not lie in the piece. */
static float *staged(const pl_gpu *gpu, size_t piece, unsigned array, uint64_t element) {
    const pl_plan *plan = &gpu->round->plan;
    size_t room = piece % 2 * (PL_GPU_ARRAYS - 1) + array - 1;
    uintptr_t start = (uintptr_t)(gpu->offload.rooms + room * gpu->offload.room_floats);
    uint64_t first = first_element(plan, chunks_of(plan, piece).first);
    uintptr_t address = start + (element - first) * sizeof(float);
    return (float *)address; /* NOLINT(performance-no-int-to-ptr) */
}

/* The entries of the round's tensor table that a piece's kernels may read. */
static pl_range tensors_of(const pl_gpu *gpu, pl_range chunks) {
    const uint32_t *first = gpu->first_tensors;
    return (pl_range){first[chunks.first],
                      first[chunks.first + chunks.count] + 1 - first[chunks.first]};
}

void pl_prepare_offload(pl_gpu *gpu) {
    const pl_plan *plan = &gpu->round->plan;
    pl_offload *offload = &gpu->offload;
    offload->tables = NULL;
    if (!offload->is_used || !pl_healthy(&gpu->queue))
        return;
    pl_queue side = {offload->stream, gpu->queue.rank};
    if (!pl_open_queue(&side))
        pl_fail(&gpu->queue.error, side.error.status, "%s", side.error.text);
    offload->stream = side.stream;
    offload->room_floats = piece_chunks(plan) * pl_chunk_words(plan, 0).count * PL_WORD;
    offload->rooms =
        pl_take_from(gpu, PL_ROUND, offload->room_floats * sizeof(float) * 2 * (PL_GPU_ARRAYS - 1));
    /* Neighbouring pieces share at most one entry, so piece p's table can start p entries later. */
    const size_t pieces = plan->windows * pieces_in_a_window(plan);
    pl_mirror tables =
        pl_take_for_round(gpu, (gpu->round->tensors.count + 1 + pieces) * sizeof(pl_gpu_tensor));
    if (!pl_healthy(&gpu->queue))
        return;
    for (size_t piece = 0; piece < pieces; piece++) {
        const pl_range listed = tensors_of(gpu, chunks_of(plan, piece));
        for (size_t i = listed.first; i < listed.first + listed.count; i++) {
            pl_gpu_tensor *entry = (pl_gpu_tensor *)tables.host + piece + i;
            *entry = gpu->tensors[i];
            for (unsigned array = 0; array < PL_GPU_ARRAYS; array++)
                if (entry->on_host >> array & 1)
                    entry->arrays[array] = staged(gpu, piece, array, entry->first);
        }
    }
    pl_upload(&gpu->queue, tables);
    offload->tables = tables.device;
}

/* Enqueues the copies of a set of a piece's arrays, to the device or back. */
static void copy_piece(pl_gpu *gpu, size_t piece, unsigned arrays, bool back) {
    const pl_plan *plan = &gpu->round->plan;
    const pl_range chunks = chunks_of(plan, piece);
    const pl_range listed = tensors_of(gpu, chunks);
    for (const pl_gpu_tensor *tensor = gpu->tensors + listed.first;
         tensor < gpu->tensors + listed.first + listed.count; tensor++) {
        uint64_t first = PL_MAX(tensor->first, first_element(plan, chunks.first));
        uint64_t end = PL_MIN(tensor->end, first_element(plan, chunks.first + chunks.count));
        for (unsigned array = 0; first < end && array < PL_GPU_ARRAYS; array++) {
            if (!((tensor->on_host & arrays) >> array & 1))
                continue;
            float *on_host = tensor->arrays[array] + (first - tensor->first);
            float *on_device = staged(gpu, piece, array, first);
            pl_copy(&gpu->queue, back ? on_host : on_device, back ? on_device : on_host,
                    (end - first) * sizeof(float));
        }
    }
}

static void make_wait(pl_gpu *gpu, cudaStream_t waiting, cudaStream_t awaited) {
    (void)PL_CUDA(&gpu->queue, cudaEventRecord, gpu->event, awaited);
    (void)PL_CUDA(&gpu->queue, cudaStreamWaitEvent, waiting, gpu->event, 0);
}

void pl_enqueue_pass(pl_gpu *gpu, pl_range windows, unsigned reads, unsigned writes, pl_pass pass,
                     const void *context) {
    const pl_plan *plan = &gpu->round->plan;
    if (!gpu->offload.tables) {
        const size_t first = windows.first * plan->window_chunks;
        pass(gpu, gpu->geometry,
             (pl_range){first, PL_MIN(windows.count * plan->window_chunks, plan->chunks - first)},
             context);
        return;
    }
    const cudaStream_t streams[2] = {gpu->queue.stream, gpu->offload.stream};
    make_wait(gpu, streams[1], streams[0]);
    const size_t pieces = pieces_in_a_window(plan);
    for (size_t piece = windows.first * pieces; piece < (windows.first + windows.count) * pieces;
         piece++) {
        pl_geometry geometry = gpu->geometry;
        geometry.tensors = gpu->offload.tables + piece;
        gpu->queue.stream = streams[piece % 2];
        copy_piece(gpu, piece, reads, false);
        pass(gpu, geometry, chunks_of(plan, piece), context);
        copy_piece(gpu, piece, writes, true);
    }
    gpu->queue.stream = streams[0];
    make_wait(gpu, streams[0], streams[1]);
}
