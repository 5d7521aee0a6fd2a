/* What the dithered rule promises beyond its bits, which the trials check. */
#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "support/definition.h"
#include "support/team.h"
#include "support/trainer.h"

static bool run_dithered(team plan, float dither) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.codec = PULSE_CODEC_SMALL;
    config.dither = dither;
    plan.config = &config;
    return run_team(plan);
}

/* Every element moves by the same fraction of a quantum, which plain rounding would not send. The
 * mean of n elements on R ranks then has a standard deviation of at most 1 / sqrt(4nR) quanta. */
static void move_in_step(member *self) {
    static const float fractions[] = {0.003F, -0.01F, 0.1F, -0.4F, 0.5F, 2.3F};
    const float quantum = 0x1p-7F;
    trainer t = make_trainer(self->rank, 1 << 18, DATA_STILL);
    for (size_t f = 0; f < sizeof fractions / sizeof *fractions; f++) {
        for (size_t i = 0; i < t.count; i++) {
            t.theta[i] = 1.5F;
            t.grad[i] = fractions[f] * quantum;
            t.residual[i] = 0;
        }
        double total = 0;
        for (int round = 1; round <= 4; round++) {
            EXPECT_OK(pulse_allreduce(t.grad, t.out, t.theta, t.residual, t.count, PULSE_MEAN,
                                      self->comm));
            for (size_t i = 0; i < t.count; i++)
                total += t.out[i] / quantum / (double)t.count;
            double wanted = (double)round * fractions[f];
            double rest = wanted - floor(wanted);
            double deviation = sqrt(rest * (1 - rest) / (double)t.count / self->ranks);
            EXPECT_THAT(fabs(total - wanted) <= 4 * deviation + 1e-6, "%g quanta arrived of %g",
                        total, wanted);
        }
    }
    free_trainer(&t);
}

Test(dither, it_is_unbiased_from_the_first_round_on) {
    cr_assert(run_dithered((team){.ranks = 1, .body = move_in_step}, 1));
    cr_assert(run_dithered((team){.ranks = 3, .body = move_in_step}, 1));
}

/* The sum over rounds of what arrived, plus the residual, is the sum of the updates, but for the
 * rounding of two operations in each round. */
static void wander(member *self) {
    enum {
        ROUNDS = 200
    };
    float dither = *(float *)self->context;
    trainer t = make_trainer(self->rank, 5001, DATA_TRAINING);
    float *quanta = allocate(t.count, sizeof *quanta);
    double *owed = allocate(t.count, sizeof *owed);
    define_quanta(t.theta, t.count, dither, quanta);
    memset(t.residual, 0, t.count * sizeof *t.residual);
    rng random = {1};
    size_t too_large = 0;
    for (int round = 0; round < ROUNDS; round++) {
        for (size_t i = 0; i < t.count; i++)
            t.grad[i] = ldexpf(quanta[i] * random_normal(&random), 1 - (int)(i % 8));
        EXPECT_OK(
            pulse_allreduce(t.grad, t.out, t.theta, t.residual, t.count, PULSE_SUM, self->comm));
        for (size_t i = 0; i < t.count; i++) {
            too_large += fabsf(t.residual[i]) >= quanta[i];
            owed[i] += (double)t.grad[i] - t.out[i];
        }
    }
    size_t lost = 0;
    for (size_t i = 0; i < t.count; i++)
        lost += fabs(owed[i] - t.residual[i]) > ROUNDS * 0x1p-22 * quanta[i];
    EXPECT_THAT(too_large == 0 && lost == 0, "%zu too large, %zu lost", too_large, lost);
    free(quanta);
    free(owed);
    free_trainer(&t);
}

Test(dither, the_residual_stays_under_one_quantum_and_holds_all_that_is_owed) {
    for (int exponent = -8; exponent <= 8; exponent += 4) {
        float dither = ldexpf(1, exponent);
        cr_assert(run_dithered((team){.ranks = 1, .body = wander, .context = &dither}, dither));
    }
}

/* As LoRA's B starts: the quantum is then so small that every update is sent whole. */
static void start_from_zero(member *self) {
    trainer t = make_trainer(0, 10000, DATA_TRAINING);
    memset(t.theta, 0, t.count * sizeof *t.theta);
    memset(t.residual, 0, t.count * sizeof *t.residual);
    EXPECT_OK(pulse_allreduce(t.grad, t.out, t.theta, t.residual, t.count, PULSE_MEAN, self->comm));
    size_t whole = 0;
    for (size_t i = 0; i < t.count; i++)
        whole += t.out[i] == t.grad[i] && t.residual[i] == 0;
    EXPECT(whole == t.count);
    EXPECT(stats_of(self->comm).bytes_sent < t.count * sizeof(float) + 1000);
    free_trainer(&t);
}

Test(dither, weights_of_zero_send_their_floats) {
    cr_assert(run_dithered((team){.ranks = 2, .body = start_from_zero}, 1));
}

/* The weights of each quarter of a block, and the power of two at the block's size. */
static const struct {
    float quarters[4];
    float size;
} blocks[] = {
    {{1, 1.9F, 1, 1}, 1},
    {{1, 2, 3, 2}, 2},
    {{8, 0.125F, 0.125F, 0.125F}, 0.25F},
    {{0.125F, -8, 4, 4}, 0.25F},
    {{4, 4, -0.125F, 8}, 0.25F},
    {{0.125F, 0.125F, 0.125F, 1024}, 16},
    {{1, 1, 1, 0}, 0x1p-6F},
    {{0x1p-96F, 0, 0, 0}, 0x1p-100F},
    {{0x1p-130F, 0x1p-130F, 0x1p-130F, 0x1p-130F}, 0x1p-100F},
    {{1, 1, 1, 1}, 0x1p-6F}, /* the tensor ends before this block's last quarter */
};

/* An update of half a quantum is sent as a whole one, or not at all. */
static void reveal_quanta(member *self) {
    bool sent[sizeof blocks / sizeof *blocks] = {false};
    trainer t = make_trainer(0, sizeof blocks / sizeof *blocks * 64 - 16, DATA_STILL);
    for (size_t place = 0; place < 16; place++) {
        for (size_t i = 0; i < t.count; i++) {
            t.theta[i] = i % 16 == place ? blocks[i / 64].quarters[i % 64 / 16] : 0;
            t.grad[i] = blocks[i / 64].size * 0x1p-8F;
            t.residual[i] = 0;
        }
        EXPECT_OK(
            pulse_allreduce(t.grad, t.out, t.theta, t.residual, t.count, PULSE_SUM, self->comm));
        for (size_t i = 0; i < t.count; i++) {
            EXPECT_THAT(fabsf(t.residual[i]) == t.grad[i], "block %zu left %a", i / 64,
                        t.residual[i]);
            sent[i / 64] |= t.out[i] != 0;
        }
    }
    for (size_t block = 0; block < sizeof blocks / sizeof *blocks; block++)
        EXPECT_THAT(sent[block], "block %zu sent nothing", block);
    free_trainer(&t);
}

Test(dither, an_outlier_does_not_make_its_block_coarse) {
    cr_assert(run_dithered((team){.ranks = 1, .body = reveal_quanta}, 1));
}

static void refuse_with_the_gates_settings(member *self) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.dither = 2;
    config.mantissa_bits = 7;
    EXPECT_STATUS(pulse_comm_set_config(self->comm, &config), PULSE_ERROR_ARGUMENT,
                  "dither is 2 and mantissa_bits is 7");
    config.mantissa_bits = 23;
    config.gate_scale = 4;
    EXPECT_STATUS(pulse_comm_set_config(self->comm, &config), PULSE_ERROR_ARGUMENT,
                  "dither is 2 and gate_scale is 4");
    expect_next_round_works(self->comm);
}

Test(dither, it_is_refused_together_with_the_gates_settings) {
    cr_assert(run_team((team){.ranks = 2, .body = refuse_with_the_gates_settings}));
}

/* The entropy of a sign and of whether an element is an entry. */
static double entropy_bytes(double entries, double elements) {
    double p = entries / elements;
    return (entries - elements * (p * log2(p) + (1 - p) * log2(1 - p))) / 8;
}

/* The standard workload, from one tile that is repeated. */
static void count_bytes(member *self) {
    enum {
        COUNT = 32 << 20,
        TILE = 1 << 20
    };
    size_t count = *(size_t *)self->context;
    trainer tile = make_trainer(self->rank, TILE, DATA_TRAINING);
    float *grad = allocate(COUNT, sizeof *grad);
    float *residual = allocate(COUNT, sizeof *residual);
    float *theta = allocate(COUNT, sizeof *theta);
    for (size_t at = 0; at < COUNT; at += TILE) {
        memcpy(theta + at, tile.theta, TILE * sizeof *theta);
        memcpy(grad + at, tile.grad, TILE * sizeof *grad);
    }
    pulse_allreduce_tensor *tensors = allocate(count, sizeof *tensors);
    for (size_t t = 0; t < count; t++) {
        size_t first = COUNT * t / count;
        tensors[t] = (pulse_allreduce_tensor){grad + first, grad + first, theta + first,
                                              residual + first, COUNT * (t + 1) / count - first};
    }
    EXPECT_OK(pulse_allreduce_list(tensors, count, PULSE_MEAN, self->comm));
    pulse_stats stats = stats_of(self->comm);
    double ideal = entropy_bytes((double)stats.entries_sent, COUNT);
    EXPECT(stats.dense_ring_bytes > (self->ranks == 2 ? 500 : 250) * stats.bytes_sent);
    EXPECT_THAT(self->ranks > 2 || (double)stats.bytes_sent < 1.05 * ideal,
                "%llu bytes against %.0f", (unsigned long long)stats.bytes_sent, ideal);
    free_trainer(&tile);
    free(tensors);
    free(grad);
    free(residual);
    free(theta);
}

Test(dither, framing_and_coding_together_add_under_5_percent_to_the_entropy) {
    for (size_t tensors = 1; tensors <= 1000; tensors *= 1000)
        cr_assert(run_dithered((team){.ranks = 2, .body = count_bytes, .context = &tensors}, 1));
    cr_assert(run_dithered((team){.ranks = 4, .body = count_bytes, .context = &(size_t){1000}}, 1));
}
