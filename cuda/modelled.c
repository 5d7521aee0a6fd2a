#include "modelled.h"

#include "codec/listed.h"

_Static_assert((int)PL_LIMITS == PL_CLASSES, "the kernels have the codec's classes");

/* The host's side of an item. */
typedef struct host_item {
    pl_listing listing;
    pl_span *destination; /* encoding: where the packet goes */
    pl_span rest;         /* decoding: what has not been read yet */
    int sender;
} host_item;

typedef struct lists {
    pl_gpu *gpu;
    pl_batch batch;
    host_item *host_items;
    pl_mirror values;
    pl_mirror weights;
    pl_mirror ordinals;
    pl_mirror samples;
    pl_model_args args;
} lists;

static lists start_lists(pl_gpu *gpu, size_t count) {
    host_item *host_items = pl_take_from(gpu, PL_PINNED_STAGE, count * sizeof *host_items);
    return (lists){.gpu = gpu, .batch = pl_make_batch(gpu, count), .host_items = host_items};
}

/* Allocates each item's per-entry lists, on the device and the host. The items' chunks and counts
 * must be set. */
static bool lay_out_lists(lists *all) {
    pl_gpu *gpu = all->gpu;
    size_t total = 0;
    for (size_t i = 0; i < all->batch.count; i++)
        total += all->batch.items[i].count + PL_SLACK;
    all->values = pl_take_mirror(gpu, PL_SCRATCH, total * sizeof(float));
    all->weights = pl_take_mirror(gpu, PL_SCRATCH, total * sizeof(float));
    all->ordinals = pl_take_mirror(gpu, PL_SCRATCH, total * sizeof(uint16_t));
    all->args.geometry = gpu->geometry;
    all->args.items = all->batch.mirror.device;
    all->args.members = pl_take_slots(gpu, all->batch.count, PL_LIMITS * sizeof(uint16_t));
    if (!pl_healthy(&gpu->queue))
        return false;
    for (size_t i = 0, at = 0; i < all->batch.count; i++) {
        pl_item *item = &all->batch.items[i];
        pl_listing *listing = &all->host_items[i].listing;
        item->values = (float *)all->values.device + at;
        item->weights = (float *)all->weights.device + at;
        item->ordinals = (uint16_t *)all->ordinals.device + at;
        listing->words = pl_item_words(gpu, item);
        listing->count = item->count;
        listing->values = (float *)all->values.host + at;
        listing->weights = (float *)all->weights.host + at;
        listing->ordinals = (uint16_t *)all->ordinals.host + at;
        at += item->count + PL_SLACK;
    }
    return true;
}

/* Enqueues a kernel that has a block for each tile of each item. */
static void launch(const lists *all, pl_kernel kernel) {
    pl_enqueue(&all->gpu->queue, kernel, all->batch.count * all->args.geometry.tiles, &all->args);
}

/* Waits for the device, and then has the threads do a task for each item. */
static bool on_host(lists *all, pl_task task) {
    pl_gpu *gpu = all->gpu;
    return pl_finish(gpu) &&
           pl_share_jobs(gpu->workers, all->batch.count, task, all, &gpu->queue.error);
}

static bool has_theta(const pl_gpu *gpu) {
    return gpu->round->rule.form != PL_FORM_LOSSLESS;
}

static const pl_listing *with_census(const lists *all, size_t i) {
    pl_listing *listing = &all->host_items[i].listing;
    for (size_t c = 0; c < PL_CLASSES; c++)
        listing->members[c] = all->batch.items[i].members[c];
    return listing;
}

static pl_sparse entries_of(const pl_listing *listing) {
    return (pl_sparse){.values = listing->values, .count = listing->count};
}

static bool choose_classes(void *context, pl_worker *worker, size_t i) {
    (void)worker;
    const lists *all = context;
    pl_listing *listing = &all->host_items[i].listing;
    pl_sample sample;
    sample.count = has_theta(all->gpu) ? pl_ceil_div(listing->words * PL_WORD, PL_ROW) : 0;
    memcpy(sample.exponents, (uint8_t *)all->samples.host + i * PL_THETA_SAMPLES, sample.count);
    listing->classes =
        pl_choose_classes(listing->words, &sample, entries_of(listing), listing->weights);
    memcpy(all->batch.items[i].limits, listing->classes.limits, listing->classes.count);
    return true;
}

static bool encode(void *context, pl_worker *worker, size_t i) {
    const lists *all = context;
    pl_span *destination = all->host_items[i].destination;
    pl_span packet;
    if (!pl_encode_listed(&worker->codec, with_census(all, i), all->gpu->round->rule.gate_scale,
                          &packet, &worker->error))
        return false;
    if (packet.size < destination->size)
        *destination =
            (pl_span){memcpy((uint8_t *)destination->data, packet.data, packet.size), packet.size};
    return true;
}

static bool worth_modelling(const pl_item *item, double effort, pl_span room) {
    return room.size > 0 && item->count >= PL_FEWEST_MODELLED &&
           pl_coding_of(effort, item->chunk) == PL_CODING_MODELLED;
}

void pl_model_packets(pl_gpu *gpu, pl_slots slots, pl_batch batch, double effort, pl_span *spans) {
    pl_queue *queue = &gpu->queue;
    size_t count = 0;
    for (size_t i = 0; i < batch.count; i++)
        count += worth_modelling(&batch.items[i], effort, spans[i]);
    if (count == 0)
        return;
    lists all = start_lists(gpu, count);
    all.args.slots = slots;
    all.samples = pl_take_mirror(gpu, PL_SCRATCH, count * PL_THETA_SAMPLES);
    if (!all.batch.items || !pl_healthy(queue))
        return;
    for (size_t i = 0, next = 0; i < batch.count; i++) {
        const pl_item *plain = &batch.items[i];
        if (!worth_modelling(plain, effort, spans[i]))
            continue;
        all.host_items[next] = (host_item){.destination = &spans[i]};
        all.batch.items[next] =
            (pl_item){.chunk = plain->chunk,
                      .count = plain->count,
                      .source = plain->source,
                      .sample = (uint8_t *)all.samples.device + next * PL_THETA_SAMPLES};
        next++;
    }
    if (!lay_out_lists(&all))
        return;

    pl_upload(queue, all.batch.mirror);
    launch(&all, PL_GATHER_KERNEL);
    pl_download(queue, all.values);
    pl_download(queue, all.weights);
    pl_download(queue, all.samples);
    if (!on_host(&all, choose_classes))
        return;

    pl_upload(queue, all.batch.mirror);
    launch(&all, PL_CENSUS_KERNEL);
    launch(&all, PL_NUMBER_KERNEL);
    pl_download(queue, all.batch.mirror);
    pl_download(queue, all.ordinals);
    on_host(&all, encode);
}

static bool read_head(const lists *all, size_t i, const pl_arrival *arrival) {
    pl_gpu *gpu = all->gpu;
    pl_item *item = &all->batch.items[i];
    host_item *own = &all->host_items[i];
    *own = (host_item){.rest = arrival->packet, .sender = arrival->sender};
    *item = (pl_item){.chunk = arrival->chunk, .source = (uint32_t)i};
    pl_error cause = {0};
    pl_kind kind;
    size_t count;
    if (!pl_read_head(pl_item_words(gpu, item), &own->rest, &kind, &count)) {
        pl_malformed(&cause, "its kind or its count is impossible");
    } else if (pl_read_classes(&own->rest, has_theta(gpu), &own->listing.classes, &cause)) {
        item->count = (uint32_t)count;
        memcpy(item->limits, own->listing.classes.limits, PL_LIMITS);
        pl_choose_plain(gpu, item);
        return true;
    }
    return pl_blame_packet(gpu->queue.rank, own->sender, &cause, &gpu->queue.error);
}

static bool read_ordinals(void *context, pl_worker *worker, size_t i) {
    const lists *all = context;
    host_item *own = &all->host_items[i];
    pl_error cause = {0};
    return pl_read_ordinals(&worker->codec, &own->rest, with_census(all, i),
                            all->batch.items[i].ends, &cause) ||
           pl_blame_packet(all->gpu->queue.rank, own->sender, &cause, &worker->error);
}

static bool read_values(void *context, pl_worker *worker, size_t i) {
    const lists *all = context;
    host_item *own = &all->host_items[i];
    pl_error cause = {0};
    if (all->batch.items[i].found != own->listing.count)
        pl_malformed(&cause, "its positions do not add up to its count");
    else if (pl_read_values(&worker->codec, &own->rest, own->listing.weights,
                            entries_of(&own->listing), &cause))
        return true;
    return pl_blame_packet(all->gpu->queue.rank, own->sender, &cause, &worker->error);
}

const pl_item *pl_unmodel_packets(pl_gpu *gpu, const pl_arrival *arrivals, size_t count,
                                  pl_heap_name heap) {
    pl_queue *queue = &gpu->queue;
    lists all = start_lists(gpu, count);
    for (size_t i = 0; i < all.batch.count; i++)
        if (!read_head(&all, i, &arrivals[i]))
            return NULL;
    size_t set_bytes = PL_SUBSETS * PL_WARP_TILE / 8;
    all.args.slots.bits = pl_take_slots(gpu, count, PL_LANES * sizeof(uint16_t));
    all.args.slots.counts = pl_take_slots(gpu, count, sizeof(uint16_t));
    all.args.sets = pl_take_slots(gpu, count, set_bytes);
    pl_lay_out_packets(gpu, all.batch, heap);
    if (!lay_out_lists(&all))
        return NULL;

    pl_upload(queue, all.batch.mirror);
    launch(&all, PL_CENSUS_KERNEL);
    pl_download(queue, all.batch.mirror);
    if (!on_host(&all, read_ordinals))
        return NULL;

    pl_upload(queue, all.batch.mirror);
    pl_upload(queue, all.ordinals);
    pl_zero(queue, all.args.sets, pl_slot_count(gpu, count) * set_bytes);
    launch(&all, PL_SCATTER_KERNEL);
    launch(&all, PL_RESOLVE_KERNEL);
    launch(&all, PL_GATHER_KERNEL);
    pl_download(queue, all.batch.mirror);
    pl_download(queue, all.weights);
    if (!on_host(&all, read_values))
        return NULL;

    pl_upload(queue, all.values);
    pl_pack(gpu, all.args.slots, all.batch);
    return all.batch.items;
}
