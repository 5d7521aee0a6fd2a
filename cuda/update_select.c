#include "update_select.h"

#include "encoding.h"
#include "update_call.h"

/* Checks the local weights, and samples the momentum in the same wait. */
static bool check_inputs(pl_update_gpu *self, pl_selected *selected) {
    pl_gpu *gpu = &self->gpu;
    const pl_mirror sample = pl_sample_momentum(gpu);
    pl_enqueue(&gpu->queue, PL_CHECK_LOCAL_KERNEL, self->spec.plan.chunks * gpu->geometry.tiles,
               &(pl_check_args){gpu->geometry, gpu->first_bad});
    pl_bad_element bad;
    if (pl_find_bad_element(&self->gpu, &bad))
        pl_blame_bad_element(self, bad, "local", bad.values[PL_INPUT]);
    if (!pl_healthy(&gpu->queue))
        return false;
    memcpy(&selected->fingerprint, sample.host, sample.size);
    return true;
}

static void blame_state(pl_update_gpu *self) {
    pl_bad_element bad;
    if (!pl_find_bad_element(&self->gpu, &bad))
        return;
    const float theta = bad.values[PL_THETA];
    const float residual = bad.values[PL_RESIDUAL];
    if (!pl_in_range(theta))
        pl_blame_bad_element(self, bad, "theta", theta);
    else if (!pl_in_range(residual))
        pl_blame_bad_element(self, bad, "residual", residual);
    else
        pl_blame_bad_element(self, bad, "(theta - local + residual)",
                             (theta - bad.values[PL_INPUT]) + residual);
}

typedef struct selection {
    pl_entries entries;
    bool writes;
} selection;

static void launch_select(pl_gpu *gpu, pl_geometry geometry, pl_range chunks, const void *context) {
    const selection *window = context;
    pl_gate_args args = pl_gate_arguments(gpu, geometry, chunks, &window->entries);
    args.squares = gpu->squares + chunks.first * geometry.tiles;
    args.writes = window->writes;
    pl_enqueue(&gpu->queue, gpu->arithmetic.dither ? PL_DITHER_SELECT_KERNEL : PL_SELECT_KERNEL,
               chunks.count * geometry.tiles, &args);
}

/* Enqueues the writing of a window's packets, and their download to memory that lasts. */
static void fetch_packets(pl_gpu *gpu, pl_entries *entries, pl_span *packets) {
    const size_t count = entries->chunks.count;
    pl_arrival *written = pl_take_from(gpu, PL_PINNED_STAGE, count * sizeof *written);
    pl_write_packets(gpu, entries, PL_SCRATCH, written);
    pl_mirror buffer = entries->buffer;
    const uint8_t *host = buffer.host = pl_take_from(gpu, PL_PINNED_ROUND, buffer.size);
    pl_download(&gpu->queue, buffer);
    for (size_t i = 0; host && i < count; i++)
        packets[i] = (pl_span){host + (written[i].packet.data - (const uint8_t *)buffer.device),
                               written[i].packet.size};
}

static void select_window(pl_update_gpu *self, size_t index, pl_selected *selected) {
    pl_gpu *gpu = &self->gpu;
    const pl_range chunks = pl_window_chunks(&self->spec.plan, index);
    pl_heap_reset(&gpu->heaps[PL_SCRATCH]);
    uint16_t *bits = pl_take_slots(gpu, chunks.count, PL_LANES * sizeof *bits);
    selection window = {pl_take_entries(gpu, chunks, bits), self->shards->written != 0};
    window.entries.has_hashes = true;
    pl_enqueue_writes(self, (pl_range){index, 1}, PL_SELECTION_ARRAYS, self->shards->written,
                      launch_select, &window);
    if (!pl_measure(gpu, &window.entries, true))
        return;
    if (window.entries.totals.other > 0) {
        blame_state(self);
        return;
    }
    selected->entries += window.entries.count;
    selected->fingerprint += window.entries.totals.fingerprint;
    fetch_packets(gpu, &window.entries, selected->packets + chunks.first);
}

static void select_all(pl_update_gpu *self, pl_selected *selected) {
    pl_gpu *gpu = &self->gpu;
    pl_take_squares(gpu);
    if (!check_inputs(self, selected))
        return;
    for (size_t window = 0; window < self->spec.plan.windows && pl_healthy(&gpu->queue); window++)
        select_window(self, window, selected);
    pl_enqueue_squares(gpu);
    if (pl_finish(gpu))
        selected->squares = pl_total_squares(gpu);
}

bool pl_select_on_gpu(pulse_updater *updater, const pl_shards *shards, const pl_rule *rule,
                      pl_selected *selected, pl_error *error) {
    pl_update_gpu *self = updater->device;
    self->spec.rule = *rule;
    if (pl_begin_update(self, shards) && pl_plan_update(self, self->window_chunks))
        select_all(self, selected);
    return pl_end_update(self, error);
}
