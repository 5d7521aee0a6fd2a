#include "sync/patch_write.h"

#include <stdlib.h>
#include <xxhash.h>
#include <zstd.h>

#include "sync/patch_index.h"

typedef struct diff_state {
    pl_store *out;
    pl_pair *pairs;     /* the result's parts, and then the base's that have no match */
    pl_part *described; /* the result's parts, as the index describes them */
    pl_record *records;
    size_t record_count;
    pl_removal *removals;
    size_t removal_count;
} diff_state;

static bool append(void *context, const pl_chunk_job *job, pl_error *error) {
    diff_state *all = context;
    pl_record *record = &all->records[all->record_count++];
    *record = job->record;
    record->digest_change = job->digest - job->base_digest;
    return pl_store_append(all->out, job->bytes, job->record.size, error);
}

static void find_removals(diff_state *all, const pl_checkpoint *base, const pl_checkpoint *next) {
    for (size_t i = 0; i < base->count; i++)
        if (base->parts[i].dtype != PL_NO_TENSOR && !pl_find_namesake(next, &base->parts[i]))
            all->removals[all->removal_count++] = (pl_removal){base->parts[i].name, false};
    for (size_t i = 1; i < base->file_count; i++)
        if (!pl_has_file(next, base->files[i].path))
            all->removals[all->removal_count++] = (pl_removal){base->files[i].path, true};
}

static bool code_parts(pulse_sync *sync, diff_state *all, pl_checkpoint *base, pl_checkpoint *next,
                       pl_error *error) {
    pl_pair *unmatched = all->pairs + next->count;
    size_t unmatched_count = 0;
    for (size_t i = 0; i < next->count; i++)
        all->pairs[i] = (pl_pair){&next->parts[i], pl_find_match(base, &next->parts[i])};
    for (size_t i = 0; i < base->count && !base->has_digests; i++)
        if (!pl_find_match(next, &base->parts[i]) || !pl_find_match(base, &base->parts[i]))
            unmatched[unmatched_count++].part = &base->parts[i];
    if (!pl_run_op(sync, PL_DIFF, all->pairs, next->count, append, all, error) ||
        !pl_run_op(sync, PL_DIGEST, unmatched, unmatched_count, NULL, NULL, error))
        return false;

    for (size_t i = 0; i < unmatched_count; i++)
        ((pl_part *)unmatched[i].part)->digest = unmatched[i].digest;
    const pl_record *records = all->records;
    for (size_t i = 0; i < next->count; i++) {
        const pl_pair *pair = &all->pairs[i];
        if (pair->part->file && !pl_store_is_unchanged(pair->part->file, error))
            return false;
        next->parts[i].digest = pair->digest;
        if (pair->base)
            ((pl_part *)pair->base)->digest = pair->base_digest;
        pl_part *described = &all->described[i];
        *described = next->parts[i];
        described->records = records;
        described->has_base = pair->base != NULL;
        described->base_digest = pair->base_digest;
        records += pl_chunk_count(described);
    }
    base->has_digests = next->has_digests = true;
    return true;
}

bool pl_finish_patch(pl_store *out, pl_header *header, const pl_checkpoint *result,
                     const pl_removal *removals, size_t removal_count, pl_error *error) {
    pl_store index = {0};
    bool done = pl_write_index(&index, result, removals, removal_count, error);
    size_t room = ZSTD_compressBound(index.size);
    void *packed = done ? malloc(room) : NULL;
    size_t size = packed ? ZSTD_compress(packed, room, index.data, index.size, 3) : 0;
    done = done && ((packed && !ZSTD_isError(size)) || pl_no_memory(error)) &&
           pl_store_append(out, packed, size, error);
    if (done) {
        memcpy(header->magic, PL_MAGIC, sizeof PL_MAGIC);
        header->version = PL_FORMAT_VERSION;
        header->size = out->size;
        header->index_size = size;
        header->index_check = XXH3_64bits(packed, size);
        header->check = pl_header_check(header);
    }
    free(packed);
    pl_store_close(&index);
    return done && pl_store_write(out, 0, header, sizeof *header, error);
}

bool pl_diff(pulse_sync *sync, pl_checkpoint *base, pl_checkpoint *next, pl_header *header,
             pl_store *out, pl_error *error) {
    pl_checkpoint nothing = {0};
    *header = (pl_header){.flags = base ? 0 : PL_IS_ANCHOR,
                          .base_step = base ? header->base_step : 0,
                          .step = header->step};
    base = base ? base : &nothing;
    size_t chunks = 0;
    for (size_t i = 0; i < next->count; i++)
        chunks += pl_chunk_count(&next->parts[i]);
    diff_state all = {.out = out,
                      .pairs = calloc(next->count + base->count + 1, sizeof(pl_pair)),
                      .described = calloc(next->count + 1, sizeof(pl_part)),
                      .records = calloc(chunks + 1, sizeof(pl_record)),
                      .removals = calloc(base->count + base->file_count + 1, sizeof(pl_removal))};
    bool done = false;
    if (!all.pairs || !all.described || !all.records || !all.removals) {
        pl_no_memory(error);
    } else if (pl_store_append(out, header, sizeof *header, error) &&
               code_parts(sync, &all, base, next, error)) {
        const pl_checkpoint result = {all.described, next->count, next->files, next->file_count};
        find_removals(&all, base, next);
        header->base_digest = pl_weights_digest(base);
        header->digest = pl_weights_digest(next);
        done = pl_finish_patch(out, header, &result, all.removals, all.removal_count, error);
    }
    free(all.pairs);
    free(all.described);
    free(all.records);
    free(all.removals);
    return done;
}

pulse_patch *pl_make_patch(pulse_sync *sync, pl_checkpoint *base, pl_checkpoint *next,
                           pl_header header, pl_error *error) {
    pl_store out = {0};
    if (pl_diff(sync, base, next, &header, &out, error))
        return pl_patch_from(out, error);
    pl_store_close(&out);
    return NULL;
}
