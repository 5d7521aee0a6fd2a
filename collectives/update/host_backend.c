/* Apply, rebase, add_residual and digest work on one piece in each job. Select is in host_select.c.
 */
#include "update/host_backend.h"

#include "base/range.h"
#include "update/host_select.h"
#include "update/upkeep.h"

enum {
    TILE = 2048 /* elements that take all their steps together, while they are in cache */
};

typedef struct pass {
    const pl_kernels *kernels;
    const pl_shards *shards;
    const pl_shards *sources;
    const pl_routed *routed;
    float scale;
    const char *what;
    uint64_t *digests;
} pass;

static pl_arrays arrays_at(const pl_shards *shards, size_t shard, size_t first) {
    pl_arrays arrays = shards->tensors.items[shard].arrays;
    for (unsigned array = 0; array < PL_ARRAYS; array++)
        if (arrays.all[array])
            arrays.all[array] += first;
    return arrays;
}

/* Consumes a list's entries in the tile that starts at `first`, and adds them to `sums`. They are
 * added unscaled to `own` too, unless that is NULL. */
static inline void add_entries(pl_entry_list *list, size_t first, float *sums, float *own) {
    const uint16_t *places = list->places;
    const float *values = list->values;
    const float scale = list->scale;
    size_t i = 0;
    for (; i < list->count && places[i] < first + TILE; i++) {
        sums[places[i] - first] += scale * values[i];
        if (own)
            own[places[i] - first] += values[i];
    }
    list->places += i;
    list->values += i;
    list->count -= i;
}

static bool apply_piece(void *context, pl_update_worker *worker, size_t job) {
    (void)worker;
    const pass *self = context;
    const pl_routed *routed = self->routed;
    const pl_piece piece = self->shards->pieces[job];
    const bool *takes = routed->takes + piece.shard * routed->step_count;
    _Alignas(64) float sums[TILE] = {0};
    _Alignas(64) float own[TILE] = {0};
    for (size_t first = 0; first < piece.count; first += TILE) {
        const pl_arrays arrays = arrays_at(self->shards, piece.shard, piece.first + first);
        pl_entry_list *list = routed->lists[job];
        for (size_t index = 0; index < routed->step_count; index++) {
            if (!takes[index])
                continue;
            for (; list && list->step == index; list = list->next) {
                if (list->is_own && arrays.input)
                    add_entries(list, first, sums, own);
                else
                    add_entries(list, first, sums, NULL);
            }
            const pulse_step *step = &routed->steps[index];
            const pl_rule rule = {.divisor = (float)step->sites, .lr = step->lr, .mu = step->mu};
            self->kernels->take_step(&rule, arrays, PL_MIN(piece.count - first, TILE), sums, own);
        }
    }
    return true;
}

static bool apply(pulse_updater *updater, const pl_shards *shards, const pl_routed *routed,
                  pl_error *error) {
    pass self = {.kernels = updater->kernels, .shards = shards, .routed = routed};
    return pl_run_update_jobs(updater, shards->piece_count, apply_piece, &self, error);
}

static bool rebase_piece(void *context, pl_update_worker *worker, size_t job) {
    (void)worker;
    const pass *self = context;
    const pl_piece piece = self->shards->pieces[job];
    const float scale = self->scale;
    for (size_t first = 0; first < piece.count; first += TILE) {
        float taken[TILE] = {0};
        for (pl_entry_list *list = self->routed->lists[job]; list; list = list->next)
            add_entries(list, first, taken, NULL);
        const pl_arrays arrays = arrays_at(self->shards, piece.shard, piece.first + first);
        const float *onto = arrays_at(self->sources, piece.shard, piece.first + first).theta;
        for (size_t i = 0; i < PL_MIN(piece.count - first, TILE); i++) {
            float progress = (pl_element(arrays.theta, i) - taken[i]) - pl_element(arrays.input, i);
            pl_store32(arrays.input + i, pl_bits(pl_element(onto, i) - scale * progress));
        }
    }
    return true;
}

static bool rebase(pulse_updater *updater, const pl_shards *shards, const pl_shards *onto,
                   float scale, const pl_routed *taken, pl_error *error) {
    pass self = {.shards = shards, .sources = onto, .routed = taken, .scale = scale};
    return pl_run_update_jobs(updater, shards->piece_count, rebase_piece, &self, error);
}

static float joint_residual(const float *residual, pl_arrays departed, size_t i) {
    float unsent = departed.residual ? pl_element(departed.residual, i) : 0;
    if (departed.input)
        unsent = (pl_element(departed.theta, i) - pl_element(departed.input, i)) + unsent;
    return pl_element(residual, i) + unsent;
}

static bool check_joint_residual(void *context, pl_update_worker *worker, size_t job) {
    const pass *self = context;
    const pl_piece piece = self->shards->pieces[job];
    const float *residual = self->shards->tensors.items[piece.shard].arrays.residual;
    const pl_arrays departed = self->sources->tensors.items[piece.shard].arrays;
    for (size_t i = piece.first; residual && i < piece.first + piece.count; i++)
        if (!pl_in_range(joint_residual(residual, departed, i)))
            return pl_blame_value(self->shards, piece.shard, self->what, i,
                                  joint_residual(residual, departed, i), &worker->error);
    return true;
}

static bool store_joint_residual(void *context, pl_update_worker *worker, size_t job) {
    (void)worker;
    const pass *self = context;
    const pl_piece piece = self->shards->pieces[job];
    float *residual = self->shards->tensors.items[piece.shard].arrays.residual;
    const pl_arrays departed = self->sources->tensors.items[piece.shard].arrays;
    for (size_t i = piece.first; residual && i < piece.first + piece.count; i++)
        pl_store32(residual + i, pl_bits(joint_residual(residual, departed, i)));
    return true;
}

static bool add_residual(pulse_updater *updater, const pl_shards *shards, const pl_shards *departed,
                         const char *what, pl_error *error) {
    pass self = {.shards = shards, .sources = departed, .what = what};
    return pl_run_update_jobs(updater, shards->piece_count, check_joint_residual, &self, error) &&
           pl_run_update_jobs(updater, shards->piece_count, store_joint_residual, &self, error);
}

/* Digests a range of a block's elements. `data` is the block's first. */
static uint64_t digest_range(const pl_kernels *kernels, const pl_block *block, const uint8_t *data,
                             size_t width, pl_range range) {
    pl_block whole = {.ndim = block->ndim};
    memcpy(whole.whole, block->whole, sizeof whole.whole);
    memcpy(whole.shape, block->whole, sizeof whole.shape);
    uint64_t sum = 0;
    for (size_t i = range.first, end = i + range.count, count; i < end; i += count) {
        const pl_stretch stretch = pl_find_stretch(block, i, &whole);
        count = PL_MIN(stretch.count, end - i);
        sum += kernels->digest(data + i * width, count, width, stretch.target);
    }
    return sum;
}

uint64_t pl_digest_block(const pl_kernels *kernels, const pl_block *block, const void *data,
                         size_t width) {
    return digest_range(kernels, block, data, width, (pl_range){0, pl_block_count(block)});
}

static bool digest_piece(void *context, pl_update_worker *worker, size_t job) {
    (void)worker;
    const pass *self = context;
    const pl_piece piece = self->shards->pieces[job];
    const void *theta = self->shards->tensors.items[piece.shard].arrays.theta;
    uint64_t sum = digest_range(self->kernels, &self->shards->places[piece.shard].block, theta,
                                sizeof(float), (pl_range){piece.first, piece.count});
    __atomic_fetch_add(&self->digests[piece.shard], sum, __ATOMIC_RELAXED);
    return true;
}

static bool digest(pulse_updater *updater, const pl_shards *shards, uint64_t *digests,
                   pl_error *error) {
    pass self = {.kernels = updater->kernels, .shards = shards, .digests = digests};
    return pl_run_update_jobs(updater, shards->piece_count, digest_piece, &self, error);
}

static bool copy(pulse_updater *updater, float *to, const float *from, size_t count,
                 pl_error *error) {
    (void)updater;
    (void)error;
    memcpy((void *)to, (const void *)from, count * sizeof(float));
    return true;
}

const pl_update_backend pl_host_update_backend = {.select = pl_select_on_host,
                                                  .apply = apply,
                                                  .rebase = rebase,
                                                  .add_residual = add_residual,
                                                  .digest = digest,
                                                  .copy = copy};
