#include "update/host_select.h"

#include "allreduce/backend.h"
#include "allreduce/tensor_iter.h"
#include "kernels/sampling.h"

typedef struct chunk_totals {
    uint64_t entries;
    uint64_t fingerprint;
    double squares;
} chunk_totals;

typedef struct selection {
    pulse_updater *updater;
    const pl_shards *shards;
    const pl_rule *rule;
    pl_span *packets;
    chunk_totals *totals;
} selection;

static bool check_local(void *context, pl_update_worker *worker, size_t job) {
    const selection *self = context;
    const pl_piece piece = self->shards->pieces[job];
    const float *local = self->shards->tensors.items[piece.shard].arrays.input;
    if (self->updater->kernels->all_in_range(local + piece.first, piece.count))
        return true;
    size_t i = piece.first;
    while (i + 1 < piece.first + piece.count && pl_in_range(pl_element(local, i)))
        i++;
    return pl_blame_value(self->shards, piece.shard, "local", i, pl_element(local, i),
                          &worker->error);
}

/* Names the value that put the iterator's run out of range. */
static bool blame_run(const pl_shards *shards, const pl_tensor_iter *iter, pl_arrays arrays,
                      pl_error *error) {
    static const char *const names[] = {"theta", "residual", "(theta - local + residual)"};
    for (size_t i = 0; i < iter->words * PL_WORD; i++) {
        const float values[] = {pl_element(arrays.theta, i), pl_element(arrays.residual, i),
                                pl_form_s(PL_FORM_STEP, arrays, i)};
        if (pl_in_range(values[0]) && pl_in_range(values[2]))
            continue;
        size_t culprit = !pl_in_range(values[0]) ? 0 : !pl_in_range(values[1]) ? 1 : 2;
        return pl_blame_value(shards, iter->tensor, names[culprit], iter->offset + i,
                              values[culprit], error);
    }
    return pl_fail(error, PULSE_ERROR_RANGE, "tensor \"%.160s\" was written during the call",
                   shards->places[iter->tensor].name);
}

/* Takes the entries of the iterator's run out of its buffers, and appends them to the worker's. */
static bool select_run(const selection *self, const pl_tensor_iter *iter, pl_update_worker *worker,
                       chunk_totals *totals) {
    static float zeros[PL_BLOCK_WORDS * PL_WORD];
    _Alignas(64) float unused[2][PL_BLOCK_WORDS * PL_WORD];
    pl_arrays arrays = iter->arrays;
    bool writes = self->shards->written && arrays.residual;
    if (!arrays.residual)
        arrays.residual = zeros;
    pl_withdrawal out = {.local = writes ? arrays.input : unused[0],
                         .residual = writes ? arrays.residual : unused[1],
                         .mask = worker->mask + iter->word,
                         .values = worker->values + totals->entries};
    if (!self->updater->kernels->withdraw(self->rule, arrays, iter->words,
                                          self->rule->first_counter + (uint32_t)iter->offset, &out))
        return blame_run(self->shards, iter, arrays, &worker->error);
    totals->entries = (size_t)(out.values - worker->values);
    totals->squares += out.squares;
    if (writes && iter->staged) {
        const pl_tensor *tensor = &self->shards->tensors.items[iter->tensor];
        size_t size = (tensor->count - iter->offset) * sizeof(float);
        memcpy(tensor->arrays.input + iter->offset, arrays.input, size);
        memcpy(tensor->arrays.residual + iter->offset, arrays.residual, size);
    }
    return true;
}

/* Hashes a block of theta, as a round does. One that spans several runs is first assembled. */
static uint64_t hash_block(const selection *self, pl_range words) {
    const pl_kernels *kernels = self->updater->kernels;
    _Alignas(64) float block[PL_BLOCK_WORDS * PL_WORD];
    const float *theta = block;
    pl_tensor_iter iter;
    pl_tensor_iter_start(&iter, &self->shards->tensors, words, PL_USES_THETA);
    while (pl_tensor_iter_next(&iter, PL_BLOCK_WORDS)) {
        if (iter.words == words.count)
            theta = iter.arrays.theta;
        else
            memcpy(block + iter.word * PL_WORD, iter.arrays.theta,
                   iter.words * PL_WORD * sizeof(float));
    }
    return pl_hash_pair(kernels, kernels->hash(theta, words.count * PL_WORD * sizeof(float)),
                        words.first);
}

static bool encode_chunk(const selection *self, pl_update_worker *worker, size_t words,
                         pl_sparse entries, pl_span *packet) {
    pulse_updater *updater = self->updater;
    if (!pl_encode(&worker->codec, PL_CODING_PACKED, &(pl_chunk){.words = words}, entries,
                   (pl_storage){&worker->packet, &updater->workspace}, packet, &worker->error))
        return false;
    if (packet->size == 0)
        return true;
    void *kept = pl_arena_take(&updater->arena, packet->size, &updater->workspace, &worker->error);
    if (kept)
        packet->data = memcpy(kept, packet->data, packet->size);
    return kept != NULL;
}

static bool select_chunk(void *context, pl_update_worker *worker, size_t chunk) {
    const selection *self = context;
    size_t first = chunk * PL_CHUNK_WORDS;
    size_t words = PL_MIN(pl_shards_words(self->shards) - first, PL_CHUNK_WORDS);
    chunk_totals totals = {0};
    pl_tensor_iter iter;
    pl_tensor_iter_start(&iter, &self->shards->tensors, (pl_range){first, words},
                         ~(unsigned)PL_USES_MOMENTUM);
    while (pl_tensor_iter_next(&iter, PL_BLOCK_WORDS - (iter.word + iter.words) % PL_BLOCK_WORDS)) {
        if (!select_run(self, &iter, worker, &totals))
            return false;
        size_t end = iter.word + iter.words;
        size_t block = iter.word - iter.word % PL_BLOCK_WORDS;
        if (end % PL_BLOCK_WORDS == 0 || end == words)
            totals.fingerprint += hash_block(self, (pl_range){first + block, end - block});
    }
    self->totals[chunk] = totals;
    const pl_sparse entries = {worker->mask, worker->values, totals.entries};
    return encode_chunk(self, worker, words, entries, &self->packets[chunk]);
}

static uint64_t sample_momentum(const pl_tensors *tensors) {
    uint64_t sum = 0;
    for (const pl_tensor *t = tensors->items; t < tensors->items + tensors->count; t++)
        for (size_t run = 0; t->arrays.output && run < t->count; run += pl_sample_stride(t->count))
            for (size_t i = run; i < PL_MIN(run + PL_SAMPLE_RUN, t->count); i++)
                sum += pl_sample_hash(t->first + i, pl_bits(pl_element(t->arrays.output, i)));
    return sum;
}

bool pl_select_on_host(pulse_updater *updater, const pl_shards *shards, const pl_rule *rule,
                       pl_selected *selected, pl_error *error) {
    size_t chunks = pl_ceil_div(shards->tensors.extent, PL_CHUNK_ELEMENTS);
    selection self = {
        updater, shards, rule, selected->packets,
        pl_arena_take(&updater->arena, chunks * sizeof(chunk_totals), &updater->workspace, error)};
    if (!self.totals ||
        !pl_run_update_jobs(updater, shards->piece_count, check_local, &self, error) ||
        !pl_run_update_jobs(updater, chunks, select_chunk, &self, error))
        return false;
    selected->fingerprint = sample_momentum(&shards->tensors);
    for (size_t chunk = 0; chunk < chunks; chunk++) {
        selected->entries += self.totals[chunk].entries;
        selected->fingerprint += self.totals[chunk].fingerprint;
        selected->squares += self.totals[chunk].squares;
    }
    return true;
}
