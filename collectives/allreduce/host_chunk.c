#include "allreduce/host_chunk.h"

#include "allreduce/fingerprint.h"

/* A chunk, and the worker's scratch for it. */
typedef struct job {
    const pl_host_round *host;
    const pl_round_spec *spec;
    pl_worker *worker;
    size_t index;
    pl_range words;
    pl_range shard; /* this rank's shard of the chunk's window */
    pl_chunk_result *result;
    pl_chunk chunk;
    pl_sparse scratch;
    uint64_t *any; /* scratch for the union of all ranks' masks */
} job;

static void *reserve(const job *work, pl_buffer *buffer, size_t size) {
    return pl_buffer_reserve(buffer, size, work->host->workspace, &work->worker->error);
}

/* Allocates memory that lasts until commit. */
static void *arena_alloc(const job *work, size_t size) {
    return pl_arena_take(work->host->arena, size, work->host->workspace, &work->worker->error);
}

static size_t values_size(size_t count) {
    return (count + PL_SLACK) * sizeof(float);
}

static size_t mask_size(const job *work) {
    return work->words.count * sizeof(uint64_t);
}

static pl_buffer *slot(const job *work, size_t which) {
    size_t place = work->index % work->spec->plan.window_chunks;
    return work->host->slots + place * PL_CHUNK_SLOTS + which;
}

/* Lists the runs of theta that make up the chunk, for the codec. Words that the iterator staged are
 * copied into the same buffer, after the list. */
static bool find_theta(job *work) {
    const pl_tensors *tensors = &work->spec->tensors;
    if (tensors->form == PL_FORM_LOSSLESS || work->spec->rule.dither)
        return true;
    size_t ends = 1 + pl_tensor_at(tensors, (work->words.first + work->words.count) * PL_WORD) -
                  pl_tensor_at(tensors, work->words.first * PL_WORD);
    size_t most_staged = PL_MIN(ends, work->words.count);
    size_t most_runs = PL_MIN(2 * ends, work->words.count);
    pl_theta_run *runs = reserve(work, &work->worker->runs,
                                 most_runs * sizeof *runs + most_staged * PL_WORD * sizeof(float));
    if (!runs)
        return false;
    work->chunk.runs = runs;
    float *copies = (float *)(runs + most_runs);
    pl_tensor_iter iter;
    pl_tensor_iter_start(&iter, tensors, work->words, 1U << PL_THETA);
    while (pl_tensor_iter_next(&iter, PL_CHUNK_WORDS)) {
        const float *theta = iter.arrays.theta;
        if (iter.staged) {
            theta = memcpy(copies, theta, PL_WORD * sizeof(float));
            copies += PL_WORD;
        }
        runs[work->chunk.run_count++] = (pl_theta_run){theta, iter.words};
    }
    return true;
}

static bool open_job(const pl_host_round *host, pl_worker *worker, size_t index, job *work) {
    const pl_round_spec *spec = host->spec;
    const pl_plan *plan = &spec->plan;
    size_t window = index / plan->window_chunks;
    pl_range words = pl_chunk_words(plan, index);
    *work = (job){.host = host,
                  .spec = spec,
                  .worker = worker,
                  .index = index,
                  .words = words,
                  .shard = pl_shard(plan, window, plan->rank),
                  .result = host->results + index,
                  .chunk = {.words = words.count,
                            .gate_scale = spec->rule.gate_scale,
                            .quanta = host->results[index].quanta}};
    size_t most = pl_chunk_words(plan, 0).count;
    work->any =
        reserve(work, &worker->sparse, 2 * most * sizeof(uint64_t) + values_size(most * PL_WORD));
    if (!work->any)
        return false;
    work->scratch =
        (pl_sparse){.mask = work->any + most, .values = (float *)(work->any + 2 * most)};
    return find_theta(work);
}

static bool encode(job *work, pl_sparse entries, pl_buffer *storage, pl_span *packet) {
    if (work->spec->plan.ranks == 1)
        return true;
    pl_coding coding = pl_coding_of(work->host->effort, work->index);
    bool encoded =
        pl_encode(&work->worker->codec, coding, &work->chunk, entries,
                  (pl_storage){storage, work->host->in_flight}, packet, &work->worker->error);
    pl_record_time(work->worker, (pl_phase)(PL_ENCODE + coding));
    return encoded;
}

static bool decode(job *work, pl_span packet, int sender, pl_sparse *entries) {
    pl_error cause = {0};
    return pl_decode(&work->worker->codec, &work->chunk, packet, entries, &cause) ||
           pl_blame_packet(work->spec->plan.rank, sender, &cause, &work->worker->error);
}

static bool make_room_for_sums(job *work, size_t count) {
    pl_sparse *sums = &work->result->sums;
    sums->mask = arena_alloc(work, mask_size(work) + values_size(count));
    if (!sums->mask)
        return false;
    sums->values = (float *)(sums->mask + work->words.count);
    return true;
}

static bool decode_sums(job *work, pl_span packet, int sender) {
    return make_room_for_sums(work, pl_packet_capacity(&work->chunk, packet)) &&
           decode(work, packet, sender, &work->result->sums);
}

static bool select_entries(job *work, pl_sparse *entries) {
    const pl_round_spec *spec = work->spec;
    const pl_kernels *kernels = spec->kernels;
    bool in_range = true;
    const bool compares_theta = spec->rule.form != PL_FORM_LOSSLESS && spec->plan.ranks > 1;
    pl_theta_block block;
    pl_tensor_iter iter;
    pl_tensor_iter_start(&iter, &spec->tensors, work->words, ~(1U << PL_OUTPUT));
    while (pl_next_run_in_block(&iter)) {
        uint64_t *mask = entries->mask + iter.word;
        float *values = entries->values + entries->count;
        uint64_t *hash = compares_theta ? pl_hash_of_run(&block, &iter) : NULL;
        if (spec->rule.dither)
            entries->count +=
                kernels->dither(&spec->rule, iter.arrays, iter.words,
                                spec->rule.first_counter + (uint32_t)iter.offset,
                                work->result->quanta + iter.word, mask, values, &in_range, hash);
        else
            entries->count +=
                kernels->gate(&spec->rule, iter.arrays, iter.words, mask, values, &in_range, hash);
        if (compares_theta)
            work->worker->fingerprint += pl_fingerprint_run(kernels, &block, &iter);
    }
    return in_range || pl_blame_range(&spec->tensors, work->words.first * PL_WORD, spec->plan.rank,
                                      &work->worker->error);
}

/* Keeps this rank's values, if adding up or commit will need them. */
static bool keep_values(job *work, pl_sparse entries, bool ours) {
    pl_chunk_result *result = work->result;
    size_t size = values_size(entries.count);
    float *kept;
    if (work->spec->rule.dither)
        kept = result->sent = arena_alloc(work, size);
    else if (ours && !work->spec->rule.add_own)
        kept = pl_buffer_reserve(&result->own_values, size, work->host->in_flight,
                                 &work->worker->error);
    else
        return true;
    if (kept)
        memcpy(kept, entries.values, entries.count * sizeof(float));
    return kept != NULL;
}

bool pl_select_chunk(const pl_host_round *host, pl_worker *worker, size_t chunk) {
    const pl_round_spec *spec = host->spec;
    job work;
    if (!open_job(host, worker, chunk, &work))
        return false;
    pl_chunk_result *result = work.result;
    result->own = arena_alloc(&work, mask_size(&work) + (spec->rule.dither ? work.words.count : 0));
    if (!result->own)
        return false;
    if (spec->rule.dither)
        work.chunk.quanta = result->quanta = (uint8_t *)(result->own + work.words.count);
    pl_sparse entries = {.mask = result->own, .values = work.scratch.values};
    bool ours = pl_contains(work.shard, chunk);
    if (!select_entries(&work, &entries) || !keep_values(&work, entries, ours))
        return false;
    worker->selected += entries.count;
    pl_record_time(worker, PL_SELECT);
    if (ours && spec->plan.algorithm->has_owners)
        return true;
    return encode(&work, entries, slot(&work, PL_ENTRIES_SLOT),
                  &host->packets->entries_out[chunk % spec->plan.window_chunks]);
}

static void or_mask(uint64_t *restrict any, const uint64_t *restrict mask, size_t words) {
    for (size_t word = 0; word < words; word++)
        any[word] |= mask[word];
}

static size_t count_union(job *work) {
    size_t count = work->spec->kernels->popcount(work->any, work->words.count);
    work->worker->in_union += count;
    return count;
}

/* Adds up a chunk for at most two ranks. The sum of two floats does not depend on their order, so
 * the other rank's entries serve as the sums, and commit adds this rank's. */
static bool add_up_pair(job *work, const pl_span *packets) {
    const pl_plan *plan = &work->spec->plan;
    int other = 1 - plan->rank;
    if (!decode_sums(work, plan->ranks == 2 ? packets[other] : (pl_span){0}, other))
        return false;
    or_mask(work->any, work->result->sums.mask, work->words.count);
    count_union(work);
    return true;
}

static bool add_up_in_order(job *work, const pl_span *packets) {
    const pl_plan *plan = &work->spec->plan;
    const pl_kernels *kernels = work->spec->kernels;
    size_t words = work->words.count;
    size_t most = pl_chunk_words(plan, 0).count;
    float *dense = reserve(work, &work->worker->dense, most * PL_WORD * sizeof *dense);
    if (!dense)
        return false;
    memset(dense, 0, words * PL_WORD * sizeof *dense);
    for (int rank = 0; rank < plan->ranks; rank++) {
        if (rank == plan->rank) {
            pl_chunk_result *result = work->result;
            kernels->accumulate(dense, words, result->own,
                                result->sent ? result->sent : result->own_values.data);
            pl_buffer_release(&result->own_values, work->host->in_flight);
            continue;
        }
        if (!decode(work, packets[rank], rank, &work->scratch))
            return false;
        kernels->accumulate(dense, words, work->scratch.mask, work->scratch.values);
        or_mask(work->any, work->scratch.mask, words);
    }
    if (!make_room_for_sums(work, count_union(work)))
        return false;
    pl_sparse *sums = &work->result->sums;
    sums->count = pl_compact(kernels, dense, words, sums->mask, sums->values);
    return true;
}

bool pl_add_up_chunk(const pl_host_round *host, pl_worker *worker, size_t chunk) {
    const pl_round_spec *spec = host->spec;
    job work;
    if (!open_job(host, worker, chunk, &work))
        return false;
    size_t place = chunk - work.shard.first;
    const pl_span *packets = host->packets->entries_in + place * (size_t)spec->plan.ranks;
    memcpy(work.any, work.result->own, mask_size(&work));
    if (!(spec->rule.add_own ? add_up_pair : add_up_in_order)(&work, packets))
        return false;
    pl_record_time(worker, PL_DECODE);
    return !spec->plan.algorithm->has_owners ||
           encode(&work, work.result->sums, slot(&work, PL_SUMS_SLOT),
                  &host->packets->sums_out[place]);
}

bool pl_collect_chunk(const pl_host_round *host, pl_worker *worker, size_t chunk) {
    const pl_round_spec *spec = host->spec;
    job work;
    if (!open_job(host, worker, chunk, &work))
        return false;
    if (pl_contains(work.shard, chunk))
        return true;
    size_t place = chunk % spec->plan.window_chunks;
    bool decoded =
        decode_sums(&work, host->packets->sums_in[place], (int)(place / work.shard.count));
    pl_record_time(worker, PL_DECODE);
    return decoded;
}

void pl_commit_chunk(const pl_host_round *host, size_t chunk) {
    const pl_round_spec *spec = host->spec;
    pl_chunk_result *result = host->results + chunk;
    const float *sums = result->sums.values;
    const float *sent = result->sent;
    bool reads_output = pl_is_step(spec->rule.form);
    pl_tensor_iter iter;
    pl_tensor_iter_start(&iter, &spec->tensors, pl_chunk_words(&spec->plan, chunk),
                         reads_output ? ~0U : ~(1U << PL_OUTPUT));
    while (pl_tensor_iter_next(&iter, PL_CHUNK_WORDS)) {
        pl_rule rule = spec->rule;
        rule.stream = rule.stream && !iter.staged;
        sums += spec->kernels->commit(&rule, iter.arrays, iter.words, result->own + iter.word, sent,
                                      result->sums.mask + iter.word, sums, &result->squares);
        if (sent)
            sent += spec->kernels->popcount(result->own + iter.word, iter.words);
        pl_tensor_iter_write_back(&iter);
    }
}
