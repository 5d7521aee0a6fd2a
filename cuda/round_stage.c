#include "round_stage.h"

#include "base/clock.h"
#include "buffers.h"
#include "encoding.h"
#include "offload.h"
#include "transfer.h"

typedef struct stopwatch {
    double *seconds;
    double last;
} stopwatch;

/* Adds the time since the last lap to a phase. */
static void lap(stopwatch *watch, pl_phase phase) {
    double now = pl_now();
    watch->seconds[phase] += now - watch->last;
    watch->last = now;
}

/* The host needs the quanta of some chunks to code their packets. */
static void download_quanta(pl_gpu *gpu, pl_range chunks) {
    const pl_plan *plan = &gpu->round->plan;
    size_t first = pl_chunk_words(plan, chunks.first).first;
    size_t end = pl_chunk_words(plan, chunks.first + chunks.count).first;
    pl_copy(&gpu->queue, (uint8_t *)gpu->quanta.host + first, (uint8_t *)gpu->quanta.device + first,
            end - first);
}

static uint16_t *sent_bits(const pl_gpu *gpu, pl_range chunks) {
    return gpu->sent + pl_slot_count(gpu, chunks.first) * PL_LANES;
}

static void launch_gate(pl_gpu *gpu, pl_geometry geometry, pl_range chunks, const void *entries) {
    const pl_gate_args args = pl_gate_arguments(gpu, geometry, chunks, entries);
    const pl_kernel dithered = gpu->arithmetic.is_lean ? PL_LEAN_DITHER_KERNEL : PL_DITHER_KERNEL;
    pl_enqueue(&gpu->queue, gpu->arithmetic.dither ? dithered : PL_GATE_KERNEL,
               chunks.count * geometry.tiles, &args);
}

/* Enqueues the selection of a window's entries. */
static pl_entries gate(pl_gpu *gpu, size_t window) {
    const pl_range chunks = pl_window_chunks(&gpu->round->plan, window);
    pl_entries selected = pl_take_entries(gpu, chunks, sent_bits(gpu, chunks));
    if (pl_healthy(&gpu->queue))
        pl_enqueue_pass(gpu, (pl_range){window, 1}, PL_SELECTION_ARRAYS, 0, launch_gate, &selected);
    if (gpu->arithmetic.dither && !gpu->round->packets_on_device && gpu->round->plan.ranks > 1)
        download_quanta(gpu, chunks);
    selected.has_hashes = gpu->round->rule.form != PL_FORM_LOSSLESS;
    return selected;
}

/* Enqueues the summing of `views`, which has one for each chunk and rank. */
static pl_entries add_up(pl_gpu *gpu, pl_range chunks, const pl_view *views) {
    pl_entries sums =
        pl_take_entries(gpu, chunks, pl_take_slots(gpu, chunks.count, PL_LANES * sizeof(uint16_t)));
    const pl_add_up_args args = {.geometry = gpu->geometry,
                                 .first_chunk = chunks.first,
                                 .ranks = (uint32_t)gpu->round->plan.ranks,
                                 .views = views,
                                 .sums = sums.slots,
                                 .tallies = sums.tallies};
    pl_enqueue(&gpu->queue, PL_ADD_UP_KERNEL, chunks.count * gpu->geometry.tiles, &args);
    return sums;
}

static pl_arrival *own_packets(const pl_gpu *gpu, size_t window) {
    return gpu->own + window % PL_KEPT_WINDOWS * gpu->round->plan.window_chunks;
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

/* Above this effort, the host makes packets of its own from plain ones. */
static bool packs_on_device(const pl_gpu *gpu, pl_stage stage) {
    return gpu->round->plan.ranks > 1 && stage.effort > PL_CODING_PLAIN &&
           stage.effort <= PL_CODING_PACKED;
}

static void select_window(pl_gpu *gpu, pl_stage stage, pl_packets *packets, stopwatch *watch) {
    size_t window = stage.select;
    const pl_plan *plan = &gpu->round->plan;
    pl_entries selected = gate(gpu, window);
    if (!pl_measure(gpu, &selected, packs_on_device(gpu, stage)) ||
        (selected.totals.other > 0 && !pl_blame_element(gpu)))
        return;
    packets->fingerprint = selected.totals.fingerprint;
    packets->selected = gpu->selected[window % PL_KEPT_WINDOWS] = selected.count;
    lap(watch, PL_SELECT);
    if (plan->ranks == 1 && gpu->arithmetic.adds_own)
        return;

    pl_write_packets(gpu, &selected, take_kept_heap(gpu, stage), own_packets(gpu, window));
    pl_range unwanted = {0};
    if (plan->algorithm->has_owners) {
        unwanted = pl_shard(plan, window, plan->rank);
        unwanted.first -= selected.chunks.first;
    }
    if (plan->ranks > 1)
        pl_export_packets(gpu, &selected, unwanted, stage.effort, packets, packets->entries_out);
    lap(watch, encoding_phase(stage));
}

static pl_arrival *take_arrivals(pl_gpu *gpu, size_t count) {
    return pl_take_from(gpu, PL_PINNED_STAGE, count * sizeof(pl_arrival));
}

static pl_arrival arrival_of(const pl_packets *packets, const pl_span *packet, size_t chunk,
                             int sender) {
    return (pl_arrival){chunk, sender, *packet, *pl_packed_count(packets, packet)};
}

/* With one peer, its entries serve as the sums, and commit adds this rank's own to them. */
static void take_peers_entries(pl_gpu *gpu, pl_range chunks, pl_packets *packets) {
    const int peer = 1 - gpu->round->plan.rank;
    pl_import import = {take_arrivals(gpu, chunks.count), chunks.count, gpu->sums + chunks.first, 1,
                        .heap = PL_ROUND};
    for (size_t i = 0; import.arrivals && i < chunks.count; i++)
        import.arrivals[i] =
            arrival_of(packets, &packets->entries_in[2 * i + (size_t)peer], chunks.first + i, peer);
    pl_import_packets(gpu, chunks.first, &import);
    const pl_union_args args = {gpu->geometry, chunks.first, sent_bits(gpu, chunks), import.views,
                                import.totals.device};
    pl_enqueue(&gpu->queue, PL_UNION_KERNEL, chunks.count * gpu->geometry.tiles, &args);
    if (pl_check_imports(gpu, &import))
        packets->in_union = ((const pl_totals *)import.totals.host)->other;
}

static void add_up_ranks(pl_gpu *gpu, pl_stage stage, pl_packets *packets, stopwatch *watch) {
    const pl_plan *plan = &gpu->round->plan;
    pl_range shard = pl_shard(plan, stage.add_up, plan->rank);
    size_t ranks = (size_t)plan->ranks;
    size_t count = shard.count * ranks;
    pl_import import = {take_arrivals(gpu, count), count,
                        pl_take_from(gpu, PL_SCRATCH, count * sizeof(pl_view)), ranks,
                        .heap = PL_SCRATCH};
    for (size_t i = 0; import.arrivals && i < count; i++) {
        size_t chunk = shard.first + i / ranks;
        int sender = (int)(i % ranks);
        import.arrivals[i] = sender == plan->rank
                                 ? own_packets(gpu, stage.add_up)[chunk % plan->window_chunks]
                                 : arrival_of(packets, &packets->entries_in[i], chunk, sender);
    }
    pl_import_packets(gpu, shard.first, &import);
    pl_entries sums = add_up(gpu, shard, import.views);
    bool is_sent = plan->algorithm->has_owners && ranks > 1;
    pl_download(&gpu->queue, import.totals);
    if (!pl_measure(gpu, &sums, is_sent && packs_on_device(gpu, stage)) ||
        !pl_were_valid(gpu, &import))
        return;
    packets->in_union = sums.totals.other;

    /* Commit reads the sums through views, as it does other owners'. */
    import = (pl_import){take_arrivals(gpu, shard.count), shard.count, gpu->sums + shard.first, 1,
                         .heap = PL_ROUND};
    pl_write_packets(gpu, &sums, PL_ROUND, import.arrivals);
    pl_import_packets(gpu, shard.first, &import);
    if (!pl_check_imports(gpu, &import) || !is_sent)
        return;
    lap(watch, PL_DECODE);
    pl_export_packets(gpu, &sums, (pl_range){0}, stage.effort, packets, packets->sums_out);
    lap(watch, encoding_phase(stage));
}

static void add_up_shard(pl_gpu *gpu, pl_stage stage, pl_packets *packets, stopwatch *watch) {
    const pl_plan *plan = &gpu->round->plan;
    if (!gpu->arithmetic.adds_own)
        add_up_ranks(gpu, stage, packets, watch);
    else if (plan->ranks == 2)
        take_peers_entries(gpu, pl_window_chunks(plan, stage.add_up), packets);
    else
        packets->in_union = gpu->selected[stage.add_up % PL_KEPT_WINDOWS];
    lap(watch, PL_DECODE);
}

static void collect_sums(pl_gpu *gpu, pl_stage stage, pl_packets *packets, stopwatch *watch) {
    const pl_plan *plan = &gpu->round->plan;
    pl_range chunks = pl_window_chunks(plan, stage.collect);
    pl_range shard = pl_shard(plan, stage.collect, plan->rank);
    pl_import import = {
        take_arrivals(gpu, chunks.count),          0,       gpu->sums + chunks.first, 1,
        {shard.first - chunks.first, shard.count}, PL_ROUND};
    for (size_t i = 0, chunk = chunks.first; import.arrivals && i < chunks.count; i++, chunk++)
        if (!pl_contains(shard, chunk))
            import.arrivals[import.count++] =
                arrival_of(packets, &packets->sums_in[i], chunk, (int)(i / shard.count));
    pl_import_packets(gpu, chunks.first, &import);
    pl_check_imports(gpu, &import);
    lap(watch, PL_DECODE);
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
