#include "update_upkeep.h"

#include "update_call.h"

enum {
    STAGE_FLOATS = 1 << 20
};

/* Merges each dimension that the block spans into the one before, since each costs a division. */
static pl_shard_digest describe_block(const pl_block *block) {
    pl_shard_digest made = {0};
    pl_strides *place = &made.place;
    for (int d = 0; d < block->ndim; d++) {
        made.first = made.first * block->whole[d] + block->offsets[d];
        for (uint32_t outer = 0; outer < place->ndim; outer++)
            place->strides[outer] *= block->whole[d];
        if (d == 0 || block->shape[d] != block->whole[d])
            place->sizes[place->ndim++] = 1;
        place->sizes[place->ndim - 1] *= block->shape[d];
        place->strides[place->ndim - 1] = 1;
    }
    return made;
}

static void launch_digest(pl_gpu *gpu, pl_geometry geometry, pl_range chunks, const void *table) {
    pl_enqueue(&gpu->queue, PL_DIGEST_THETA_KERNEL, chunks.count * geometry.tiles,
               &(pl_digest_theta_args){geometry, chunks.first, (pl_shard_digest *)table});
}

static void digest(pl_update_gpu *self, uint64_t *digests) {
    pl_gpu *gpu = &self->gpu;
    const pl_tensors *tensors = &self->shards->tensors;
    pl_align_to_chunks(self);
    if (!pl_plan_update(self, self->window_chunks))
        return;
    pl_mirror table = pl_take_for_round(gpu, tensors->count * sizeof(pl_shard_digest));
    if (!pl_healthy(&gpu->queue))
        return;
    pl_shard_digest *next = table.host;
    for (size_t i = 0; i < tensors->count; i++)
        if (tensors->items[i].count > 0)
            *next++ = describe_block(&self->shards->places[i].block);
    table.size = (size_t)((char *)next - (char *)table.host);
    pl_upload(&gpu->queue, table);
    pl_enqueue_pass(gpu, (pl_range){0, self->spec.plan.windows}, PL_USES_THETA, 0, launch_digest,
                    table.device);
    pl_download(&gpu->queue, table);
    if (!pl_finish(gpu))
        return;
    next = table.host;
    for (size_t i = 0; i < tensors->count; i++)
        if (tensors->items[i].count > 0)
            digests[i] = (next++)->sum;
}

bool pl_digest_theta_on_gpu(pulse_updater *updater, const pl_shards *shards, uint64_t *digests,
                            pl_error *error) {
    pl_update_gpu *self = updater->device;
    if (pl_begin_update(self, shards))
        digest(self, digests);
    return pl_end_update(self, error);
}

static bool is_pageable(pl_queue *queue, const float *address) {
    struct cudaPointerAttributes where;
    return PL_CUDA(queue, cudaPointerGetAttributes, &where, address) &&
           where.type == cudaMemoryTypeUnregistered;
}

/* The queue takes no pageable memory, so that goes through a pinned stage. */
static void copy(pl_update_gpu *self, float *to, const float *from, size_t count) {
    pl_gpu *gpu = &self->gpu;
    const bool stages_to = is_pageable(&gpu->queue, to);
    const bool stages_from = is_pageable(&gpu->queue, from);
    const size_t most = stages_to || stages_from ? PL_MIN(count, STAGE_FLOATS) : count;
    pl_heap_reset(&gpu->heaps[PL_PINNED_STAGE]);
    void *stage =
        stages_to || stages_from ? pl_take_from(gpu, PL_PINNED_STAGE, most * sizeof(float)) : NULL;
    for (size_t at = 0; at < count && pl_healthy(&gpu->queue); at += most) {
        const size_t size = PL_MIN(count - at, most) * sizeof(float);
        self->has_written = true;
        pl_copy(&gpu->queue, stages_to ? stage : to + at,
                stages_from ? memcpy(stage, from + at, size) : from + at, size);
        if (pl_finish(gpu) && stages_to)
            memcpy(to + at, stage, size);
    }
}

bool pl_copy_on_gpu(pulse_updater *updater, float *to, const float *from, size_t count,
                    pl_error *error) {
    pl_update_gpu *self = updater->device;
    /* Those ends that are in device memory choose the GPU, and are checked, as a shard's are. */
    pl_tensor ends = {.arrays = {.input = pl_gpu_holding(to) >= 0 ? to : NULL,
                                 .theta = pl_gpu_holding(from) >= 0 ? (float *)from : NULL},
                      .count = count};
    const pl_shards shards = {.tensors = {.items = &ends, .count = 1, .elements = count},
                              .places = &(pl_shard_place){.name = "in a copy"}};
    if (pl_begin_update(self, &shards))
        copy(self, to, from, count);
    return pl_end_update(self, error);
}
