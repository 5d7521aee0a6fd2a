#include "support/upkeep_trial.h"

#include <math.h>
#include <stdlib.h>

#include "update/upkeep.h"

/* One element's share of a digest, written from the specification alone. */
static uint64_t defined_digest(uint64_t index, uint64_t bits) {
    const uint64_t start = bits + (index + 1) * 11400714819323198485U;
    uint32_t low = (uint32_t)start;
    uint32_t high = (uint32_t)(start >> 32);
    for (int round = 0; round < 4; round++) {
        const uint64_t product = (uint64_t)low * 3518319154U;
        const uint32_t next_low = high ^ (uint32_t)(product >> 32);
        high = low ^ (uint32_t)product;
        low = next_low;
    }
    return (uint64_t)high << 32 | low;
}

bool digests_match_definition(const pl_kernels *kernels) {
    rng random = {1};
    uint8_t data[2 * 8 * 200 + 8];
    for (size_t i = 0; i < sizeof data; i++)
        data[i] = (uint8_t)random_bits(&random);
    for (size_t width = 1; width <= 8; width *= 2) {
        for (size_t columns = 0; columns <= 200; columns++) {
            const size_t row = random_below(&random, (size_t)1 << 44);
            const pl_block block = {2, {row + 2, 300}, {row, 77}, {2, columns}};
            const uint8_t *start = data + columns % 8;
            uint64_t wanted = 0;
            for (size_t i = 0; i < 2 * columns; i++) {
                uint64_t bits = 0;
                memcpy(&bits, start + i * width, width);
                wanted += defined_digest((row + i / columns) * 300 + 77 + i % columns, bits);
            }
            if (!EXPECT_THAT(pl_digest_block(kernels, &block, start, width) == wanted,
                             "the digest of %zu columns of %zu bytes is wrong", columns, width))
                return false;
        }
    }
    return true;
}

static void check_digests(pulse_updater *updater, const model_layout *model, const rank_view *view,
                          const float *theta) {
    uint64_t digests[MOST_TENSORS];
    memset(digests, 0xFF, sizeof digests);
    pl_error error = {0};
    EXPECT_THAT(pl_digest_shards(updater, view->shards, view->count, digests, &error), "%s",
                error.text);
    for (size_t at = 0; at < view->count; at++) {
        size_t t = 0;
        while (strcmp(model->all[t].name, view->shards[at].name) != 0)
            t++;
        uint64_t wanted = 0;
        for (size_t i = 0; i < view->blocks[at].count; i++) {
            const size_t index = view->blocks[at].indices[i];
            wanted += defined_digest(index - model->all[t].first, pl_bits(theta[index]));
        }
        EXPECT_THAT(digests[at] == wanted, "the digest of %s is wrong", view->shards[at].name);
    }
}

/* Copies each shard's theta to its momentum, by way of ordinary host memory. */
static void copy_theta(pulse_updater *updater, const rank_view *view, float *const *arrays) {
    for (size_t at = 0; at < view->count; at++) {
        const size_t count = view->blocks[at].count;
        float *between = allocate(count + 1, sizeof(float));
        pl_error error = {0};
        EXPECT_THAT(pl_copy_floats(updater, between, view->shards[at].theta, count, &error) &&
                        pl_copy_floats(updater, view->shards[at].momentum, between, count, &error),
                    "%s", error.text);
        EXPECT(between[count] == 0);
        for (const size_t *i = view->blocks[at].indices; i < view->blocks[at].indices + count; i++)
            arrays[MOMENTUM][*i] = arrays[THETA][*i];
        free(between);
    }
}

/* Settles a view in which some shards lack a residual, or local weights. */
static void settle(pulse_updater *updater, rng *random, const rank_view *view,
                   float *const *arrays) {
    pulse_shard shards[MOST_TENSORS];
    for (size_t at = 0; at < view->count; at++) {
        shards[at] = view->shards[at];
        if (random_below(random, 4) == 0)
            shards[at].residual = NULL;
        if (random_below(random, 6) == 0)
            shards[at].local = NULL;
        for (size_t k = 0; shards[at].local && k < view->blocks[at].count; k++) {
            const size_t i = view->blocks[at].indices[k];
            if (shards[at].residual)
                arrays[RESIDUAL][i] += (arrays[THETA][i] - arrays[LOCAL][i]) + 0.0F;
            arrays[LOCAL][i] = arrays[THETA][i];
        }
    }
    pl_error error = {0};
    EXPECT_THAT(pl_settle_shards(updater, shards, view->count, &error), "%s", error.text);
}

/* Spoils the view's very last local weight for one call, which must change nothing. */
static void refuse_to_settle(pulse_updater *updater, const trial_place *place,
                             const rank_view *view) {
    size_t at = view->count;
    while (at > 0 && view->blocks[at - 1].count == 0)
        at--;
    if (at-- == 0)
        return;
    float *last = view->shards[at].local + view->blocks[at].count - 1;
    float good;
    place->copy(&good, last, sizeof good);
    place->copy(last, &(float){NAN}, sizeof good);
    pl_error error = {0};
    EXPECT(!pl_settle_shards(updater, view->shards, view->count, &error));
    EXPECT_THAT(error.status == PULSE_ERROR_RANGE && strstr(error.text, view->shards[at].name) &&
                    strstr(error.text, "unsent work"),
                "%s", error.text);
    place->copy(last, &good, sizeof good);
}

void run_upkeep_trial(pulse_updater *updater, const trial_place *place, uint64_t seed,
                      size_t most_elements) {
    rng random = {seed};
    const data_kind kind = (data_kind)(seed % DATA_KINDS);
    const model_layout model = random_layout(&random, most_elements);
    float *arrays[STATE_ARRAYS];
    for (int array = 0; array < STATE_ARRAYS; array++)
        arrays[array] = allocate(model.elements + 1, sizeof(float));
    for (size_t i = 0; i < model.elements; i++) {
        arrays[THETA][i] = random_weight(&random, kind);
        arrays[LOCAL][i] = random_local(&random, kind, arrays[THETA][i]);
        arrays[RESIDUAL][i] = random_weight(&random, kind);
    }
    rank_view views[MOST_RANKS];
    const size_t ranks = 1 + random_below(&random, MOST_RANKS);
    cut_model(&random, &model, (1U << model.tensors) - 1, views, ranks);
    for (rank_view *view = views; view < views + ranks; view++) {
        const size_t misalign = random_below(&random, 4) * place->alignment;
        load_view(view, place, misalign, arrays);
        check_digests(updater, &model, view, arrays[THETA]);
        copy_theta(updater, view, arrays);
        refuse_to_settle(updater, place, view);
        settle(updater, &random, view, arrays);
        expect_view(view, place, misalign, arrays, "upkeep");
        free_view(view);
    }
    for (int array = 0; array < STATE_ARRAYS; array++)
        free(arrays[array]);
}
