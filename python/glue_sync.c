#include "glue_sync.h"

#include "sync/chain.h"
#include "sync/follower.h"
#include "sync/snapshot.h"

pulse_status pulse_python_open_step(const char *directory, uint64_t step, pulse_patch **patch) {
    pl_error error = {0};
    pl_chain chain;
    pl_chain_step *found = pl_chain_list_near(&chain, directory, PL_LIST_LATEST, step, &error)
                               ? pl_chain_find(&chain, step, &error)
                               : NULL;
    *patch = found ? pl_step_open(&chain, found) : NULL;
    if (found && !*patch)
        error = chain.fault;
    pl_chain_free(&chain);
    return pl_report(&error);
}

int pulse_python_label(const pulse_patch *patch, size_t index) {
    return (int)patch->tensors[index]->label;
}

uint64_t pulse_python_prepared_layout(const pulse_follower *follower) {
    return follower->next_layout;
}

_Static_assert(sizeof(pl_history) == 6 * sizeof(uint64_t), "Python allocates it");

pulse_status pulse_python_publish(pulse_sync *sync, const char *directory,
                                  const pulse_tensor *snapshot, const pulse_tensor *next,
                                  size_t count, uint64_t step, const pulse_chain_config *config,
                                  void *history, pulse_sync_report *report) {
    pl_error error = {0};
    *report = (pulse_sync_report)PULSE_SYNC_REPORT_INIT;
    pl_publish_tensors(sync, directory, snapshot, next, count, step, config, report,
                       (pl_publisher){history}, &error);
    return pl_report(&error);
}

pulse_status pulse_python_restore(pulse_follower *follower) {
    follower->is_snapshot = true;
    return pulse_follower_prepare(follower, PULSE_ANY_STEP, NULL);
}

/* In an encoded run, this comes before each chunk's record. */
typedef struct encoded_chunk {
    uint64_t digest;
    uint64_t base_digest;
    uint64_t check;
    uint32_t size;
    uint32_t changed;
    uint64_t coding;
} encoded_chunk;

static bool append_chunk(void *end, const pl_chunk_job *job, pl_error *error) {
    (void)error;
    uint8_t **next = end;
    const pl_record *record = &job->record;
    const encoded_chunk chunk = {job->digest,  job->base_digest, record->check,
                                 record->size, record->changed,  record->coding};
    memcpy(*next, &chunk, sizeof chunk);
    memcpy(*next + sizeof chunk, job->bytes, record->size);
    *next += sizeof chunk + record->size;
    return true;
}

/* Extends a run backwards to its tensor's start, since digests depend on a chunk's number. The
 * chunks before the run are never read. */
static pl_part from_tensor_start(pl_part run, void *data, size_t first) {
    run.count += first * (PL_CHUNK_BYTES / pl_layout_of(run.dtype).width);
    run.data =
        (uint8_t *)((uintptr_t)data - first * PL_CHUNK_BYTES); // NOLINT(performance-no-int-to-ptr)
    return run;
}

pulse_status pulse_python_encode(pulse_sync *sync, const pulse_tensor *next, void *base,
                                 size_t first, void *out, uint64_t *results) {
    pl_error error = {0};
    pl_checkpoint run;
    if (pl_accept_tensors(sync, next, 1, "next", &run, &error)) {
        const pl_part after = from_tensor_start(*run.parts, next->data, first);
        const pl_part before = from_tensor_start(*run.parts, base, first);
        pl_pair pair = {&after, base ? &before : NULL, .first_chunk = first};
        uint8_t *end = out;
        pl_run_op(sync, out ? PL_DIFF : PL_DIGEST, &pair, 1, out ? append_chunk : NULL, &end,
                  &error);
        results[0] = out ? (uint64_t)(end - (uint8_t *)out) : 0;
        results[1] = pair.digest;
        results[2] = pair.base_digest;
    }
    pl_checkpoint_free(&run);
    return pl_report(&error);
}

/* The state of a back end that encodes nothing, and takes each record from a fetched run. */
typedef struct relay {
    pulse_python_fetch_run fetch;
    const pl_part *parts;
    pl_span run;
} relay;

static bool relay_job(pulse_sync *sync, pl_sync_op op, pl_chunk_job *job, size_t count,
                      pl_error *error) {
    relay *own = sync->device;
    const size_t tensor = (size_t)(job->pair->part - own->parts);
    if (op != PL_DIFF || count != 1)
        return pl_fail(error, PULSE_ERROR_STATE, "encoded runs can only be published");
    if (own->run.size == 0)
        own->run.data = own->fetch(!job->pair->base, tensor, job->chunk, &own->run.size);
    encoded_chunk chunk;
    pl_span record;
    if (!own->run.data || !pl_take_into(&own->run, &chunk, sizeof chunk) ||
        !pl_take(&own->run, chunk.size, &record))
        return pl_fail(error, PULSE_ERROR_ABORTED, "a rank did not send its share of %s",
                       pl_title_of(job->pair->part).text);
    job->digest = chunk.digest;
    job->base_digest = chunk.base_digest;
    job->record = (pl_record){.check = chunk.check,
                              .size = chunk.size,
                              .changed = chunk.changed,
                              .coding = (pl_record_coding)chunk.coding};
    job->bytes = (uint8_t *)record.data;
    return true;
}

static bool describe(const pulse_tensor *tensors, size_t count, const uint64_t *digests,
                     pl_checkpoint *weights, pl_error *error) {
    if (!pl_checkpoint_from(tensors, count, "tensors", weights, error))
        return false;
    for (size_t i = 0; i < count; i++)
        weights->parts[i].digest = digests[i];
    return weights->has_digests = true;
}

pulse_status pulse_python_publish_runs(const char *directory, const pulse_tensor *tensors,
                                       size_t count, const uint64_t *digests,
                                       const uint64_t *base_digests, pulse_python_fetch_run fetch,
                                       uint64_t step, const pulse_chain_config *config,
                                       void *history, pulse_sync_report *report) {
    pl_error error = {0};
    pl_checkpoint base = {0};
    pl_checkpoint next;
    if (describe(tensors, count, digests, &next, &error) &&
        (!base_digests || describe(tensors, count, base_digests, &base, &error))) {
        /* With batches of one job, a record is written before the next run is fetched. */
        pulse_sync sync = {.jobs = &(pl_chunk_job){0},
                           .batch = 1,
                           .backend = &(pl_sync_backend){.run = relay_job},
                           .device = &(relay){fetch, next.parts}};
        *report = (pulse_sync_report)PULSE_SYNC_REPORT_INIT;
        pl_publish(&sync, directory, base_digests ? &base : NULL, &next, step, config, report,
                   &(pl_publisher){history}, &error);
    }
    pl_checkpoint_free(&base);
    pl_checkpoint_free(&next);
    return pl_report(&error);
}
