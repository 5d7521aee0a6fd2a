/* Results against the definition, bit for bit. */
#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>

#include "comm/comm.h"
#include "support/conformance.h"
#include "support/team.h"
#include "support/trainer.h"
#include "support/trial.h"

static const pl_kernels *kernels_or_skip(const char *isa) {
    const char *why;
    const pl_kernels *kernels = pl_kernels_find(isa, &why);
    if (!kernels)
        cr_skip_test("%s: %s", isa, why);
    return kernels;
}

static void check_kernels(const char *isa) {
    cr_assert(kernels_match_scalar(kernels_or_skip(isa)));
}

static void check_rounds(const char *isa) {
    kernels_or_skip(isa);
    cr_assert(rounds_match_definition(isa, 80));
}

Test(kernels, scalar) {
    check_kernels("scalar");
}

Test(rounds, scalar) {
    check_rounds("scalar");
}

Test(kernels, avx2) {
    check_kernels("avx2");
}

Test(rounds, avx2) {
    check_rounds("avx2");
}

Test(kernels, avx512) {
    check_kernels("avx512");
}

Test(rounds, avx512) {
    check_rounds("avx512");
}

Test(kernels, neon) {
    check_kernels("neon");
}

Test(rounds, neon) {
    check_rounds("neon");
}

#ifdef __x86_64__
/* The table leaves these out on processors where they are slow, but they run there too. */
Test(kernels, pext) {
    const char *why;
    if (!pl_kernels_find("avx2", &why))
        cr_skip_test("%s", why);
    pl_kernels kernels = *pl_kernels_find("avx2", &why);
    pl_install_pext(&kernels);
    cr_assert(kernels_match_scalar(&kernels));
}
#endif

static void run_given(member *self) {
    run_trial(self->comm, self->context);
}

static bool passes(int ranks, trial plan) {
    return run_team((team){.ranks = ranks, .body = run_given, .context = &plan});
}

Test(conformance, many_rounds_of_training) {
    trial plan = plain_trial(10007);
    plan.call = TRIAL_STEP;
    plan.rounds = 60;
    cr_assert(passes(4, plan));
    plan.config.mantissa_bits = 0;
    plan.config.gate_scale = 4;
    cr_assert(passes(3, plan));
}

Test(conformance, every_mantissa_width) {
    for (int bits = 0; bits <= 23; bits++) {
        trial plan = plain_trial(3001);
        plan.config.mantissa_bits = bits;
        plan.data = bits % 2 ? DATA_TIES : DATA_TINY;
        cr_assert(passes(3, plan));
    }
}

Test(conformance, counts_around_words_and_ranks) {
    static const size_t counts[] = {0, 1, 2, 4, 5, 63, 64, 65, 319, 320, 321, 65535, 65536, 65537};
    for (size_t i = 0; i < 2 * sizeof counts / sizeof *counts; i++) {
        trial plan = plain_trial(counts[i / 2]);
        plan.rounds = 1;
        plan.data = DATA_DENSE;
        plan.config.algorithm = i % 2 ? PULSE_ALGORITHM_SPLIT : PULSE_ALGORITHM_ALLGATHER;
        cr_assert(passes(5, plan));
    }
}

/* Large enough for the real window sizes, and for stores that bypass the cache. */
Test(conformance, millions_of_elements) {
    trial plan = plain_trial(4500007);
    plan.rounds = 1;
    plan.config.threads = 3;
    cr_assert(passes(2, plan));
    plan.tensors = 1000;
    cr_assert(passes(3, plan));
}

Test(conformance, sixty_four_ranks) {
    trial plan = plain_trial(3000);
    plan.rounds = 1;
    cr_assert(passes(64, plan));
}

static void run_on_own_kernels(member *self) {
    if (self->rank == 1) {
        const char *why;
        self->comm->environment.kernels = pl_kernels_find("scalar", &why);
        self->comm->channel.box.hash = self->comm->environment.kernels->hash;
    }
    trial plan = plain_trial(200003);
    plan.config.threads = 9 + self->rank; /* new threads take up the new kernels */
    run_trial(self->comm, &plan);
}

Test(conformance, ranks_may_differ_in_instruction_set_and_threads) {
    cr_assert(run_team((team){.ranks = 3, .body = run_on_own_kernels}));
}

/* Nothing is sent, so the momentum only decays. It starts at every size from 1 down to the least
 * subnormal, as a checkpoint's may. */
static void decay(member *self) {
    trainer t = make_trainer(0, 300, DATA_STILL);
    for (size_t i = 0; i < t.count; i++)
        t.momentum[i] = ldexpf(i % 2 ? -1 : 1, -(int)(i / 2));
    size_t subnormal = 0;
    for (int round = 0; round < 800; round++) {
        EXPECT_OK(trainer_step(&t, self->comm));
        for (size_t i = 0; i < t.count; i++)
            subnormal += fpclassify(t.momentum[i]) == FP_SUBNORMAL;
    }
    EXPECT(subnormal == 0);
    for (size_t i = 0; i < t.count; i++)
        EXPECT(pl_bits(t.momentum[i]) == 0);
    free_trainer(&t);
}

Test(conformance, momentum_decays_to_zero_and_is_never_subnormal) {
    cr_assert(run_team((team){.ranks = 1, .body = decay}));
}

/* With one rank and a sum, `out` is what was sent. A whole quantum may be far larger than s, so
 * the dithered rule's residual is rounded. */
static void conserve_alone(member *self) {
    for (uint64_t seed = 0; seed < 200; seed++) {
        trial plan = random_trial(seed, 1000);
        EXPECT_OK(pulse_comm_set_config(self->comm, &plan.config));
        trainer t = make_trainer((int)seed, 3000, plan.data);
        for (int round = 0; round < 4; round++) {
            float before[3000];
            for (size_t i = 0; i < t.count; i++)
                before[i] = t.grad[i] + t.residual[i];
            EXPECT_OK(pulse_allreduce(t.grad, t.out, t.theta, t.residual, t.count, PULSE_SUM,
                                      self->comm));
            for (size_t i = 0; i < t.count; i++)
                EXPECT(plan.config.dither != 0 ? t.residual[i] == before[i] - t.out[i]
                                               : (double)t.out[i] + t.residual[i] == before[i]);
        }
        free_trainer(&t);
    }
}

Test(conservation, sent_plus_new_residual_is_gradient_plus_old_residual) {
    cr_assert(run_team((team){.ranks = 1, .body = conserve_alone}));
}

enum {
    LEDGER_RANKS = 5,
    LEDGER_COUNT = 4000
};

typedef struct ledger {
    double owed[LEDGER_RANKS][LEDGER_COUNT]; /* gradients so far, less the residual */
} ledger;

/* Gradients are small multiples of 2^-26, so that no addition rounds. */
static void conserve_together(member *self) {
    ledger *books = self->context;
    trainer t = make_trainer(self->rank, LEDGER_COUNT, DATA_TRAINING);
    double *delivered = allocate(t.count, sizeof *delivered);
    double *owed = books->owed[self->rank];
    rng random = {(uint64_t)self->rank};
    for (int round = 0; round < 40; round++) {
        for (size_t i = 0; i < t.count; i++) {
            t.grad[i] = ((float)random_below(&random, 900) - 400) * 0x1p-26F;
            owed[i] += t.grad[i];
        }
        EXPECT_OK(
            pulse_allreduce(t.grad, t.out, t.theta, t.residual, t.count, PULSE_SUM, self->comm));
        for (size_t i = 0; i < t.count; i++)
            delivered[i] += t.out[i];
    }
    EXPECT(stats_of(self->comm).entries_sent > 0 && stats_of(self->comm).residual_norm > 0);
    for (size_t i = 0; i < t.count; i++)
        owed[i] -= t.residual[i];
    team_barrier(self);
    for (size_t i = 0; i < t.count; i++) {
        for (int rank = 0; rank < self->ranks; rank++)
            delivered[i] -= books->owed[rank][i];
        EXPECT(delivered[i] == 0);
    }
    free(delivered);
    free_trainer(&t);
}

Test(conservation, all_ranks_gradients_arrive_or_remain) {
    for (int bits = 0; bits <= 23; bits += 23) {
        ledger *books = allocate(1, sizeof *books);
        pulse_config config = PULSE_CONFIG_INIT;
        config.mantissa_bits = bits;
        cr_assert(run_team((team){.ranks = LEDGER_RANKS,
                                  .body = conserve_together,
                                  .context = books,
                                  .config = &config}));
        free(books);
    }
}
