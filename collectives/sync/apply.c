#include "sync/apply.h"

#include <stdlib.h>

#include "sync/worker.h"

enum {
    LIST_BUDGET_DIVISOR = 16 /* cached change lists may take the weights' size divided by this */
};

bool pl_check_writable(const pl_checkpoint *target, pl_error *error) {
    for (size_t i = 0; i < target->count; i++)
        if (target->parts[i].is_master)
            return pl_fail(error, PULSE_ERROR_ARGUMENT,
                           "%s is PULSE_F32_AS_BF16, which cannot be written; give a BF16 buffer",
                           pl_title_of(&target->parts[i]).text);
    return true;
}

static bool pair_tensors(pl_application *all, pl_error *error) {
    const pulse_status bad = PULSE_ERROR_MISMATCH;
    const pulse_patch *patch = all->patch;
    for (size_t i = 0; i < all->count; i++) {
        const pl_part *part = patch->tensors[i];
        const pl_part *buffer = pl_find_namesake(all->target, part);
        if (!buffer)
            return pl_fail(error, bad, "the patch has %s, and the list has not",
                           pl_title_of(part).text);
        if (!pl_find_match(all->target, part))
            return pl_fail(error, bad,
                           "%s has %zu elements of %s in the patch, and %zu of %s in the list",
                           pl_title_of(part).text, part->count, pl_dtype_name(part->dtype),
                           buffer->count, pl_dtype_name(buffer->dtype));
        all->pairs[i] =
            (pl_pair){part, buffer, .lists = all->lists + (part->records - patch->records)};
    }
    for (size_t i = 0; i < all->target->count && all->target->count > all->count; i++) {
        const pl_part *buffer = &all->target->parts[i];
        if (!pl_find_namesake(&patch->result, buffer) && !pl_removes(patch, buffer->name, false))
            return pl_fail(error, bad, "the list has %s, and the patch has not",
                           pl_title_of(buffer).text);
    }
    return true;
}

static int by_address(const void *left, const void *right) {
    const pl_part *a = ((const pl_pair *)left)->base;
    const pl_part *b = ((const pl_pair *)right)->base;
    if (a->data == b->data)
        return (a > b) - (a < b);
    return (uintptr_t)a->data > (uintptr_t)b->data ? 1 : -1;
}

/* Moves empty pairs, and all but one of each set of tied weights, to the end, so that each buffer
 * is written once. Fails if buffers overlap without being tied. */
static bool skip_tied_weights(pl_application *all, pl_error *error) {
    qsort(all->pairs, all->count, sizeof *all->pairs, by_address);
    size_t kept = 0;
    for (size_t i = 0; i < all->count; i++) {
        const pl_pair pair = all->pairs[i];
        const pl_pair *last = kept > 0 ? &all->pairs[kept - 1] : NULL;
        uintptr_t start = (uintptr_t)pair.base->data;
        if (pair.part->count == 0)
            continue;
        if (!last || start >= (uintptr_t)last->base->data + pl_part_bytes(last->base)) {
            all->pairs[i] = all->pairs[kept];
            all->pairs[kept++] = pair;
        } else if (start != (uintptr_t)last->base->data ||
                   pl_part_bytes(pair.base) != pl_part_bytes(last->base) ||
                   pair.part->digest != last->part->digest) {
            return pl_fail(error, PULSE_ERROR_ARGUMENT,
                           "%s and %s overlap, but are not the same in the patch",
                           pl_title_of(last->base).text, pl_title_of(pair.base).text);
        }
    }
    all->written = kept;
    return true;
}

/* True if every tensor that the patch adds, and so has no base, already holds its result. */
static bool added_tensors_match(pulse_sync *sync, const pl_application *all) {
    for (const pl_pair *pair = all->pairs; pair < all->pairs + all->count; pair++) {
        pl_pair own = {pair->base};
        if (!pair->part->has_base &&
            (!pl_run_op(sync, PL_DIGEST, &own, 1, NULL, NULL, &(pl_error){0}) ||
             own.digest != pair->part->digest))
            return false;
    }
    return true;
}

/* Turns the digests from PL_CHECK into an error, if any. A wrong base is reported first, because it
 * can make a good record look malformed. */
static bool check_digests(pulse_sync *sync, const pl_application *all, pl_error *error) {
    const pl_pair *end = all->pairs + all->count;
    const pl_part *wrong = NULL;
    bool repeated = true;
    for (const pl_pair *pair = all->pairs; pair < end; pair++) {
        if (!pair->part->has_base)
            continue;
        if (pair->base_digest != pair->part->base_digest && (!wrong || pair->part < wrong))
            wrong = pair->part;
        repeated &= pair->base_digest == pair->part->digest;
    }
    if (wrong)
        return repeated && added_tensors_match(sync, all)
                   ? pl_repeated(all->patch, error)
                   : pl_wrong_base(all->patch, wrong, "is not what the patch was made from", error);
    for (const pl_pair *pair = all->pairs; pair < end; pair++)
        if (pair->malformed || pair->digest != pair->part->digest)
            return pl_malformed_record(pair->part, error);
    return true;
}

bool pl_prepare(pulse_sync *sync, const pulse_patch *patch, pl_checkpoint *target,
                pl_application *application, pl_error *error) {
    size_t count = patch->tensor_count;
    *application = (pl_application){.patch = patch,
                                    .target = target,
                                    .pairs = calloc(count + 1, sizeof(pl_pair)),
                                    .count = count,
                                    .lists = calloc(patch->record_count + 1, sizeof(pl_list))};
    if (!application->pairs || !application->lists)
        return pl_no_memory(error);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += pl_part_bytes(patch->tensors[i]);
    size_t spent = (count + 1) * sizeof(pl_pair) + (patch->record_count + 1) * sizeof(pl_list);
    atomic_store(&sync->list_budget, (long long)(bytes / LIST_BUDGET_DIVISOR) - (long long)spent);
    return pair_tensors(application, error) && skip_tied_weights(application, error) &&
           pl_run_op(sync, PL_CHECK, application->pairs, count, NULL, NULL, error) &&
           check_digests(sync, application, error);
}

bool pl_commit(pulse_sync *sync, pl_application *application, pl_error *error) {
    pl_checkpoint *target = application->target;
    pl_error cause = {0};
    if (!pl_run_op(sync, PL_WRITE_RESULT, application->pairs, application->written, NULL, NULL,
                   &cause)) {
        target->has_digests = false;
        return pl_fail(error, PULSE_ERROR_INCOMPLETE,
                       "the weights are incomplete, and need an anchor: %s", cause.text);
    }
    for (size_t i = 0; i < application->count; i++)
        ((pl_part *)application->pairs[i].base)->digest = application->pairs[i].part->digest;
    return true;
}

typedef struct visitor {
    const pl_application *application;
    pl_sync_worker *worker; /* borrowed as scratch, since workers are idle between batches */
    pulse_changes_fn visit;
    void *context;
} visitor;

/* Scatters the chunk's new values into worker->before, frees their list, and returns their indices
 * in ascending order. */
static const uint32_t *sort_list(pl_sync_worker *worker, const pl_chunk_job *job) {
    pl_list *list = &job->pair->lists[job->chunk];
    size_t width = job->layout.width;
    size_t words = pl_ceil_div(job->count, PL_WORD);
    memset(worker->mask, 0, words * sizeof *worker->mask);
    for (size_t i = 0; i < job->record.changed; i++) {
        uint32_t place = list->places[i];
        worker->mask[place / 64] |= UINT64_C(1) << place % 64;
        pl_store_element(worker->before, place, width, pl_load_element(list->values, i, width));
    }
    free(list->places);
    free(list->packed);
    *list = (pl_list){0};
    worker->kernels->list_bits(worker->mask, words, worker->changes.ordinals);
    return worker->changes.ordinals;
}

static bool visit_chunk(void *context, const pl_chunk_job *job, pl_error *error) {
    const visitor *own = context;
    pl_sync_worker *worker = own->worker;
    size_t width = job->layout.width;
    const uint32_t *places = job->record.coding == PL_DELTAS ? sort_list(worker, job) : NULL;
    if (!places && !pl_decode_raw(worker, job->pair->part, job->chunk, worker->before, error))
        return pl_malformed_record(job->pair->part, error);
    size_t tensor = (size_t)(job->pair->base - own->application->target->parts);
    size_t total = places ? job->record.changed : job->count;
    for (size_t first = 0; first < total; first += PL_MOST_CHANGES) {
        size_t count = PL_MIN(total - first, PL_MOST_CHANGES);
        for (size_t i = 0; i < count; i++) {
            size_t place = places ? places[first + i] : first + i;
            worker->changes.deltas[i] = (int64_t)(job->chunk * (PL_CHUNK_BYTES / width) + place);
            pl_store_element(worker->after, i, width,
                             pl_load_element(worker->before, place, width));
        }
        if (own->visit(own->context, tensor, worker->changes.deltas, worker->after, count) != 0)
            return pl_fail(error, PULSE_ERROR_ABORTED, "the visitor stopped the walk, in %s",
                           pl_title_of(job->pair->part).text);
    }
    return true;
}

bool pl_visit(pulse_sync *sync, pl_application *application, pulse_changes_fn visit, void *context,
              pl_error *error) {
    visitor own = {application, sync->workers, visit, context};
    return pl_run_op(sync, PL_LIST_CHANGES, application->pairs, application->written, visit_chunk,
                     &own, error);
}

void pl_discard(pl_application *application) {
    for (size_t i = 0; application->lists && i < application->patch->record_count; i++) {
        free(application->lists[i].places);
        free(application->lists[i].packed);
    }
    free(application->lists);
    free(application->pairs);
    *application = (pl_application){0};
}

bool pl_apply(pulse_sync *sync, const pulse_patch *patch, pl_checkpoint *target, pl_error *error) {
    pl_application application;
    bool done = pl_prepare(sync, patch, target, &application, error) &&
                pl_commit(sync, &application, error);
    pl_discard(&application);
    return done;
}
