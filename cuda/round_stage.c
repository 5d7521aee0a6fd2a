#include "round_stage.h"

#include "base/clock.h"
#include "buffers.h"
#include "transfer.h"

typedef struct stopwatch {
    double *seconds;
    double last;
} stopwatch;

/* Waits for the device, and adds the time since the last lap to a phase. */
static bool lap(pl_gpu *gpu, stopwatch *watch, pl_phase phase) {
    bool healthy = pl_finish(gpu);
    double now = pl_now();
    watch->seconds[phase] += now - watch->last;
    watch->last = now;
    return healthy;
}

/* Allocates the slots and tallies that gate_kernel or add_up_kernel writes for `chunks` chunks. */
static pl_slots take_slots(pl_gpu *gpu, size_t chunks, uint16_t *bits, pl_mirror *tallies) {
    *tallies = pl_take_mirror(gpu, PL_SCRATCH, chunks * gpu->geometry.tiles * sizeof(pl_tally));
    pl_slots slots = {.bits = bits};
    slots.counts = pl_take_slots(gpu, chunks, sizeof(uint16_t));
    slots.values = pl_take_slots(gpu, chunks, PL_WARP_TILE * sizeof(float));
    return slots;
}

/* The host needs the quanta of some chunks to code their packets. */
static void download_quanta(pl_gpu *gpu, pl_range chunks) {
    const pl_plan *plan = &gpu->round->plan;
    size_t first = pl_chunk_words(plan, chunks.first).first;
    size_t end = pl_chunk_words(plan, chunks.first + chunks.count).first;
    pl_copy(&gpu->queue, (uint8_t *)gpu->quanta.host + first, (uint8_t *)gpu->quanta.device + first,
            end - first);
}

/* Enqueues the selection of some chunks' entries. The selected entries stay in the slots that it
 * returns, and their bit masks go to `bits`. The host may read *tallies, one for each tile, once
 * the queue has drained. */
static pl_slots gate(pl_gpu *gpu, pl_range chunks, uint16_t *bits, const pl_tally **tallies) {
    pl_mirror mirror;
    pl_slots slots = take_slots(gpu, chunks.count, bits, &mirror);
    const pl_gate_args args = {.geometry = gpu->geometry,
                               .arithmetic = gpu->arithmetic,
                               .keys = gpu->keys,
                               .first_chunk = chunks.first,
                               .selected = slots,
                               .tallies = mirror.device,
                               .first_bad = gpu->first_bad};
    pl_enqueue(&gpu->queue, gpu->arithmetic.dither ? PL_DITHER_KERNEL : PL_GATE_KERNEL,
               chunks.count * gpu->geometry.tiles, &args);
    pl_download(&gpu->queue, mirror);
    if (gpu->arithmetic.dither && !gpu->round->packets_on_device)
        download_quanta(gpu, chunks);
    *tallies = mirror.host;
    return slots;
}

/* Enqueues the summing of `views`, which has one for each chunk and rank. The slots and tallies are
 * as for `gate`. */
static pl_slots add_up(pl_gpu *gpu, pl_range chunks, const pl_view *views,
                       const pl_tally **tallies) {
    pl_mirror mirror;
    uint16_t *bits = pl_take_slots(gpu, chunks.count, PL_LANES * sizeof *bits);
    pl_slots slots = take_slots(gpu, chunks.count, bits, &mirror);
    const pl_add_up_args args = {.geometry = gpu->geometry,
                                 .first_chunk = chunks.first,
                                 .ranks = (uint32_t)gpu->round->plan.ranks,
                                 .views = views,
                                 .sums = slots,
                                 .tallies = mirror.device};
    pl_enqueue(&gpu->queue, PL_ADD_UP_KERNEL, chunks.count * gpu->geometry.tiles, &args);
    pl_download(&gpu->queue, mirror);
    *tallies = mirror.host;
    return slots;
}

/* Enqueues the packing of each chunk's slots into a plain packet. If pl_inspect then runs on the
 * batch, it fills gpu->sums, the views that commit reads. */
static pl_batch pack(pl_gpu *gpu, pl_slots slots, pl_range chunks, const pl_tally *tallies,
                     pl_heap_name heap, pl_mirror *buffer) {
    pl_batch batch = pl_make_batch(gpu, chunks.count);
    for (size_t i = 0; i < batch.count; i++) {
        pl_item *item = &batch.items[i];
        item->chunk = chunks.first + i;
        item->source = (uint32_t)i;
        item->view = gpu->sums + item->chunk;
        for (size_t tile = 0; tile < gpu->geometry.tiles; tile++)
            item->count += tallies[i * gpu->geometry.tiles + tile].count;
        pl_choose_plain(gpu, item);
    }
    *buffer = pl_lay_out_packets(gpu, batch, heap);
    pl_upload(&gpu->queue, batch.mirror);
    pl_pack(gpu, slots, batch);
    return batch;
}

static pl_span *own_packets(const pl_gpu *gpu, size_t window) {
    return gpu->own + window % PL_KEPT_WINDOWS * gpu->round->plan.window_chunks;
}

/* Adds the gate's tallies to the fingerprint and the count of entries. Returns whether all elements
 * were in range. */
static bool read_gate(pl_gpu *gpu, pl_range chunks, const pl_tally *tally, pl_packets *packets) {
    bool in_range = true;
    for (size_t chunk = chunks.first; chunk < chunks.first + chunks.count; chunk++) {
        pl_range words = pl_chunk_words(&gpu->round->plan, chunk);
        for (size_t tile = 0; tile < gpu->geometry.tiles; tile++, tally++) {
            size_t before = tile * PL_BLOCK_WORDS;
            if (gpu->round->rule.form != PL_FORM_LOSSLESS && before < words.count)
                packets->fingerprint +=
                    pl_hash_pair(gpu->round->kernels, tally->hash, words.first + before);
            packets->selected += tally->count;
            in_range &= tally->other == 0;
        }
    }
    return in_range;
}

/* Takes the first heap that is free, so that only as many grow as there are windows in flight. */
static pl_heap_name take_kept_heap(pl_gpu *gpu, pl_stage stage) {
    size_t free_heap = 0;
    while (free_heap < PL_KEPT_WINDOWS - 1 && gpu->kept_until[free_heap] > stage.retired)
        free_heap++;
    gpu->kept_until[free_heap] = stage.select + 1;
    pl_heap_reset(&gpu->heaps[PL_KEPT + free_heap]);
    return (pl_heap_name)(PL_KEPT + free_heap);
}

/* Nearly all the time of encoding goes on modelled packets, if there are any. */
static pl_phase encoding_phase(pl_stage stage) {
    return PL_ENCODE + (stage.effort > PL_CODING_PACKED ? PL_CODING_MODELLED : (int)stage.effort);
}

static void select_window(pl_gpu *gpu, pl_stage stage, pl_packets *packets, stopwatch *watch) {
    size_t window = stage.select;
    const pl_plan *plan = &gpu->round->plan;
    pl_range chunks = pl_window_chunks(plan, window);
    const pl_tally *tallies;
    pl_slots slots =
        gate(gpu, chunks, gpu->sent + pl_slot_count(gpu, chunks.first) * PL_LANES, &tallies);
    if (!pl_finish(gpu) || (!read_gate(gpu, chunks, tallies, packets) && !pl_blame_element(gpu)))
        return;
    lap(gpu, watch, PL_SELECT);

    pl_mirror buffer;
    pl_batch batch = pack(gpu, slots, chunks, tallies, take_kept_heap(gpu, stage), &buffer);
    for (size_t i = 0; i < batch.count; i++)
        own_packets(gpu, window)[i] = (pl_span){batch.items[i].packet, batch.items[i].size};
    pl_range unwanted = {0};
    if (plan->algorithm->has_owners) {
        unwanted = pl_shard(plan, window, plan->rank);
        unwanted.first -= chunks.first;
    }
    if (plan->ranks > 1)
        pl_export_packets(gpu, slots, batch, buffer, unwanted, stage.effort, packets->entries_out);
    lap(gpu, watch, encoding_phase(stage));
}

static void add_up_shard(pl_gpu *gpu, pl_stage stage, pl_packets *packets, stopwatch *watch) {
    size_t window = stage.add_up;
    const pl_plan *plan = &gpu->round->plan;
    pl_range shard = pl_shard(plan, window, plan->rank);
    size_t ranks = (size_t)plan->ranks;
    size_t count = shard.count * ranks;
    pl_view *views = pl_take_from(gpu, PL_SCRATCH, count * sizeof *views);
    pl_arrival *arrivals = pl_take_from(gpu, PL_PINNED_STAGE, count * sizeof *arrivals);
    if (!arrivals)
        return;
    for (size_t i = 0; i < count; i++) {
        size_t chunk = shard.first + i / ranks;
        int sender = (int)(i % ranks);
        pl_span packet = sender == plan->rank
                             ? own_packets(gpu, window)[chunk % plan->window_chunks]
                             : packets->entries_in[i];
        arrivals[i] = (pl_arrival){chunk, sender, packet, views + i};
    }
    pl_batch batch = pl_import_packets(gpu, arrivals, count, PL_SCRATCH);
    const pl_tally *tallies;
    pl_slots slots = add_up(gpu, shard, views, &tallies);
    if (!pl_check_imports(gpu, arrivals, batch))
        return;
    for (size_t block = 0; block < shard.count * gpu->geometry.tiles; block++)
        packets->in_union += tallies[block].other;

    pl_mirror buffer;
    batch = pack(gpu, slots, shard, tallies, PL_ROUND, &buffer);
    pl_inspect(gpu, batch);
    if (!lap(gpu, watch, PL_DECODE) || !plan->algorithm->has_owners || plan->ranks == 1)
        return;
    pl_export_packets(gpu, slots, batch, buffer, (pl_range){0}, stage.effort, packets->sums_out);
    lap(gpu, watch, encoding_phase(stage));
}

static void collect_sums(pl_gpu *gpu, pl_stage stage, pl_packets *packets, stopwatch *watch) {
    size_t window = stage.collect;
    const pl_plan *plan = &gpu->round->plan;
    pl_range chunks = pl_window_chunks(plan, window);
    pl_range shard = pl_shard(plan, window, plan->rank);
    pl_arrival *arrivals = pl_take_from(gpu, PL_PINNED_STAGE, chunks.count * sizeof *arrivals);
    if (!arrivals)
        return;
    size_t count = 0;
    for (size_t i = 0, chunk = chunks.first; i < chunks.count; i++, chunk++)
        if (!pl_contains(shard, chunk))
            arrivals[count++] =
                (pl_arrival){chunk, (int)(i / shard.count), packets->sums_in[i], gpu->sums + chunk};
    pl_check_imports(gpu, arrivals, pl_import_packets(gpu, arrivals, count, PL_ROUND));
    lap(gpu, watch, PL_DECODE);
}

void pl_run_stage(pl_gpu *gpu, pl_stage stage, pl_packets *packets, double *seconds) {
    static void (*const parts[])(pl_gpu *, pl_stage, pl_packets *,
                                 stopwatch *) = {add_up_shard, select_window, collect_sums};
    const size_t windows[] = {stage.add_up, stage.select, stage.collect};
    packets->fingerprint = packets->selected = packets->in_union = 0;
    pl_heap_reset(&gpu->heaps[PL_PINNED_STAGE]);
    stopwatch watch = {seconds, pl_now()};
    for (size_t part = 0; part < 3 && pl_healthy(&gpu->queue); part++) {
        pl_heap_reset(&gpu->heaps[PL_SCRATCH]);
        if (windows[part] < gpu->round->plan.windows)
            parts[part](gpu, stage, packets, &watch);
    }
}
