/* add_residual and digest work on one piece in each job. Select is in host_select.c, and apply and
 * rebase are in host_steps.c. */
#include "update/host_backend.h"

#include "base/range.h"
#include "update/host_select.h"
#include "update/host_steps.h"
#include "update/upkeep.h"

typedef struct pass {
    const pl_kernels *kernels;
    const pl_shards *shards;
    const pl_shards *sources;
    const char *what;
    uint64_t *digests;
} pass;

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
                                                  .apply = pl_apply_steps_on_host,
                                                  .rebase = pl_rebase_on_host,
                                                  .add_residual = add_residual,
                                                  .digest = digest,
                                                  .copy = copy};
