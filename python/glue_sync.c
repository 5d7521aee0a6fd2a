#include "glue_sync.h"

#include "sync/follower.h"
#include "sync/notes.h"
#include "sync/publish.h"

uint64_t pulse_python_follower_layout(const pulse_follower *follower) {
    return follower->next_layout;
}

pulse_status pulse_python_restore_stripes(pulse_follower *follower) {
    follower->is_snapshot = true;
    return pulse_follower_prepare(follower, PULSE_ANY_STEP, NULL);
}

/* In an encoded stripe, this comes before each chunk's record. */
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

/* Extends a stripe backwards to its tensor's start, since digests depend on a chunk's number. The
 * chunks before the stripe are never read. */
static pl_part from_tensor_start(pl_part stripe, void *data, size_t first) {
    stripe.count += first * (PL_CHUNK_BYTES / pl_layout_of(stripe.dtype).width);
    stripe.data =
        (uint8_t *)((uintptr_t)data - first * PL_CHUNK_BYTES); // NOLINT(performance-no-int-to-ptr)
    return stripe;
}

pulse_status pulse_python_encode_stripe(pulse_sync *sync, const pulse_tensor *next, void *base,
                                        size_t first, void *out, size_t *size) {
    pl_error error = {0};
    pl_checkpoint stripe;
    if (pl_accept_tensors(sync, next, 1, "next", &stripe, &error)) {
        const pl_part after = from_tensor_start(*stripe.parts, next->data, first);
        const pl_part before = from_tensor_start(*stripe.parts, base, first);
        pl_pair pair = {&after, base ? &before : NULL, .first_chunk = first};
        uint8_t *end = out;
        pl_run_op(sync, PL_DIFF, &pair, 1, append_chunk, &end, &error);
        *size = (size_t)(end - (uint8_t *)out);
    }
    pl_checkpoint_free(&stripe);
    return pl_report(&error);
}

/* The state of a back end that encodes nothing, and takes each record from a fetched stripe. */
typedef struct relay {
    pulse_python_fetch_stripe fetch;
    const pl_part *parts;
    pl_span stripe;
} relay;

static bool relay_job(pulse_sync *sync, pl_sync_op op, pl_chunk_job *job, size_t count,
                      pl_error *error) {
    relay *own = sync->device;
    const size_t tensor = (size_t)(job->pair->part - own->parts);
    if (op > PL_DIFF || count != 1)
        return pl_fail(error, PULSE_ERROR_STATE, "encoded stripes can only be published");
    if (own->stripe.size == 0)
        own->stripe.data =
            own->fetch(op == PL_DIFF && !job->pair->base, tensor, job->chunk, &own->stripe.size);
    encoded_chunk chunk;
    pl_span record;
    if (!own->stripe.data || !pl_take_into(&own->stripe, &chunk, sizeof chunk) ||
        !pl_take(&own->stripe, chunk.size, &record))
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

pulse_status pulse_python_publish_stripes(pulse_sync *sync, const char *directory,
                                          const pulse_tensor *tensors, size_t count, int has_base,
                                          pulse_python_fetch_stripe fetch, uint64_t step,
                                          const pulse_chain_config *config,
                                          pulse_sync_report *report) {
    pl_error error = {0};
    pl_checkpoint base = {0};
    pl_checkpoint next;
    if (pl_checkpoint_from(tensors, count, "tensors", &next, &error) &&
        pl_checkpoint_from(tensors, count, "tensors", &base, &error)) {
        /* With batches of one job, a record is written before the next stripe is fetched. */
        pulse_sync relayed = {.jobs = &(pl_chunk_job){0},
                              .batch = 1,
                              .backend = &(pl_sync_backend){.run = relay_job},
                              .device = &(relay){fetch, next.parts},
                              .histories = sync->histories};
        *report = (pulse_sync_report)PULSE_SYNC_REPORT_INIT;
        pl_publish(&relayed, directory, has_base ? &base : NULL, &next, step, config, report, NULL,
                   &error);
        sync->histories = relayed.histories;
    }
    pl_checkpoint_free(&base);
    pl_checkpoint_free(&next);
    return pl_report(&error);
}

pulse_status pulse_python_publish_files(pulse_sync *sync, const char *directory,
                                        const pulse_tensor *files, size_t count) {
    pl_error error = {0};
    pl_checkpoint checkpoint = {0};
    if (pl_accept_tensors(sync, files, count, "files", &checkpoint, &error))
        pl_write_side_files(sync, directory, &checkpoint, &error);
    pl_checkpoint_free(&checkpoint);
    return pl_report(&error);
}

pulse_status pulse_python_read_note(const char *directory, uint64_t step, uint64_t *training_step) {
    pl_error error = {0};
    pl_chain chain = {0};
    pl_note note;
    const bool is_read =
        pl_locate(directory, &chain.location, &error) && pl_read_note(&chain, step, &note);
    *training_step = is_read ? note.training_step : PULSE_ANY_STEP;
    return pl_report(&error);
}

pulse_status pulse_python_write_note(const char *directory, uint64_t step, uint64_t training_step,
                                     uint64_t *earlier) {
    pl_error error = {0};
    pl_write_note(directory, step, training_step, earlier, &error);
    return pl_report(&error);
}
