#include "sync/worker.h"

#include <stdlib.h>

typedef struct jobs {
    pulse_sync *sync;
    pl_worker_task task;
    void *context;
} jobs;

static void run_job(void *context, size_t index, int thread) {
    const jobs *all = context;
    all->task(all->context, &all->sync->workers[thread], index);
}

void pl_run_on_workers(pulse_sync *sync, size_t count, pl_worker_task task, void *context) {
    pl_pool_run(sync->pool, count, run_job, &(jobs){sync, task, context});
}

uint64_t pl_chunk_digest(const pl_kernels *kernels, const uint8_t *elements, size_t size,
                         size_t chunk) {
    uint64_t sum = 0;
    for (size_t at = 0; at < size; at += PL_BLOCK_BYTES) {
        uint64_t hash = kernels->hash(elements + at, PL_MIN(pl_padded(size - at), PL_BLOCK_BYTES));
        sum += pl_block_digest(kernels, hash, chunk, at / PL_BLOCK_BYTES);
    }
    return sum;
}

static void set_record(const pl_sync_worker *worker, pl_chunk_job *job, pl_record_coding coding,
                       size_t size) {
    job->record.coding = coding;
    job->record.size = (uint32_t)size;
    job->record.check = worker->kernels->hash(job->bytes, size);
}

bool pl_code_deltas(pl_sync_worker *worker, const pl_changes *changes, pl_chunk_job *job) {
    size_t size = pl_write_deltas(changes, worker->spare, job->bytes, job->size + 4);
    if (size > 0)
        set_record(worker, job, PL_DELTAS, size);
    /* If many elements changed, they may now be alike (all zero, say), and raw coding may be
     * smaller. */
    return size > 0 && (size < job->size / 16 || changes->count < job->count / 4);
}

void pl_code_raw(pl_sync_worker *worker, const uint8_t *elements, pl_chunk_job *job) {
    bool first = job->record.coding != PL_DELTAS;
    uint8_t *out = first ? job->bytes : worker->coded;
    size_t size = pl_write_raw(&worker->raw, elements, job->count, job->layout.width, out);
    if (!first && size >= job->record.size)
        return;
    if (!first)
        memcpy(job->bytes, out, size);
    set_record(worker, job, PL_RAW, size);
}

bool pl_decode_deltas(pl_sync_worker *worker, const pl_part *part, size_t chunk,
                      pl_changes *changes, pl_error *error) {
    const pl_record *record = &part->records[chunk];
    const uint8_t *bytes = pl_read_record(part, chunk, worker->coded, error);
    changes->count = record->changed;
    return bytes && pl_read_deltas((pl_span){bytes, record->size}, worker->spare, changes);
}

bool pl_decode_raw(pl_sync_worker *worker, const pl_part *part, size_t chunk, uint8_t *elements,
                   pl_error *error) {
    size_t size = pl_chunk_bytes(part, chunk);
    size_t width = pl_layout_of(part->dtype).width;
    const uint8_t *bytes = pl_read_record(part, chunk, worker->coded, error);
    memset(elements + size, 0, pl_padded(size) - size);
    return bytes && pl_read_raw(&worker->raw, (pl_span){bytes, part->records[chunk].size},
                                size / width, width, elements);
}

pl_list *pl_make_list(const pl_chunk_job *job) {
    pl_list *list = &job->pair->lists[job->chunk];
    size_t count = job->record.changed;
    list->places = malloc(count * (sizeof *list->places + job->layout.width) + 1);
    if (!list->places)
        return NULL;
    list->values = (uint8_t *)(list->places + count);
    return list;
}
