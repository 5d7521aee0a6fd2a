#include "sync_staging.h"

_Static_assert(PL_BLOCK_BYTES == PL_TILE * sizeof(float) &&
                   PL_CHUNK_BYTES == PL_CHUNK_TILES * PL_BLOCK_BYTES &&
                   PL_PADDING == PL_ROW * sizeof(float),
               "a tile is a block of a digest, and is padded to whole rows");
_Static_assert((int)PL_EXPONENTS == (int)PL_THREADS, "compare_kernel has a thread for each");
_Static_assert(PL_GPU_BATCH *(sizeof(pl_gpu_deltas) + sizeof(pl_deltas_result) +
                              sizeof(pl_gpu_copy) + sizeof(pl_gpu_elements) + 32) <=
                   PL_STAGING_BYTES - PL_LIST_ROOM,
               "a batch's tables fit beside its lists");

pl_scope pl_enter_sync(pl_sync_gpu *gpu) {
    gpu->queue.error.status = PULSE_OK;
    return pl_enter(&gpu->queue, gpu->source.device);
}

bool pl_leave_sync(const pl_sync_gpu *gpu, pl_scope previous, pl_error *error) {
    const pl_error *cause = &gpu->queue.error;
    pl_leave(previous);
    return cause->status == PULSE_OK ||
           pl_fail(error, cause->status, "%s", pl_without_rank(cause->text));
}

bool pl_wait_for_sync(pl_sync_gpu *gpu) {
    pl_queue *queue = &gpu->queue;
    return pl_cuda_worked(cudaStreamSynchronize(queue->stream), "the GPU failed", 0,
                          &queue->error) &&
           pl_healthy(queue);
}

void *pl_stage_bytes(pl_stager *stager, size_t size) {
    uint8_t *start = stager->next;
    stager->next += pl_staged_size(size);
    return start;
}

void *pl_stage_table(pl_stager *stager, size_t count, size_t entry_size) {
    return memset(pl_stage_bytes(stager, count * entry_size), 0, count * entry_size);
}

void *pl_device_address(const pl_sync_gpu *gpu, const void *staged) {
    return gpu->on_device->staging + ((const uint8_t *)staged - gpu->on_host->staging);
}

void *pl_host_address(const pl_sync_gpu *gpu, const void *on_device) {
    return gpu->on_host->staging + ((const uint8_t *)on_device - gpu->on_device->staging);
}

void pl_upload_staged(pl_sync_gpu *gpu, const void *staged, size_t size) {
    pl_copy(&gpu->queue, pl_device_address(gpu, staged), staged, size);
}

void pl_download_staged(pl_sync_gpu *gpu, void *staged, size_t size) {
    pl_copy(&gpu->queue, staged, pl_device_address(gpu, staged), size);
}

size_t pl_list_size(size_t count, size_t width) {
    return pl_staged_size((pl_ceil_div(count * width, 4) + count) * sizeof(uint32_t));
}

pl_gpu_list pl_list_at(uint8_t *start, size_t count, size_t width) {
    return (pl_gpu_list){start, (uint32_t *)start + pl_ceil_div(count * width, 4)};
}

pl_gpu_elements pl_elements_of(const pl_part *part, const pl_chunk_job *job) {
    return (pl_gpu_elements){.data = part->data + (job->chunk * PL_CHUNK_BYTES << part->is_master),
                             .count = (uint32_t)job->count,
                             .chunk = (uint32_t)job->chunk,
                             .width = job->layout.width,
                             .is_master = part->is_master};
}

static uint32_t tiles_of(const pl_gpu_elements *elements) {
    return (uint32_t)pl_ceil_div((size_t)elements->count * elements->width, PL_BLOCK_BYTES);
}

/* A launch that hashes, and whose results start as zeros. */
typedef struct launch {
    pl_kernel kernel;
    size_t blocks;
    const void *entries;
    size_t entries_size;
    void *results;
    size_t results_size;
} launch;

static const void *enqueue(pl_sync_gpu *gpu, launch work, const void *args) {
    if (work.blocks == 0)
        return memset(work.results, 0, work.results_size);
    pl_copy(&gpu->queue, &gpu->on_device->keys, &gpu->on_host->keys, sizeof(pl_hash_keys));
    pl_upload_staged(gpu, work.entries, work.entries_size);
    pl_zero(&gpu->queue, pl_device_address(gpu, work.results), work.results_size);
    pl_enqueue(&gpu->queue, work.kernel, work.blocks, args);
    pl_download_staged(gpu, work.results, work.results_size);
    return work.results;
}

const unsigned long long *pl_launch_hash(pl_stager *stager, const pl_gpu_elements *entries,
                                         size_t count) {
    pl_sync_gpu *gpu = stager->gpu;
    const size_t size = count * sizeof(unsigned long long);
    void *results = pl_stage_bytes(stager, size);
    pl_hash_args args = {0, &gpu->on_device->keys, pl_device_address(gpu, entries),
                         pl_device_address(gpu, results)};
    for (size_t i = 0; i < count; i++)
        args.tiles = PL_MAX(args.tiles, tiles_of(&entries[i]));
    const launch work = {PL_HASH_ELEMENTS_KERNEL,
                         count * args.tiles,
                         entries,
                         count * sizeof *entries,
                         results,
                         size};
    return enqueue(gpu, work, &args);
}

const pl_comparison *pl_launch_compare(pl_stager *stager, const pl_gpu_pair *entries,
                                       size_t count) {
    pl_sync_gpu *gpu = stager->gpu;
    const size_t size = count * sizeof(pl_comparison);
    void *results = pl_stage_bytes(stager, size);
    pl_compare_args args = {0, &gpu->on_device->keys, pl_device_address(gpu, entries),
                            pl_device_address(gpu, results)};
    for (size_t i = 0; i < count; i++)
        args.tiles = PL_MAX(args.tiles, tiles_of(&entries[i].sides[PL_NEW]));
    const launch work = {
        PL_COMPARE_KERNEL, count * args.tiles, entries, count * sizeof *entries, results, size};
    return enqueue(gpu, work, &args);
}

const pl_deltas_result *pl_launch_deltas(pl_stager *stager, pl_kernel kernel,
                                         const pl_gpu_deltas *entries, size_t count) {
    pl_sync_gpu *gpu = stager->gpu;
    const size_t size = count * sizeof(pl_deltas_result);
    void *results = pl_stage_bytes(stager, size);
    const pl_deltas_args args = {&gpu->on_device->keys, pl_device_address(gpu, entries),
                                 pl_device_address(gpu, results)};
    size_t blocks = count;
    while (blocks > 0 && entries[blocks - 1].pair.sides[PL_OLD].count == 0)
        blocks--;
    const launch work = {kernel, blocks, entries, blocks * sizeof *entries, results, size};
    return enqueue(gpu, work, &args);
}

void pl_launch_copies(pl_sync_gpu *gpu, pl_kernel kernel, const pl_gpu_copy *entries,
                      size_t count) {
    pl_copy_args args = {0, pl_device_address(gpu, entries)};
    for (const pl_gpu_copy *copy = entries; copy < entries + count; copy++) {
        uint32_t tiles = copy->list.indices
                             ? (uint32_t)pl_ceil_div(copy->count, PL_ROWS * PL_THREADS)
                             : tiles_of(&copy->elements);
        args.tiles = PL_MAX(args.tiles, tiles);
    }
    if (args.tiles == 0)
        return;
    pl_upload_staged(gpu, entries, count * sizeof *entries);
    pl_enqueue(&gpu->queue, kernel, count * args.tiles, &args);
}
