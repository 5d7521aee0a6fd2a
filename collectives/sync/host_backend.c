/* The CPU back end: hashes, diffs, checks and writes chunks of weights that are in host memory, in
 * files, or in a stack of patches. */
#include "sync/host_deltas.h"

static bool decode_deltas(pl_sync_worker *worker, const pl_part *part, pl_chunk_job *job) {
    return pl_decode_deltas(worker, part, job->chunk, &worker->changes, &job->error);
}

/* Applies the part's record to the base chunk `before`, and leaves the result in `room`. The two
 * may be the same buffer. */
static bool rebuild(pl_sync_worker *worker, const pl_part *part, const uint8_t *before,
                    pl_chunk_job *job, uint8_t *room) {
    if (part->records[job->chunk].coding == PL_RAW)
        return pl_decode_raw(worker, part, job->chunk, room, &job->error);
    return before && decode_deltas(worker, part, job) && pl_add_deltas(worker, before, job, room);
}

static const uint8_t *read_plain(const pl_sync_worker *worker, const pl_part *part,
                                 pl_chunk_job *job, uint8_t *room) {
    size_t offset = job->chunk * PL_CHUNK_BYTES;
    size_t size = job->size;
    if (part->file) {
        const uint8_t *bytes =
            pl_store_read(part->file, part->offset + offset, size, room, &job->error);
        if (!bytes)
            return NULL;
        if (bytes != room)
            memcpy(room, bytes, size);
    } else if (part->is_master) {
        worker->kernels->cast_to_bf16(part->data + 2 * offset, job->count, (uint16_t *)room);
    } else if (size == pl_padded(size)) {
        return part->data + offset;
    } else {
        memcpy(room, part->data + offset, size);
    }
    memset(room + size, 0, pl_padded(size) - size);
    return room;
}

/* Applies to a chunk each patch in the stack above `reached`, up to `top`. Parts link down to their
 * bases but must be applied upwards, so each pass from the top remembers the lowest LEVELS that
 * remain. */
static const uint8_t *apply_levels(pl_sync_worker *worker, const pl_part *reached,
                                   const pl_part *top, const uint8_t *elements, pl_chunk_job *job,
                                   uint8_t *room) {
    enum {
        LEVELS = 256
    };
    const pl_part *levels[LEVELS];
    while (reached != top) {
        size_t count = 0;
        for (const pl_part *part = top; part != reached; part = part->base)
            levels[count++ % LEVELS] = part;
        for (size_t left = PL_MIN(count, LEVELS); left > 0; left--) {
            reached = levels[--count % LEVELS];
            if (reached->records[job->chunk].coding == PL_SAME)
                continue;
            if (!rebuild(worker, reached, elements, job, room)) {
                pl_malformed_record(reached, &job->error);
                return NULL;
            }
            elements = room;
        }
    }
    return elements;
}

const uint8_t *pl_read_chunk(pl_sync_worker *worker, const pl_part *top, pl_chunk_job *job,
                             uint8_t *room) {
    const pl_part *part = top;
    while (part->patch && part->records[job->chunk].coding != PL_RAW)
        part = part->base;
    const uint8_t *elements = room;
    if (!part->patch) {
        elements = read_plain(worker, part, job, room);
    } else if (!rebuild(worker, part, NULL, job, room)) {
        pl_malformed_record(part, &job->error);
        return NULL;
    }
    return elements ? apply_levels(worker, part, top, elements, job, room) : NULL;
}

static uint64_t chunk_digest(const pl_sync_worker *worker, const uint8_t *elements,
                             const pl_chunk_job *job) {
    return pl_chunk_digest(worker->kernels, elements, job->size, job->chunk);
}

static void digest(pl_sync_worker *worker, pl_chunk_job *job) {
    const pl_pair *pair = job->pair;
    const uint8_t *elements = pl_read_chunk(worker, pair->part, job, worker->after);
    if (!elements)
        return;
    job->digest = chunk_digest(worker, elements, job);
    if (pair->out)
        pl_store_write(pair->out, pair->offset + job->chunk * PL_CHUNK_BYTES, elements, job->size,
                       &job->error);
}

static void diff(pl_sync_worker *worker, pl_chunk_job *job) {
    const pl_pair *pair = job->pair;
    const uint8_t *after = pl_read_chunk(worker, pair->part, job, worker->after);
    const uint8_t *before =
        after && pair->base ? pl_read_chunk(worker, pair->base, job, worker->before) : NULL;
    if (!after || (pair->base && !before))
        return;
    if (before) {
        pl_compare_chunks(worker, before, after, job);
        if (job->record.changed == 0)
            return;
        if (pl_suits_deltas(job)) {
            pl_find_deltas(worker, before, after, job);
            if (pl_code_deltas(worker, &worker->changes, job))
                return;
        }
    } else {
        job->digest = chunk_digest(worker, after, job);
        job->record.changed = (uint32_t)job->count;
    }
    pl_code_raw(worker, after, job);
}

static void check(pulse_sync *sync, pl_sync_worker *worker, pl_chunk_job *job) {
    const pl_pair *pair = job->pair;
    const uint8_t *before =
        pair->part->has_base ? pl_read_chunk(worker, pair->base, job, worker->after) : NULL;
    if (job->record.coding == PL_DELTAS && before && decode_deltas(worker, pair->part, job)) {
        job->malformed = !pl_check_deltas(worker, before, job, &sync->list_budget);
        return;
    }
    if (before)
        job->digest = job->base_digest = chunk_digest(worker, before, job);
    if (job->record.coding == PL_SAME)
        return;
    job->malformed = job->record.coding != PL_RAW ||
                     !pl_decode_raw(worker, pair->part, job->chunk, worker->after, &job->error);
    if (!job->malformed)
        job->digest = chunk_digest(worker, worker->after, job);
}

static void list(pl_sync_worker *worker, pl_chunk_job *job) {
    const pl_pair *pair = job->pair;
    if (job->record.coding != PL_DELTAS)
        return;
    const pl_list *changes = pl_make_list(job);
    if (!changes) {
        pl_no_memory(&job->error);
        return;
    }
    const uint8_t *before = pl_read_chunk(worker, pair->base, job, worker->after);
    if (!before || !(changes->packed || decode_deltas(worker, pair->part, job)) ||
        !pl_list_deltas(worker, before, job, changes))
        pl_malformed_record(pair->part, &job->error);
}

static void write_job(pl_sync_worker *worker, pl_chunk_job *job) {
    const pl_pair *pair = job->pair;
    const uint8_t *packed = pair->lists[job->chunk].packed;
    uint8_t *target = pair->base->data + job->chunk * PL_CHUNK_BYTES;
    if (packed) {
        pl_add_packed_deltas(worker, packed, job, target);
        return;
    }
    /* Deltas are added in place, unless the chunk had to be copied to pad it. */
    bool deltas = job->record.coding == PL_DELTAS;
    const uint8_t *before = deltas ? pl_read_chunk(worker, pair->base, job, worker->after) : NULL;
    uint8_t *room = before == target ? target : worker->after;
    if (!rebuild(worker, pair->part, before, job, room))
        pl_malformed_record(pair->part, &job->error);
    else if (room != target)
        memcpy(target, room, job->size);
}

typedef struct batch {
    pulse_sync *sync;
    pl_sync_op op;
    pl_chunk_job *jobs;
} batch;

static void run_job(void *context, pl_sync_worker *worker, size_t index) {
    static void (*const ops[])(pl_sync_worker *, pl_chunk_job *) = {[PL_DIGEST] = digest,
                                                                    [PL_DIFF] = diff,
                                                                    [PL_LIST_CHANGES] = list,
                                                                    [PL_WRITE_RESULT] = write_job};
    const batch *all = context;
    if (all->op == PL_CHECK)
        check(all->sync, worker, &all->jobs[index]);
    else
        ops[all->op](worker, &all->jobs[index]);
}

static bool run(pulse_sync *sync, pl_sync_op op, pl_chunk_job *jobs, size_t count,
                pl_error *error) {
    (void)error;
    pl_run_on_workers(sync, count, run_job, &(batch){sync, op, jobs});
    return true;
}

const pl_sync_backend pl_host_sync = {.run = run};
