#include "unpack.h"

typedef struct unpacking {
    const pl_gpu *gpu;
    pl_arrival *arrivals;
    uint8_t **rooms; /* for each arrival's plain packet; NULL if it is not packed */
} unpacking;

static pl_chunk chunk_of(const pl_gpu *gpu, const pl_arrival *arrival) {
    return (pl_chunk){.words = pl_chunk_words(&gpu->round->plan, arrival->chunk).count};
}

static bool is_packed(const pl_gpu *gpu, const pl_arrival *arrival) {
    return arrival->sender != gpu->round->plan.rank && !gpu->round->packets_on_device &&
           arrival->packet.size > 0 && arrival->packet.data[0] == PL_PACKED;
}

static bool unpack(void *context, pl_worker *worker, size_t i) {
    const unpacking *all = context;
    pl_arrival *arrival = &all->arrivals[i];
    if (!all->rooms[i])
        return true;
    pl_chunk chunk = chunk_of(all->gpu, arrival);
    size_t capacity = pl_packet_capacity(&chunk, arrival->packet) + PL_SLACK;
    uint64_t *mask =
        pl_buffer_reserve(&worker->sparse, chunk.words * sizeof *mask + capacity * sizeof(float),
                          worker->codec.workspace, &worker->error);
    if (!mask)
        return false;
    pl_sparse entries = {mask, (float *)(mask + chunk.words)};
    pl_error cause = {0};
    if (!pl_decode(&worker->codec, &chunk, arrival->packet, &entries, &cause))
        return pl_blame_packet(all->gpu->queue.rank, arrival->sender, &cause, &worker->error);
    pl_span plain;
    if (!pl_encode(&worker->codec, PL_CODING_PLAIN, &chunk, entries,
                   (pl_storage){&worker->dense, worker->codec.workspace}, &plain, &worker->error))
        return false;
    arrival->packet = (pl_span){memcpy(all->rooms[i], plain.data, plain.size), plain.size};
    return true;
}

void pl_unpack_arrivals(pl_gpu *gpu, pl_arrival *arrivals, size_t count) {
    size_t first = 0;
    while (first < count && !is_packed(gpu, &arrivals[first]))
        first++;
    uint8_t **rooms =
        first < count ? pl_take_from(gpu, PL_PINNED_STAGE, count * sizeof *rooms) : NULL;
    for (size_t i = 0; rooms && i < count; i++) {
        rooms[i] = NULL;
        if (!is_packed(gpu, &arrivals[i]))
            continue;
        pl_chunk chunk = chunk_of(gpu, &arrivals[i]);
        size_t entries = pl_packet_capacity(&chunk, arrivals[i].packet);
        size_t size = pl_plain_size(pl_best_plain(chunk.words, entries), chunk.words, entries);
        rooms[i] = pl_take_from(gpu, PL_PINNED_STAGE, PL_HEAD_BOUND + size);
    }
    if (rooms && pl_healthy(&gpu->queue))
        pl_share_jobs(gpu->workers, count, unpack, &(unpacking){gpu, arrivals, rooms},
                      &gpu->queue.error);
}
