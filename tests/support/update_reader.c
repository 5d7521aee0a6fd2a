#include "support/update_reader.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "support/update_decoder.h"
#include "update/upkeep.h"

const model_layout golden_model = {.tensors = 5,
                                   .elements = 67879,
                                   .all = {{"w", 2, {3, 50}, 0},
                                           {"scale", 0, {0}, 150},
                                           {"none", 2, {0, 4}, 151},
                                           {"deep", 8, {2, 2, 2, 1, 2, 2, 2, 2}, 151},
                                           {"big", 2, {260, 260}, 279}}};

static void place_values(const decoded_shard *shard, float *values) {
    size_t t = 0;
    while (t < golden_model.tensors && strcmp(golden_model.all[t].name, shard->name) != 0)
        t++;
    if (!EXPECT_THAT(t < golden_model.tensors, "%s is not in the model", shard->name))
        return;
    for (size_t i = 0; i < shard->count; i++) {
        size_t at = golden_model.all[t].first;
        size_t rest = i;
        size_t stride = 1;
        for (int d = shard->ndim - 1; d >= 0; rest /= shard->shape[d], stride *= shard->whole[d--])
            at += (shard->offsets[d] + rest % shard->shape[d]) * stride;
        values[at] = shard->values[i];
    }
}

/* The tensors of the golden model that an update has yet to name, as bits. */
typedef struct visitor {
    unsigned unnamed;
    size_t elements;
} visitor;

/* Checks what pl_visit_update leaves to its caller, as pulse_apply would. */
static bool check_record(void *context, const char *name, const pl_block *block, pl_error *error) {
    visitor *self = context;
    size_t t = 0;
    while (t < golden_model.tensors && strcmp(golden_model.all[t].name, name) != 0)
        t++;
    if (!(self->unnamed >> t & 1))
        return pl_fail(error, PULSE_ERROR_MISMATCH, "an unknown tensor, or one named twice");
    self->unnamed &= ~(1U << t);
    self->elements += pl_block_count(block);
    pl_block wanted = {.ndim = PL_MAX(golden_model.all[t].ndim, 1), .whole = {1}};
    memcpy(wanted.whole, golden_model.all[t].shape,
           (size_t)golden_model.all[t].ndim * sizeof(size_t));
    return pl_same_whole(block, &wanted) || pl_fail(error, PULSE_ERROR_MISMATCH, "another shape");
}

/* Expects pl_visit_update to accept just what pulse_apply did. Returns the elements that it saw. */
static size_t visit_both_ways(const pl_kernels *kernels, pulse_update update, size_t tensors,
                              pulse_status applied) {
    visitor seen;
    for (int decodes = 0; decodes < 2; decodes++) {
        seen = (visitor){(1U << tensors) - 1};
        pl_error error = {0};
        bool valid = pl_visit_update(kernels, update, decodes, check_record, &seen, &error);
        EXPECT(valid == (error.status == PULSE_OK));
        EXPECT_THAT(applied == PULSE_OK ? valid : !(valid && decodes),
                    "apply gave %d, and a visit \"%s\"", applied, error.text);
        EXPECT(valid || error.status == applied || error.status == PULSE_ERROR_MISMATCH);
    }
    return seen.elements;
}

pulse_status read_both_ways(pulse_updater *updater, const trial_place *place, pulse_update update,
                            uint64_t seed, uint64_t *digest) {
    const size_t tensors = golden_model.tensors - (seed >= FIRST_QUICK_SEED);
    const size_t count =
        seed >= FIRST_QUICK_SEED ? golden_model.all[tensors].first : golden_model.elements;
    float *values = allocate(count, sizeof(float));
    float *momentum = allocate(count, sizeof(float));
    float *const arrays[STATE_ARRAYS] = {[THETA] = values, [MOMENTUM] = momentum};
    rank_view views[MOST_RANKS];
    const size_t ranks = 1 + seed % MOST_RANKS;
    cut_model(&(rng){seed}, &golden_model, (1U << tensors) - 1, views, ranks);

    /* From zeros, this step leaves the update's values in theta. */
    const pulse_step step = {.updates = &update, .count = 1, .sites = 1, .lr = -1};
    pulse_status status = PULSE_OK;
    for (size_t rank = 0; rank < ranks; rank++) {
        load_view(&views[rank], place, 0, arrays);
        pulse_status own = pulse_apply(updater, views[rank].shards, views[rank].count, &step, 1);
        EXPECT_THAT(rank == 0 || own == status, "the ranks' verdicts differ");
        status = own;
    }

    size_t visited = visit_both_ways(updater->kernels, update, tensors, status);

    /* An update of another model may be too large to decode densely. */
    if (status != PULSE_ERROR_MISMATCH) {
        decoded_update decoded;
        bool valid = decode_update(update, &decoded);
        EXPECT_STATUS(status, valid ? PULSE_OK : PULSE_ERROR_CORRUPT, "");
        for (size_t i = 0; valid && i < decoded.count; i++) {
            place_values(&decoded.shards[i], values);
            visited -= decoded.shards[i].count;
        }
        EXPECT(!valid || visited == 0);
        free_decoded(&decoded);
    }
    for (size_t i = 0; i < count; i++)
        momentum[i] = fabsf(values[i]) < 0x1p-120F ? 0 : values[i];
    for (size_t rank = 0; rank < ranks; rank++) {
        expect_view(&views[rank], place, 0, arrays, "a stored update");
        free_view(&views[rank]);
    }
    if (digest)
        *digest = XXH3_64bits(values, count * sizeof(float));
    free(values);
    free(momentum);
    return status;
}
