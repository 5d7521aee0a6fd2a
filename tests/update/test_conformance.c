/* Select and apply give the bits of the definition, and of the fused step. */
#include <criterion/criterion.h>
#include <fenv.h>

#include "kernels/kernels.h"
#include "support/team.h"
#include "support/update_trial.h"

static void check_isa(const char *isa) {
    const char *why;
    if (!pl_kernels_find(isa, &why))
        cr_skip_test("%s: %s", isa, why);
    cr_assert(updates_match_definition(isa, 104));
}

Test(definition, scalar) {
    check_isa("scalar");
}

Test(definition, avx2) {
    check_isa("avx2");
}

Test(definition, avx512) {
    check_isa("avx512");
}

Test(definition, neon) {
    check_isa("neon");
}

Test(definition, blocks_far_into_a_huge_tensor) {
    const size_t far = (size_t)1 << 40;
    const size_t whole[] = {2 * far, 1000};
    const size_t shape[] = {2, 3};
    float theta[6] = {0};
    float momentum[6] = {0};
    float local[6] = {1, 2, 3, 4, 5, 6};
    pulse_shard shard = {"w", theta, local, momentum, NULL, 2, shape, (size_t[]){far, 997}, whole};
    pulse_updater *updater;
    pulse_selection selection;
    cr_assert(EXPECT_OK(pulse_updater_create(1, &updater)) &&
              EXPECT_OK(pulse_select(updater, &shard, 1, NULL, &selection)));
    shard.offsets = (size_t[]){far + 1, 996};
    const pulse_step step = {.updates = &selection.update, .count = 1, .sites = 1, .lr = 1};
    cr_assert(EXPECT_OK(pulse_apply(updater, &shard, 1, &step, 1)));
    const float wanted[6] = {0, 4, 5, 0, 0, 0};
    cr_assert_arr_eq(theta, wanted, sizeof theta);
    pulse_updater_destroy(updater);
}

enum {
    TENSORS = 6,
    MOST_MEMBERS = 5
};

static const size_t counts[TENSORS] = {70001, 1, 0, 64, 130, 66000};
static const char *const names[TENSORS] = {"a", "b", "c", "d", "e", "f"};

typedef struct comparison {
    data_kind data;
    pulse_update updates[MOST_MEMBERS];
    uint64_t fingerprints[MOST_MEMBERS];
} comparison;

/* Gives both lists the same contents, in buffers of their own. */
static void make_lists(data_kind data, pulse_shard *shards, pulse_outer_step_tensor *fused) {
    rng shared = {7};
    for (size_t t = 0; t < TENSORS; t++) {
        size_t n = counts[t];
        float *ours = allocate(8 * n + 1, sizeof(float));
        float *theirs = ours + 4 * n;
        shards[t] =
            (pulse_shard){names[t], ours, ours + n, ours + 2 * n, ours + 3 * n, 1, counts + t};
        fused[t] = (pulse_outer_step_tensor){.theta = theirs,
                                             .local = theirs + n,
                                             .momentum = theirs + 2 * n,
                                             .residual = theirs + 3 * n,
                                             .count = n};
        for (size_t i = 0; i < n; i++)
            ours[i] = theirs[i] = random_weight(&shared, data);
    }
}

/* The halves run in other floating-point modes, which must make no difference. */
static void take_both_halves(member *self, pulse_updater *updater, const pulse_shard *shards) {
    comparison *shared = self->context;
    pulse_config config = PULSE_CONFIG_INIT;
    EXPECT_OK(pulse_comm_get_config(self->comm, &config));
    const pulse_rule rule = {sizeof rule, config.mantissa_bits, config.gate_scale, config.dither,
                             (uint32_t)self->rank};
    fesetround(FE_UPWARD);
    pulse_selection selection = {0};
    EXPECT_OK(pulse_select(updater, shards, TENSORS, &rule, &selection));
    shared->updates[self->rank] = selection.update;
    shared->fingerprints[self->rank] = selection.fingerprint;
    team_barrier(self);
    const pulse_step step = {shared->updates,
                             (size_t)self->ranks,
                             NULL,
                             (size_t)self->ranks,
                             0.7F,
                             0.9F,
                             (size_t)self->rank,
                             1};
    EXPECT_OK(pulse_apply(updater, shards, TENSORS, &step, 1));
    EXPECT(fegetround() == FE_UPWARD);
    fesetround(FE_TONEAREST);
    EXPECT(shared->fingerprints[0] == selection.fingerprint);
    team_barrier(self);
}

static void compare_with_fused(member *self) {
    const comparison *shared = self->context;
    pulse_shard shards[TENSORS];
    pulse_outer_step_tensor fused[TENSORS];
    make_lists(shared->data, shards, fused);
    pulse_updater *updater;
    EXPECT_OK(pulse_updater_create(1 + self->rank, &updater));
    rng own = {100 + (uint64_t)self->rank};
    for (int round = 0; round < 2; round++) {
        for (size_t t = 0; t < TENSORS; t++)
            for (size_t i = 0; i < counts[t]; i++)
                shards[t].local[i] = fused[t].local[i] =
                    random_local(&own, shared->data, fused[t].theta[i]);
        EXPECT_OK(pulse_outer_step_list(fused, TENSORS, 0.7F, 0.9F, self->comm));
        take_both_halves(self, updater, shards);
        for (size_t t = 0; t < TENSORS; t++)
            EXPECT_THAT(!memcmp((void *)shards[t].theta, (void *)fused[t].theta, 16 * counts[t]),
                        "data %d, round %d: tensor %zu differs", (int)shared->data, round, t);
    }
    pulse_updater_destroy(updater);
    for (size_t t = 0; t < TENSORS; t++)
        free(shards[t].theta);
}

Test(fused_step, has_the_same_bits) {
    for (int i = 0; i < 3 * DATA_KINDS; i++) {
        pulse_config config = PULSE_CONFIG_INIT;
        if (i % 3 == 1)
            config.dither = i % 2 ? 1 : 0.125F;
        if (i % 3 == 2) {
            config.mantissa_bits = i - 2;
            config.gate_scale = 2.5F;
        }
        cr_assert(run_team((team){.ranks = 1 + i % MOST_MEMBERS,
                                  .body = compare_with_fused,
                                  .context = &(comparison){(data_kind)(i / 3)},
                                  .config = &config}));
    }
}
