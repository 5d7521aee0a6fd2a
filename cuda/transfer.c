#include "transfer.h"

#include "modelled.h"
#include "transcode.h"

void pl_export_packets(pl_gpu *gpu, pl_slots slots, pl_batch batch, pl_mirror buffer,
                       pl_range unwanted, double effort, pl_span *out) {
    const uint8_t *device = buffer.device;
    if (gpu->round->packets_on_device) {
        for (size_t i = 0; i < batch.count; i++)
            out[i] = (pl_span){batch.items[i].packet, batch.items[i].size};
        return;
    }
    uint8_t *host = pl_take_from(gpu, PL_PINNED_STAGE, buffer.size);
    if (!host)
        return;
    for (size_t i = 0; i < batch.count; i++)
        out[i] = (pl_span){host + (batch.items[i].packet - device),
                           pl_contains(unwanted, i) ? 0 : batch.items[i].size};
    if (!gpu->round->rule.dither)
        pl_model_packets(gpu, slots, batch, effort, out);

    pl_copier copier = {0};
    for (size_t i = 0; i < batch.count; i++) {
        const uint8_t *padded = pl_padded_start(&batch.items[i]);
        if (out[i].size == batch.items[i].size)
            pl_copy_later(&gpu->queue, &copier, host + (padded - device), padded,
                          pl_padded_packet_size(out[i].size));
    }
    pl_flush(&gpu->queue, &copier);
    if (gpu->round->rule.dither)
        pl_code_quanta(gpu, batch, effort, out);
}

static bool is_own(const pl_gpu *gpu, const pl_arrival *arrival) {
    return arrival->sender == gpu->round->plan.rank;
}

static bool is_modelled(const pl_gpu *gpu, const pl_arrival *arrival) {
    return !is_own(gpu, arrival) && !gpu->round->packets_on_device && arrival->packet.size > 0 &&
           arrival->packet.data[0] == PL_MODELLED;
}

/* Copies the packet of each item that has a size into a new device buffer. */
static void copy_in(pl_gpu *gpu, const pl_arrival *arrivals, pl_batch batch, pl_heap_name heap) {
    bool from_host = !gpu->round->packets_on_device;
    pl_mirror buffer = pl_lay_out_packets(gpu, batch, heap);
    if (from_host)
        buffer.host = pl_take_from(gpu, PL_PINNED_STAGE, buffer.size);
    if (!pl_healthy(&gpu->queue))
        return;
    pl_copier copier = {0};
    for (size_t i = 0; i < batch.count; i++) {
        const pl_item *item = &batch.items[i];
        if (item->size == 0)
            continue;
        size_t padding = pl_padded_packet_size(item->size) - item->size;
        if (from_host)
            memcpy((uint8_t *)buffer.host + (item->packet - (uint8_t *)buffer.device),
                   arrivals[i].packet.data, item->size);
        else
            pl_copy_later(&gpu->queue, &copier, item->packet - padding,
                          arrivals[i].packet.data - padding, padding + item->size);
    }
    if (from_host)
        pl_upload(&gpu->queue, buffer);
    pl_flush(&gpu->queue, &copier);
}

/* Gives each modelled arrival's item a plain packet, and leaves the other items alone. */
static void decode(pl_gpu *gpu, const pl_arrival *arrivals, pl_batch batch, pl_heap_name heap) {
    pl_arrival *modelled = pl_take_from(gpu, PL_PINNED_STAGE, batch.count * sizeof *modelled);
    size_t count = 0;
    for (size_t i = 0; modelled && i < batch.count; i++)
        if (is_modelled(gpu, &arrivals[i]))
            modelled[count++] = arrivals[i];
    if (count == 0)
        return;
    const pl_item *plain = pl_unmodel_packets(gpu, modelled, count, heap);
    for (size_t i = 0; plain && i < batch.count; i++) {
        if (is_modelled(gpu, &arrivals[i])) {
            batch.items[i].packet = plain->packet;
            batch.items[i].size = plain++->size;
        }
    }
}

void pl_inspect(pl_gpu *gpu, pl_batch batch) {
    const pl_packet_args args = {gpu->geometry, batch.mirror.device};
    pl_enqueue(&gpu->queue, PL_INSPECT_KERNEL, batch.count, &args);
}

pl_batch pl_import_packets(pl_gpu *gpu, pl_arrival *arrivals, size_t count, pl_heap_name heap) {
    /* A device payload lasts until its message has been consumed, after this stage. */
    bool read_in_place = gpu->round->packets_on_device && heap == PL_SCRATCH;
    pl_transcode_arrivals(gpu, arrivals, count);
    pl_batch batch = pl_make_batch(gpu, count);
    for (size_t i = 0; i < batch.count; i++) {
        const pl_arrival *arrival = &arrivals[i];
        bool copied = !read_in_place && !is_own(gpu, arrival) && !is_modelled(gpu, arrival);
        batch.items[i] = (pl_item){.chunk = arrival->chunk,
                                   .size = copied ? (uint32_t)arrival->packet.size : 0,
                                   .view = arrival->view};
    }
    copy_in(gpu, arrivals, batch, heap);
    decode(gpu, arrivals, batch, heap);
    for (size_t i = 0; i < batch.count; i++) {
        if (read_in_place || is_own(gpu, &arrivals[i])) {
            batch.items[i].packet = (uint8_t *)arrivals[i].packet.data;
            batch.items[i].size = (uint32_t)arrivals[i].packet.size;
        }
    }
    pl_upload(&gpu->queue, batch.mirror);
    pl_inspect(gpu, batch);
    pl_download(&gpu->queue, batch.mirror);
    return batch;
}

bool pl_check_imports(pl_gpu *gpu, const pl_arrival *arrivals, pl_batch batch) {
    static const char *const clauses[] = {
        [PL_BAD_HEAD] = "its kind or its count is impossible",
        [PL_BAD_SIZE] = "its size does not fit its count",
        [PL_BAD_INDEX] = "an index is out of order or out of range",
        [PL_BAD_COUNT] = "its positions do not add up to its count"};
    if (!pl_finish(gpu))
        return false;
    for (size_t i = 0; i < batch.count; i++) {
        pl_error cause = {0};
        if (batch.items[i].status == PL_VALID_PACKET)
            continue;
        pl_fail(&cause, PULSE_ERROR_CORRUPT, "%s", clauses[batch.items[i].status]);
        return pl_blame_packet(gpu->queue.rank, arrivals[i].sender, &cause, &gpu->queue.error);
    }
    return true;
}
