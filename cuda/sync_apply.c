#include "sync_apply.h"

_Static_assert(PL_LIST_ROOM >= 2 * PL_MOST_CHANGES * (sizeof(uint32_t) + sizeof(uint64_t)),
               "any one job can be staged");

/* The jobs that are staged together. Each table has an entry for each job, which may be empty. */
typedef struct group {
    pulse_sync *sync;
    pl_sync_gpu *gpu;
    pl_sync_op op;
    pl_chunk_job *jobs;
    size_t count;
    uint8_t *inputs[PL_GPU_BATCH]; /* what is uploaded for each job */
    uint8_t *found[PL_GPU_BATCH];  /* the list that is downloaded, or NULL */

    pl_gpu_deltas *deltas;
    pl_gpu_elements *bases; /* those that PL_CHECK hashes, and has no deltas for */
    pl_gpu_copy *copies;    /* the raw chunks and the kept lists that PL_WRITE_RESULT writes */
    const pl_deltas_result *results;
    const unsigned long long *base_digests;
} group;

static pl_list *kept_list(const pl_chunk_job *job) {
    return &job->pair->lists[job->chunk];
}

static bool needs_decoding(const pl_chunk_job *job) {
    return job->record.coding == PL_DELTAS && !kept_list(job)->places;
}

static size_t list_size(const pl_chunk_job *job) {
    return pl_list_size(job->record.changed, job->layout.width);
}

static pl_gpu_list list_at(uint8_t *start, const pl_chunk_job *job) {
    return pl_list_at(start, job->record.changed, job->layout.width);
}

static size_t input_size(pl_sync_op op, const pl_chunk_job *job) {
    if (op == PL_WRITE_RESULT)
        return job->record.coding == PL_RAW ? pl_padded(job->size) : list_size(job);
    return needs_decoding(job) ? list_size(job) : 0;
}

static size_t count_that_fit(pl_sync_op op, const pl_chunk_job *jobs, size_t count) {
    const size_t room =
        op == PL_WRITE_RESULT ? PL_LIST_ROOM : PL_LIST_ROOM / 2; /* half is for `found` */
    size_t size = 0;
    for (size_t i = 0; i < count; i++)
        if ((size += input_size(op, &jobs[i])) > room)
            return i;
    return count;
}

static bool wants_list(const group *all, const pl_chunk_job *job) {
    const long long size = (long long)job->record.changed * (4 + job->layout.width);
    return all->op != PL_WRITE_RESULT && needs_decoding(job) &&
           (all->op == PL_LIST_CHANGES || atomic_fetch_sub(&all->sync->list_budget, size) >= size);
}

static bool stage_deltas(const group *all, pl_sync_worker *worker, size_t i) {
    pl_chunk_job *job = &all->jobs[i];
    pl_changes *changes = &worker->changes;
    if (!pl_decode_deltas(worker, job->pair->part, job->chunk, changes, &job->error))
        return false;
    const pl_gpu_list list = list_at(all->inputs[i], job);
    memcpy(list.indices, changes->ordinals, changes->count * sizeof *list.indices);
    for (size_t at = 0; at < changes->count; at++)
        pl_store_element(list.values, at, job->layout.width, (uint64_t)changes->deltas[at]);
    pl_gpu_deltas *entry = &all->deltas[i];
    *entry = (pl_gpu_deltas){{{pl_elements_of(job->pair->base, job)}, job->layout},
                             list_at(pl_device_address(all->gpu, all->inputs[i]), job),
                             .floor = changes->floor,
                             .writes = all->op == PL_WRITE_RESULT};
    if (all->found[i])
        entry->found = list_at(pl_device_address(all->gpu, all->found[i]), job);
    memcpy(entry->ends, changes->ends, sizeof entry->ends);
    return true;
}

static void stage_kept_list(const group *all, size_t i) {
    const pl_chunk_job *job = &all->jobs[i];
    const uint32_t count = job->record.changed;
    const pl_gpu_list list = list_at(all->inputs[i], job);
    memcpy(list.indices, kept_list(job)->places, count * sizeof *list.indices);
    memcpy(list.values, kept_list(job)->values, (size_t)count * job->layout.width);
    all->copies[i] =
        (pl_gpu_copy){pl_elements_of(job->pair->base, job),
                      list_at(pl_device_address(all->gpu, all->inputs[i]), job), count};
}

static bool stage_raw(const group *all, pl_sync_worker *worker, size_t i) {
    pl_chunk_job *job = &all->jobs[i];
    if (!pl_decode_raw(worker, job->pair->part, job->chunk, all->inputs[i], &job->error))
        return false;
    all->copies[i] = (pl_gpu_copy){pl_elements_of(job->pair->base, job),
                                   {pl_device_address(all->gpu, all->inputs[i])},
                                   (uint32_t)job->count};
    return true;
}

static bool hash_raw(pl_sync_worker *worker, pl_chunk_job *job) {
    if (!pl_decode_raw(worker, job->pair->part, job->chunk, worker->after, &job->error))
        return false;
    job->digest = pl_chunk_digest(worker->kernels, worker->after, job->size, job->chunk);
    return true;
}

static bool has_staged_deltas(const group *all, size_t i) {
    return all->deltas[i].list.values != NULL;
}

static void stage_job(void *context, pl_sync_worker *worker, size_t i) {
    const group *all = context;
    pl_chunk_job *job = &all->jobs[i];
    const bool is_raw = job->record.coding == PL_RAW;
    if (needs_decoding(job))
        job->malformed = !stage_deltas(all, worker, i);
    else if (all->op == PL_WRITE_RESULT && is_raw)
        job->malformed = !stage_raw(all, worker, i);
    else if (all->op == PL_WRITE_RESULT)
        stage_kept_list(all, i);
    else if (all->op == PL_CHECK && is_raw)
        job->malformed = !hash_raw(worker, job);
    if (all->op == PL_CHECK && job->pair->part->has_base && !has_staged_deltas(all, i))
        all->bases[i] = pl_elements_of(job->pair->base, job);
}

static bool keep_list(const group *all, size_t i) {
    const pl_chunk_job *job = &all->jobs[i];
    const size_t count = job->record.changed;
    const pl_gpu_list found = list_at(all->found[i], job);
    const pl_list *list = pl_make_list(job);
    if (!list)
        return false;
    memcpy(list->places, found.indices, count * sizeof *list->places);
    memcpy(list->values, found.values, count * job->layout.width);
    return true;
}

static void finish_job(void *context, pl_sync_worker *worker, size_t i) {
    (void)worker;
    const group *all = context;
    pl_chunk_job *job = &all->jobs[i];
    const pl_deltas_result *result = &all->results[i];
    const bool has_deltas = has_staged_deltas(all, i);
    job->malformed |= has_deltas && result->matched != job->record.changed;
    /* PL_CHECK's lists only save time, so it goes on without one. */
    if (all->found[i] && !job->malformed && !keep_list(all, i) && all->op == PL_LIST_CHANGES)
        pl_no_memory(&job->error);
    if (all->op == PL_CHECK) {
        job->base_digest = has_deltas ? result->digests[PL_OLD] : all->base_digests[i];
        if (job->record.coding != PL_RAW)
            job->digest = has_deltas ? result->digests[PL_NEW] : job->base_digest;
    } else if (job->malformed) {
        pl_malformed_record(job->pair->part, &job->error);
    }
}

static void run_group(group *all) {
    pl_sync_gpu *gpu = all->gpu;
    pl_stager stager = pl_start_staging(gpu);
    all->deltas = pl_stage_table(&stager, all->count, sizeof *all->deltas);
    all->bases = pl_stage_table(&stager, all->count, sizeof *all->bases);
    all->copies = pl_stage_table(&stager, all->count, sizeof *all->copies);
    uint8_t *inputs = stager.next;
    for (size_t i = 0; i < all->count; i++)
        all->inputs[i] = pl_stage_bytes(&stager, input_size(all->op, &all->jobs[i]));
    uint8_t *found = stager.next;
    for (size_t i = 0; i < all->count; i++)
        if (wants_list(all, &all->jobs[i]))
            all->found[i] = pl_stage_bytes(&stager, list_size(&all->jobs[i]));
    const size_t found_size = (size_t)(stager.next - found);

    pl_run_on_workers(all->sync, all->count, stage_job, all);
    pl_upload_staged(gpu, inputs, (size_t)(found - inputs));
    all->results = pl_launch_deltas(&stager, PL_ADD_DELTAS_KERNEL, all->deltas, all->count);
    all->base_digests = pl_launch_hash(&stager, all->bases, all->count);
    pl_launch_copies(gpu, PL_WRITE_ELEMENTS_KERNEL, all->copies, all->count);
    pl_download_staged(gpu, found, found_size);
    if (pl_wait_for_sync(gpu))
        pl_run_on_workers(all->sync, all->count, finish_job, all);
}

void pl_apply_on_gpu(pulse_sync *sync, pl_sync_op op, pl_chunk_job *jobs, size_t count) {
    pl_sync_gpu *gpu = sync->device;
    for (size_t first = 0; first < count && pl_healthy(&gpu->queue);) {
        group all = {sync, gpu, op, jobs + first, count_that_fit(op, jobs + first, count - first)};
        run_group(&all);
        first += all.count;
    }
}
