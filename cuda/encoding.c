#include "encoding.h"

pl_entries pl_take_entries(pl_gpu *gpu, pl_range chunks, uint16_t *bits) {
    pl_entries entries = {chunks, {.bits = bits}};
    entries.tallies =
        pl_take_from(gpu, PL_SCRATCH, chunks.count * gpu->geometry.tiles * sizeof(pl_tally));
    entries.slots.counts = pl_take_slots(gpu, chunks.count, sizeof(uint16_t));
    entries.slots.values = pl_take_slots(gpu, chunks.count, PL_WARP_TILE * sizeof(float));
    return entries;
}

pl_gate_args pl_gate_arguments(const pl_gpu *gpu, pl_geometry geometry, pl_range chunks,
                               const pl_entries *entries) {
    const size_t skipped = pl_slot_count(gpu, chunks.first - entries->chunks.first);
    const pl_slots all = entries->slots;
    return (pl_gate_args){.geometry = geometry,
                          .arithmetic = gpu->arithmetic,
                          .keys = gpu->keys,
                          .first_chunk = chunks.first,
                          .selected = {all.bits + skipped * PL_LANES, all.counts + skipped,
                                       all.values + skipped * PL_WARP_TILE},
                          .tallies = entries->tallies + skipped / PL_WARPS,
                          .first_bad = gpu->first_bad};
}

/* What one copy brings back. */
typedef struct measurements {
    pl_totals totals;
    pl_packet_size sizes[];
} measurements;

bool pl_measure(pl_gpu *gpu, pl_entries *entries, bool packs) {
    const size_t count = entries->chunks.count;
    pl_mirror mirror =
        pl_take_mirror(gpu, PL_SCRATCH, sizeof(measurements) + count * sizeof(pl_packet_size));
    pl_packing *packings = packs ? pl_take_from(gpu, PL_SCRATCH, count * sizeof *packings) : NULL;
    if (!pl_healthy(&gpu->queue))
        return false;
    measurements *on_device = mirror.device;
    entries->args = (pl_encode_args){.geometry = gpu->geometry,
                                     .first_chunk = entries->chunks.first,
                                     .slots = entries->slots,
                                     .tallies = entries->tallies,
                                     .keys = entries->has_hashes ? gpu->keys : NULL,
                                     .totals = &on_device->totals,
                                     .sizes = on_device->sizes,
                                     .packings = packings};
    pl_zero(&gpu->queue, &on_device->totals, sizeof(pl_totals));
    pl_enqueue(&gpu->queue, PL_MEASURE_KERNEL, count, &entries->args);
    pl_download(&gpu->queue, mirror);
    if (!pl_finish(gpu))
        return false;
    const measurements *found = mirror.host;
    entries->totals = found->totals;
    entries->sizes = found->sizes;
    for (size_t i = 0; i < count; i++)
        entries->count += found->sizes[i].count;
    return true;
}

/* The table of offsets lasts for the round, so that the host need not wait for its upload. */
static void encode_packed(pl_gpu *gpu, pl_entries *entries) {
    const pl_batch batch = entries->batch;
    const pl_mirror table = pl_take_for_round(gpu, batch.count * sizeof(uint32_t));
    if (!pl_healthy(&gpu->queue))
        return;
    uint8_t *packets = entries->buffer.device;
    uint32_t *offsets = table.host;
    for (size_t i = 0; i < batch.count; i++)
        offsets[i] = (uint32_t)(pl_padded_start(&batch.items[i]) - packets);
    pl_upload(&gpu->queue, table);
    entries->args.offsets = table.device;
    entries->args.packets = packets;
    pl_enqueue(&gpu->queue, PL_ENCODE_KERNEL, batch.count, &entries->args);
}

void pl_write_packets(pl_gpu *gpu, pl_entries *entries, pl_heap_name heap, pl_arrival *written) {
    const pl_batch batch = entries->batch = pl_make_batch(gpu, entries->chunks.count);
    size_t packed = 0;
    size_t plain = 0;
    for (size_t i = 0; i < batch.count; i++) {
        const pl_packet_size chosen = entries->sizes[i];
        pl_item *item = &batch.items[i];
        *item = (pl_item){
            .chunk = entries->chunks.first + i, .count = chosen.count, .source = (uint32_t)i};
        pl_choose_plain(gpu, item);
        item->size = chosen.size;
        item->head[0] = chosen.is_packed ? PL_PACKED : item->head[0];
        packed += chosen.is_packed;
        plain += !chosen.is_packed && chosen.size > 0;
    }
    entries->buffer = pl_lay_out_packets(gpu, batch, heap);
    if (!pl_healthy(&gpu->queue))
        return;
    for (size_t i = 0; i < batch.count; i++) {
        const pl_item *item = &batch.items[i];
        written[i] = (pl_arrival){item->chunk,
                                  gpu->round->plan.rank,
                                  {item->packet, item->size},
                                  pl_packed_entries(item)};
    }
    if (packed > 0)
        encode_packed(gpu, entries);
    if (plain == 0)
        return;
    pl_upload(&gpu->queue, batch.mirror);
    pl_pack(gpu, entries->slots, batch);
    gpu->uses_pinned_stage = true;
}
