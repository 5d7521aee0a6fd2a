#include "update_steps.h"

#include "update_call.h"

/* A chunk's piece, and the lists and bytes of entries that all earlier chunks have. */
typedef struct chunk_index {
    size_t piece;
    size_t lists;
    size_t bytes;
} chunk_index;

typedef struct stepper {
    pl_update_gpu *call;
    const pl_routed *routed;
    pl_kernel kernel;
    float progress_scale;
    chunk_index *chunks; /* and one more */

    /* The current window. It has its chunks' lists, then the index of each chunk's first list and
     * one more, and then the entries. */
    pl_range window;
    pl_mirror room;
} stepper;

static bool takes_step(const stepper *self, size_t shard, size_t step) {
    return self->kernel == PL_REBASE_KERNEL ||
           self->routed->takes[shard * self->routed->step_count + step];
}

static size_t entry_bytes(size_t count) {
    return sizeof(float) * (count + pl_ceil_div(count, 2));
}

/* Where lists are written: on the host, with pointers for the device. */
typedef struct list_writer {
    pl_step_list *lists;
    uint8_t *entries;
    const uint8_t *on_device;
} list_writer;

/* Returns how many lists and bytes a piece needs, and writes them unless `to` is NULL. */
static chunk_index write_lists(const stepper *self, size_t piece, const list_writer *to) {
    const pl_routed *routed = self->routed;
    pl_entry_list *next = routed->lists[piece];
    chunk_index used = {piece};
    for (size_t index = 0; index < routed->step_count; index++) {
        const pulse_step *step = &routed->steps[index];
        for (bool ends = !takes_step(self, self->call->shards->pieces[piece].shard, index);
             !ends;) {
            const pl_entry_list list =
                next && next->step == index ? *next : (pl_entry_list){.next = next};
            next = list.next;
            ends = !next || next->step != index;
            if (to)
                to->lists[used.lists] = (pl_step_list){(const float *)(to->on_device + used.bytes),
                                                       (uint32_t)list.count,
                                                       list.scale,
                                                       list.is_own,
                                                       ends,
                                                       (float)step->sites,
                                                       step->lr,
                                                       step->mu};
            if (to && list.count > 0)
                memcpy(mempcpy(to->entries + used.bytes, list.values, list.count * sizeof(float)),
                       list.places, list.count * sizeof(uint16_t));
            used.lists++;
            used.bytes += entry_bytes(list.count);
        }
    }
    return used;
}

/* Leaves out the shards that take no step, which an offload would copy for nothing, and indexes the
 * others' chunks. Returns how many those are. */
static size_t index_chunks(stepper *self) {
    const pl_shards *shards = self->call->shards;
    chunk_index *next = self->chunks;
    *next = (chunk_index){0};
    for (size_t piece = 0; piece < shards->piece_count; piece++) {
        const chunk_index used = write_lists(self, piece, NULL);
        if (used.lists == 0) {
            self->call->spec.tensors.items[shards->pieces[piece].shard].count = 0;
            continue;
        }
        next->piece = piece;
        next[1] = (chunk_index){0, next->lists + used.lists, next->bytes + used.bytes};
        next++;
    }
    return (size_t)(next - self->chunks);
}

/* Where the parts of a window's room start, and its size. */
typedef struct room_layout {
    size_t first_lists;
    size_t entries;
    size_t size;
} room_layout;

static room_layout lay_out_room(const stepper *self, pl_range window) {
    const chunk_index *first = &self->chunks[window.first];
    const chunk_index *end = first + window.count;
    room_layout layout = {(end->lists - first->lists) * sizeof(pl_step_list)};
    layout.entries = layout.first_lists + (window.count + 1) * sizeof(uint32_t);
    layout.size = layout.entries + end->bytes - first->bytes;
    return layout;
}

static size_t largest_room(const stepper *self, size_t chunks, size_t window_chunks) {
    size_t largest = 0;
    for (size_t first = 0; first < chunks; first += window_chunks) {
        const pl_range window = {first, PL_MIN(window_chunks, chunks - first)};
        largest = PL_MAX(largest, lay_out_room(self, window).size);
    }
    return largest;
}

/* The last job is for the index that ends the window's lists. */
static void fill_room(void *context, size_t job, int thread) {
    (void)thread;
    const stepper *self = context;
    const room_layout layout = lay_out_room(self, self->window);
    const chunk_index *first = &self->chunks[self->window.first];
    const size_t lists = first[job].lists - first->lists;
    const size_t entries = layout.entries + first[job].bytes - first->bytes;
    uint8_t *room = self->room.host;
    ((uint32_t *)(room + layout.first_lists))[job] = (uint32_t)lists;
    if (job < self->window.count)
        write_lists(self, first[job].piece,
                    &(list_writer){(pl_step_list *)room + lists, room + entries,
                                   (const uint8_t *)self->room.device + entries});
}

static void launch_steps(pl_gpu *gpu, pl_geometry geometry, pl_range chunks, const void *context) {
    const stepper *self = context;
    const uint8_t *room = self->room.device;
    const uint32_t *first_lists =
        (const uint32_t *)(room + lay_out_room(self, self->window).first_lists);
    const pl_step_args args = {geometry, chunks.first,
                               first_lists + (chunks.first - self->window.first), self->room.device,
                               self->progress_scale};
    pl_enqueue(&gpu->queue, self->kernel, chunks.count * geometry.tiles, &args);
}

/* All memory is taken before the first window is written, so that a lack of it changes nothing. */
static void take_steps(pulse_updater *updater, stepper *self) {
    pl_update_gpu *call = self->call;
    pl_gpu *gpu = &call->gpu;
    self->chunks =
        pl_arena_take(&updater->arena, (call->shards->piece_count + 1) * sizeof(chunk_index),
                      &updater->workspace, &gpu->queue.error);
    if (!self->chunks)
        return;
    const size_t chunks = index_chunks(self);
    size_t window_chunks = call->window_chunks;
    while (window_chunks > 1 && largest_room(self, chunks, window_chunks) > call->window_bytes)
        window_chunks /= 2;
    pl_align_to_chunks(call);
    if (!pl_plan_update(call, window_chunks))
        return;

    /* The host fills one of two rooms while the GPU works on the last window. */
    const size_t windows = call->spec.plan.windows;
    const size_t size = largest_room(self, chunks, window_chunks);
    void *on_host[2] = {pl_take_from(gpu, PL_PINNED_ROUND, size),
                        windows > 1 ? pl_take_from(gpu, PL_PINNED_ROUND, size) : NULL};
    void *on_device = pl_take_from(gpu, PL_SCRATCH, size);
    for (size_t index = 0; index < windows && pl_healthy(&gpu->queue); index++) {
        self->window = pl_window_chunks(&call->spec.plan, index);
        self->room =
            (pl_mirror){on_host[index % 2], on_device, lay_out_room(self, self->window).size};
        pl_pool_run(updater->pool, self->window.count + 1, fill_room, self);
        if (index > 0)
            pl_finish(gpu);
        pl_upload(&gpu->queue, self->room);
        pl_enqueue_writes(call, (pl_range){index, 1}, PL_ALL_ARRAYS, call->shards->written,
                          launch_steps, self);
    }
    if (call->has_written && !pl_finish(gpu))
        gpu->queue.error.status = PULSE_ERROR_DEVICE;
}

bool pl_apply_steps_on_gpu(pulse_updater *updater, const pl_shards *shards, const pl_routed *routed,
                           pl_error *error) {
    pl_update_gpu *call = updater->device;
    if (pl_begin_update(call, shards))
        take_steps(updater, &(stepper){call, routed, PL_STEP_KERNEL});
    return pl_end_update(call, error);
}

bool pl_rebase_on_gpu(pulse_updater *updater, const pl_shards *shards, const pl_shards *onto,
                      float scale, const pl_routed *taken, pl_error *error) {
    pl_update_gpu *call = updater->device;
    if (pl_begin_update(call, shards) && pl_add_sources(call, onto, "the new ")) {
        for (size_t i = 0; i < shards->tensors.count; i++)
            call->spec.tensors.items[i].arrays.output = onto->tensors.items[i].arrays.theta;
        take_steps(updater, &(stepper){call, taken, PL_REBASE_KERNEL, scale});
    }
    return pl_end_update(call, error);
}
