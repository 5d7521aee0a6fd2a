#include "support/trial.h"

#include <fenv.h>
#include <math.h>
#include <stdlib.h>

#include "base/bytes.h"
#include "support/definition.h"

enum {
    INPUT,  /* grad or local */
    OUTPUT, /* out or momentum */
    THETA,
    RESIDUAL,
    ARRAYS
};

static bool is_state(const trial *plan, int array) {
    return plan->place->allocate_state && plan->call == TRIAL_STEP && array != INPUT;
}

static bool is_lean(const trial *plan, size_t rank) {
    return plan->call == TRIAL_STEP && plan->lean_ranks >> rank % 32 & 1;
}

/* What the definition gives, for all ranks. */
typedef struct model {
    float *arrays[ARRAYS]; /* this rank's */
    float *residuals;      /* every rank's */
    float *inputs;
    float *quanta; /* for each element, under the dithered rule */
    float own;     /* what this rank sent of the last element */
    uint64_t sent;
    uint64_t in_union;
    double squares;
} model;

/* The buffers that the library sees: each its own allocation, so that sanitizers see overruns. */
typedef struct tensor {
    char *memory[ARRAYS];
    float *arrays[ARRAYS];
    size_t first;
    size_t count;
} tensor;

trial plain_trial(size_t count) {
    trial plan = {.place = &on_host,
                  .seed = 1,
                  .count = count,
                  .rounds = 3,
                  .lr = 0.7F,
                  .mu = 0.9F,
                  .config = PULSE_CONFIG_INIT};
    plan.config.timeout_ms = 120000;
    return plan;
}

trial random_trial(uint64_t seed, size_t max_count) {
    static const float scales[] = {1, 1, 1, 4, 0.3F, 1e-40F, 3e38F};
    static const int mantissas[] = {23, 23, 23, 0, 0, 1, 7, 22};
    rng random = {seed};
    trial plan = plain_trial(random_below(&random, random_below(&random, 5) ? max_count : 200));
    plan.seed = seed;
    plan.tensors = random_below(&random, 2) ? 0 : 1 + random_below(&random, 40);
    plan.data = random_below(&random, 4) ? random_below(&random, DATA_KINDS) : DATA_TRAINING;
    plan.call = random_below(&random, 3);
    plan.op = plan.call != TRIAL_STEP && random_below(&random, 2) ? PULSE_SUM : PULSE_MEAN;
    plan.lr = random_below(&random, 4) ? 0.7F : 1;
    plan.mu = random_below(&random, 4) ? 0.9F : 0;
    plan.config.mantissa_bits = mantissas[random_below(&random, 8)];
    plan.config.gate_scale = scales[random_below(&random, 7)];
    plan.config.codec = random_below(&random, 3);
    plan.config.algorithm = random_below(&random, 3);
    plan.config.threads = (int)random_below(&random, 5);
    plan.in_place = plan.call != TRIAL_STEP && random_below(&random, 2);
    plan.nonblocking = random_below(&random, 3) == 0;
    plan.odd_fp_modes = random_below(&random, 2);
    plan.misalign = random_below(&random, 2) ? 0 : random_below(&random, 32);
    if (random_below(&random, 5) < 2)
        use_dither(&plan,
                   ldexpf(1, random_below(&random, 2) ? 0 : (int)random_below(&random, 17) - 8));
    if (random_below(&random, 2))
        plan.lean_ranks = random_below(&random, 2) ? UINT32_MAX : (uint32_t)random_bits(&random);
    return plan;
}

void use_dither(trial *plan, float dither) {
    plan->config.dither = dither;
    plan->config.mantissa_bits = 23;
    plan->config.gate_scale = 1;
}

/* The dithered rule looks at blocks, so give some an outlier, and some nothing but zeros. */
static void vary_blocks(rng *random, float *theta, size_t count) {
    for (size_t at = random_below(random, 1000); at < count; at += 1 + random_below(random, 2000)) {
        size_t run = random_below(random, 300);
        if (run % 2)
            memset(theta + at, 0, PL_MIN(run, count - at) * sizeof *theta);
        else
            theta[at] = ldexpf(random_normal(random), (int)run / 8);
    }
}

static void draw_inputs(const trial *plan, rng *random, size_t ranks, model *ideal) {
    for (size_t at = 0; at < ranks * plan->count; at++) {
        float theta = ideal->arrays[THETA][at % plan->count];
        float local = random_local(random, plan->data, theta);
        bool as_is = plan->call == TRIAL_STEP || plan->data == DATA_TINY; /* which keeps -0 */
        ideal->inputs[at] = as_is ? local : theta - local;
    }
}

static float define_sum(const trial *plan, size_t rank, size_t ranks, const tensor *t, size_t i,
                        model *ideal) {
    float theta = ideal->arrays[THETA][i];
    float total = 0;
    bool any = false;
    for (size_t r = 0; r < ranks; r++) {
        float sent = ideal->inputs[r * plan->count + i];
        if (plan->call != TRIAL_LOSSLESS) {
            float *residual = &ideal->residuals[r * plan->count + i];
            float carried = is_lean(plan, r) ? 0 : *residual;
            float s = (plan->call == TRIAL_STEP ? theta - sent : sent) + carried;
            sent = plan->config.dither != 0
                       ? define_dithered(s, ideal->quanta[i], (int)r, i - t->first)
                       : define_sent(s, theta, plan->config.mantissa_bits, plan->config.gate_scale);
            *residual = s - sent;
        }
        total += sent;
        any |= sent != 0;
        if (r == rank)
            ideal->own = 0 + sent; /* an update has no negative zero */
        ideal->sent += r == rank && sent != 0;
    }
    ideal->in_union += any;
    return total;
}

static void define_tensor(const trial *plan, size_t rank, size_t ranks, const tensor *t,
                          model *ideal) {
    float **arrays = ideal->arrays;
    define_quanta(arrays[THETA] + t->first, t->count, plan->config.dither,
                  ideal->quanta + t->first);
    for (size_t i = t->first; i < t->first + t->count; i++) {
        float total = define_sum(plan, rank, ranks, t, i, ideal);
        float g = plan->op == PULSE_MEAN ? total / (float)ranks : total;
        ideal->squares += (double)arrays[RESIDUAL][i] * arrays[RESIDUAL][i];
        if (plan->call == TRIAL_STEP) {
            float progress = (arrays[THETA][i] - ideal->own) - arrays[INPUT][i];
            define_nesterov(&arrays[THETA][i], &arrays[OUTPUT][i], g, plan->lr, plan->mu);
            arrays[INPUT][i] = arrays[THETA][i] - (is_lean(plan, rank) ? progress : 0);
        } else {
            arrays[OUTPUT][i] = g;
            arrays[INPUT][i] = plan->in_place ? g : arrays[INPUT][i];
        }
    }
}

/* Scalars, empty tensors and large ones. */
static tensor *make_tensors(const trial *plan, size_t rank, rng *random, size_t count) {
    tensor *tensors = allocate(count, sizeof *tensors);
    size_t misalign = plan->misalign - plan->misalign % plan->place->alignment;
    size_t first = 0;
    for (size_t t = 0; t < count; t++) {
        size_t left = plan->count - first;
        size_t size = random_below(random, random_below(random, 3) ? left / 4 + 70 : 3);
        tensors[t].first = first;
        tensors[t].count = t + 1 == count ? left : PL_MIN(size, left);
        first += tensors[t].count;
        for (int a = 0; a < ARRAYS && tensors[t].count > 0; a++) {
            if ((a >= THETA && plan->call == TRIAL_LOSSLESS) ||
                (a == RESIDUAL && is_lean(plan, rank)))
                continue;
            tensors[t].memory[a] =
                (is_state(plan, a) ? plan->place->allocate_state : plan->place->allocate)(
                    misalign + tensors[t].count * sizeof(float));
            tensors[t].arrays[a] = (void *)(tensors[t].memory[a] + misalign);
        }
        if (plan->in_place)
            tensors[t].arrays[OUTPUT] = tensors[t].arrays[INPUT];
    }
    return tensors;
}

static void load_array(const trial *plan, const tensor *tensors, size_t count, int array,
                       const float *from) {
    for (const tensor *t = tensors; t < tensors + count; t++)
        if (t->arrays[array])
            plan->place->copy(t->arrays[array], from + t->first, t->count * sizeof(float));
}

static void compare(const trial *plan, const tensor *t, const model *ideal) {
    uint32_t *fetched = allocate(t->count, sizeof *fetched);
    for (int a = 0; a < ARRAYS; a++) {
        if (t->arrays[a])
            plan->place->copy(fetched, t->arrays[a], t->count * sizeof *fetched);
        for (size_t i = 0; t->arrays[a] && i < t->count; i++) {
            uint32_t got = fetched[i];
            uint32_t wanted = pl_bits(ideal->arrays[a][t->first + i]);
            if (got != wanted) {
                EXPECT_THAT(false, "seed %llu: array %d has %08x at %zu, and should have %08x",
                            (unsigned long long)plan->seed, a, got, t->first + i, wanted);
                break;
            }
        }
    }
    free(fetched);
}

static pulse_status call_library(pulse_comm *comm, const trial *plan, const tensor *tensors,
                                 size_t count, pulse_round **round) {
    pulse_allreduce_tensor *reduces = allocate(count, sizeof *reduces);
    pulse_outer_step_tensor *steps = allocate(count, sizeof *steps);
    for (size_t t = 0; t < count; t++) {
        float *const *a = tensors[t].arrays;
        size_t size = tensors[t].count;
        reduces[t] = (pulse_allreduce_tensor){a[INPUT], a[OUTPUT], a[THETA], a[RESIDUAL], size};
        steps[t] = (pulse_outer_step_tensor){a[THETA], a[INPUT], a[OUTPUT], a[RESIDUAL], size};
    }
    pulse_status status = plan->place->call(plan, reduces, steps, comm, round);
    free(reduces);
    free(steps);
    return status;
}

static bool flushes_subnormals(void) {
    volatile float subnormal = 1e-40F;
    volatile float twice = subnormal * 2;
    return pl_bits(twice) == 0;
}

static void set_odd_fp_modes(void) {
    fesetround(FE_UPWARD);
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
    uint64_t control;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    __asm__ volatile("msr fpcr, %0" : : "r"(control | 1 << 24));
#endif
}

static void run_round(pulse_comm *comm, const trial *plan, const tensor *tensors, size_t count) {
    if (plan->odd_fp_modes)
        set_odd_fp_modes();
    pulse_round *round = NULL;
    if (EXPECT_OK(pulse_comm_set_config(comm, &plan->config)) &&
        EXPECT_OK(call_library(comm, plan, tensors, count, &round)) && round) {
        int done = 0;
        for (int tests = 0; tests < 5 && !done; tests++)
            EXPECT_OK(pulse_round_test(round, &done));
        EXPECT_OK(pulse_round_commit(round));
    }
    EXPECT(flushes_subnormals() == plan->odd_fp_modes);
    EXPECT(fegetround() == (plan->odd_fp_modes ? FE_UPWARD : FE_TONEAREST));
    fesetenv(FE_DFL_ENV);
}

static void compare_stats(const pulse_comm *comm, const trial *plan, const model *ideal) {
    pulse_stats stats = PULSE_STATS_INIT;
    EXPECT_OK(pulse_comm_get_stats(comm, &stats));
    EXPECT(stats.elements == plan->count);
    EXPECT(stats.entries_sent == ideal->sent);
    EXPECT(stats.entries_union == ideal->in_union);
    EXPECT(fabs(stats.residual_norm - sqrt(ideal->squares)) <= 1e-5 * stats.residual_norm);
    EXPECT(stats.algorithm != PULSE_ALGORITHM_AUTO);
    EXPECT(stats.algorithm == plan->config.algorithm || !plan->config.algorithm);
    EXPECT(stats.threads == plan->config.threads || !plan->config.threads);
}

void run_trial(pulse_comm *comm, const trial *plan) {
    size_t rank = (size_t)pulse_comm_rank(comm);
    size_t ranks = (size_t)pulse_comm_size(comm);
    size_t tensor_count = PL_MAX(plan->tensors, 1);
    rng random = {~plan->seed};
    tensor *tensors = make_tensors(plan, rank, &random, tensor_count);
    model ideal = {.residuals = allocate(ranks * plan->count, sizeof(float)),
                   .inputs = allocate(ranks * plan->count, sizeof(float)),
                   .quanta = allocate(plan->count, sizeof(float))};
    ideal.arrays[INPUT] = ideal.inputs + rank * plan->count;
    ideal.arrays[OUTPUT] = allocate(plan->count, sizeof(float));
    ideal.arrays[THETA] = allocate(plan->count, sizeof(float));
    ideal.arrays[RESIDUAL] = ideal.residuals + rank * plan->count;
    for (size_t i = 0; i < plan->count; i++)
        ideal.arrays[THETA][i] = random_weight(&random, plan->data);
    if (plan->config.dither != 0)
        vary_blocks(&random, ideal.arrays[THETA], plan->count);
    for (size_t at = 0; plan->data == DATA_TINY && at < ranks * plan->count; at++)
        ideal.residuals[at] = plan->call == TRIAL_LOSSLESS ? 0 : random_weight(&random, DATA_TINY);
    /* Momenta that decay to within a few bits of the least that is stored. */
    for (size_t i = 0; plan->data == DATA_TINY && plan->call == TRIAL_STEP && i < plan->count; i++)
        ideal.arrays[OUTPUT][i] = (i % 2 ? -0x1p-120F : 0x1p-120F) / 0.9F *
                                  (1 + ((float)random_below(&random, 5) - 2) * 0x1p-23F);
    load_array(plan, tensors, tensor_count, OUTPUT, ideal.arrays[OUTPUT]);
    load_array(plan, tensors, tensor_count, THETA, ideal.arrays[THETA]);
    load_array(plan, tensors, tensor_count, RESIDUAL, ideal.arrays[RESIDUAL]);

    for (int round = 0; round < plan->rounds; round++) {
        draw_inputs(plan, &random, ranks, &ideal);
        load_array(plan, tensors, tensor_count, INPUT, ideal.arrays[INPUT]);
        run_round(comm, plan, tensors, tensor_count);
        ideal.sent = ideal.in_union = 0;
        ideal.squares = 0;
        for (size_t t = 0; t < tensor_count; t++) {
            define_tensor(plan, rank, ranks, &tensors[t], &ideal);
            compare(plan, &tensors[t], &ideal);
        }
        compare_stats(comm, plan, &ideal);
    }

    for (size_t t = 0; t < tensor_count; t++)
        for (int a = 0; a < ARRAYS; a++)
            (is_state(plan, a) ? plan->place->release_state
                               : plan->place->release)(tensors[t].memory[a]);
    free(tensors);
    free(ideal.arrays[OUTPUT]);
    free(ideal.arrays[THETA]);
    free(ideal.residuals);
    free(ideal.inputs);
    free(ideal.quanta);
}
