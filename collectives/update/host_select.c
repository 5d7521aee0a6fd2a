#include "update/host_select.h"

#include "allreduce/fingerprint.h"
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
    static const char *const names[] = {"local", "theta", "residual", "(theta - local + residual)"};
    for (size_t i = 0; i < iter->words * PL_WORD; i++) {
        const float local = pl_element(arrays.input, i);
        const float theta = pl_element(arrays.theta, i);
        const float residual = arrays.residual ? pl_element(arrays.residual, i) : 0;
        const float values[] = {local, theta, residual, (theta - local) + residual};
        if (pl_in_range(local) && pl_in_range(theta) && pl_in_range(values[3]))
            continue;
        size_t culprit = 0;
        while (culprit < 3 && pl_in_range(values[culprit]))
            culprit++;
        return pl_blame_value(shards, iter->tensor, names[culprit], iter->offset + i,
                              values[culprit], error);
    }
    return pl_fail(error, PULSE_ERROR_RANGE, "tensor \"%.160s\" was written during the call",
                   shards->places[iter->tensor].name);
}

/* Takes the entries of the iterator's run out of its buffers, and appends them to the worker's. */
static bool select_run(const selection *self, const pl_tensor_iter *iter, pl_update_worker *worker,
                       chunk_totals *totals, uint64_t *theta_hash) {
    _Alignas(64) float unused[2][PL_BLOCK_WORDS * PL_WORD];
    pl_arrays arrays = iter->arrays;
    bool writes = self->shards->written && arrays.residual;
    pl_withdrawal out = {.local = writes ? arrays.input : unused[0],
                         .residual = writes ? arrays.residual : unused[1],
                         .mask = worker->mask + iter->word,
                         .values = worker->values + totals->entries,
                         .theta_hash = theta_hash};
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
    pl_theta_block block;
    while (pl_next_run_in_block(&iter)) {
        if (!select_run(self, &iter, worker, &totals, pl_hash_of_run(&block, &iter)))
            return false;
        totals.fingerprint += pl_fingerprint_run(self->updater->kernels, &block, &iter);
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

static bool is_lean(const pl_tensors *tensors) {
    for (const pl_tensor *t = tensors->items; t < tensors->items + tensors->count; t++)
        if (t->count > 0 && t->arrays.residual)
            return false;
    return true;
}

bool pl_select_on_host(pulse_updater *updater, const pl_shards *shards, const pl_rule *rule,
                       pl_selected *selected, pl_error *error) {
    size_t chunks = pl_ceil_div(shards->tensors.extent, PL_CHUNK_ELEMENTS);
    selection self = {
        updater, shards, rule, selected->packets,
        pl_arena_take(&updater->arena, chunks * sizeof(chunk_totals), &updater->workspace, error)};
    /* Bad local weights must be found before anything is written. A lean select writes nothing, so
     * it finds them on the way. */
    if (!self.totals ||
        (!is_lean(&shards->tensors) &&
         !pl_run_update_jobs(updater, shards->piece_count, check_local, &self, error)) ||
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
