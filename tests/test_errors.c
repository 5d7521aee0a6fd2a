/* One rank does something wrong. All must hear of it, lose nothing, and carry on. */
#include <criterion/criterion.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "support/team.h"
#include "support/trainer.h"

enum {
    COUNT = 5000,
    LIST = 3
};

/* A call that is right until a mistake changes it. */
typedef struct attempt {
    trainer data;
    pulse_config config;
    pulse_allreduce_tensor reduce[LIST];
    pulse_outer_step_tensor step[LIST];
    const void *list;
    size_t tensors;
    pulse_op op;
    float lr;
    float mu;
    bool is_step;
    bool is_list;
} attempt;

typedef struct mistake {
    void (*make)(attempt *call);
    bool is_step;
    bool is_list;
    pulse_status status;
    const char *words;
} mistake;

typedef struct scene {
    const mistake *wrong;
    int culprit;
} scene;

static void prepare(attempt *call, int rank, const mistake *wrong) {
    *call = (attempt){.data = make_trainer(rank, COUNT, DATA_TRAINING),
                      .config = PULSE_CONFIG_INIT,
                      .list = wrong->is_step ? (void *)call->step : (void *)call->reduce,
                      .tensors = LIST,
                      .lr = 0.7F,
                      .mu = 0.9F,
                      .is_step = wrong->is_step,
                      .is_list = wrong->is_list};
    const trainer *t = &call->data;
    for (size_t i = 0; i < LIST; i++) {
        size_t at = i * 1000;
        size_t count = wrong->is_list ? 1000 : COUNT;
        call->reduce[i] = (pulse_allreduce_tensor){t->grad + at, t->out + at, t->theta + at,
                                                   t->residual + at, count};
        call->step[i] = (pulse_outer_step_tensor){t->theta + at, t->local + at, t->momentum + at,
                                                  t->residual + at, count};
    }
}

static pulse_status make_call(const attempt *c, pulse_comm *comm) {
    if (c->is_list)
        return c->is_step ? pulse_outer_step_list(c->list, c->tensors, c->lr, c->mu, comm)
                          : pulse_allreduce_list(c->list, c->tensors, c->op, comm);
    if (c->is_step)
        return pulse_outer_step(c->step->theta, c->step->local, c->step->momentum,
                                c->step->residual, c->step->count, c->lr, c->mu, comm);
    return pulse_allreduce(c->reduce->grad, c->reduce->out, c->reduce->theta, c->reduce->residual,
                           c->reduce->count, c->op, comm);
}

static void play(member *self) {
    const scene *given = self->context;
    attempt call;
    prepare(&call, self->rank, given->wrong);
    call.config.algorithm = given->culprit % 2 ? PULSE_ALGORITHM_SPLIT : PULSE_ALGORITHM_ALLGATHER;
    call.config.threads = 2;
    if (self->rank == given->culprit)
        given->wrong->make(&call);
    save_trainer(&call.data);
    EXPECT_OK(pulse_comm_set_config(self->comm, &call.config));

    EXPECT_STATUS(make_call(&call, self->comm), given->wrong->status, given->wrong->words);
    char name[32];
    snprintf(name, sizeof name, "rank %d", given->culprit);
    const char *first_named = strstr(pulse_last_error(), "rank ");
    EXPECT_THAT(first_named && strncmp(first_named, name, strlen(name)) == 0,
                "%s is not named in: %s", name, pulse_last_error());
    EXPECT(is_unchanged(&call.data));
    expect_next_round_works(self->comm);
    free_trainer(&call.data);
}

static bool all_hear_of(mistake wrong) {
    bool passed = true;
    for (int culprit = 0; culprit < 4; culprit++) {
        scene given = {&wrong, culprit};
        passed &= run_team((team){.ranks = 3 + culprit / 2,
                                  .body = play,
                                  .context = &given,
                                  .small_windows = culprit >= 2,
                                  .transport = (culprit + 1) % TRANSPORT_KINDS});
    }
    return passed;
}

#define REDUCE false, false
#define STEP true, false
#define REDUCE_LIST false, true
#define STEP_LIST true, true
#define MISTAKE(name, form, status, words, change)                                                 \
    static void make_##name(attempt *c) {                                                          \
        change;                                                                                    \
    }                                                                                              \
    Test(errors, name) {                                                                           \
        cr_assert(all_hear_of((mistake){make_##name, form, PULSE_ERROR_##status, words}));         \
    }

/* clang-format off */
MISTAKE(nan_gradient, REDUCE, RANGE, "grad[4999] is NaN", c->data.grad[4999] = NAN)
MISTAKE(infinite_residual, REDUCE, RANGE, "residual[0] is infinite", c->data.residual[0] = -INFINITY)
MISTAKE(nan_theta, REDUCE, RANGE, "theta[2500] is NaN", c->data.theta[2500] = NAN)
MISTAKE(huge_theta, STEP, RANGE, "theta[9] is too large", c->data.theta[9] = c->data.local[9] = 0x1p100F)
MISTAKE(nan_local, STEP_LIST, RANGE, "tensors[2].local[1] is NaN", c->data.local[2001] = NAN)
MISTAKE(sum_too_large, REDUCE, RANGE, "the pseudo-gradient plus residual[7] is too large",
        c->data.grad[7] = c->data.residual[7] = 0x1p99F)
MISTAKE(lean_nan_local, STEP, RANGE, ": local[70] is NaN", (c->step->residual = NULL, c->data.local[70] = NAN))
MISTAKE(lean_difference_too_large, STEP, RANGE, "theta minus local[7] is too large",
        (c->step->residual = NULL, c->data.theta[7] = 0x1p99F, c->data.local[7] = -0x1p99F))
MISTAKE(first_of_two_is_named, REDUCE, RANGE, "grad[300]", c->data.grad[300] = c->data.grad[400] = NAN)

MISTAKE(null_gradient, REDUCE, ARGUMENT, "grad is NULL", c->reduce->grad = NULL)
MISTAKE(null_out, REDUCE_LIST, ARGUMENT, "tensors[1].out is NULL", c->reduce[1].out = NULL)
MISTAKE(null_residual, REDUCE, ARGUMENT, "residual is NULL", c->reduce->residual = NULL)
MISTAKE(residual_without_theta, REDUCE, ARGUMENT, "residual must be NULL", c->reduce->theta = NULL)
MISTAKE(null_theta, STEP, ARGUMENT, "theta is NULL", c->step->theta = NULL)
MISTAKE(null_momentum, STEP, ARGUMENT, "momentum is NULL", c->step->momentum = NULL)
MISTAKE(lean_null_momentum, STEP, ARGUMENT, "momentum is NULL", c->step->momentum = c->step->residual = NULL)
MISTAKE(one_residual_is_missing, STEP_LIST, ARGUMENT, "tensors[1].residual is NULL, unlike", c->step[1].residual = NULL)
MISTAKE(first_residual_is_missing, STEP_LIST, ARGUMENT, "or none for a lean step", c->step[0].residual = NULL)
MISTAKE(lean_local_is_theta, STEP, ARGUMENT, "the same buffer", (c->step->residual = NULL, c->step->local = c->data.theta))
MISTAKE(null_list, STEP_LIST, ARGUMENT, "tensors is NULL", c->list = NULL)
MISTAKE(mixed_list, REDUCE_LIST, ARGUMENT, "cannot mix", c->reduce[2].theta = c->reduce[2].residual = NULL)
MISTAKE(absurd_count, REDUCE, ARGUMENT, "more than memory", c->reduce->count = SIZE_MAX)
MISTAKE(absurd_list, REDUCE_LIST, ARGUMENT, "more than memory", c->tensors = SIZE_MAX)
MISTAKE(out_overlaps_gradient, REDUCE, ARGUMENT, "grad and out partly overlap", c->reduce->out = c->data.grad + 1)
MISTAKE(overlap_by_one, REDUCE, ARGUMENT, "partly overlap", c->reduce->out = c->data.out - 1)
MISTAKE(residual_is_gradient, REDUCE, ARGUMENT, "the same buffer", c->reduce->residual = c->data.grad)
MISTAKE(local_is_theta, STEP, ARGUMENT, "the same buffer", c->step->local = c->data.theta)
MISTAKE(tied_weights_twice, STEP_LIST, ARGUMENT, "list tied weights once", c->step[2] = c->step[0])
MISTAKE(unknown_op, REDUCE, ARGUMENT, "op is 7", c->op = (pulse_op)7)
MISTAKE(nan_learning_rate, STEP, ARGUMENT, "lr is nan", c->lr = NAN)
MISTAKE(infinite_mu, STEP, ARGUMENT, "mu is inf", c->mu = INFINITY)

MISTAKE(count_differs, REDUCE, MISMATCH, "has 4999", c->reduce->count--)
MISTAKE(one_rank_is_empty, REDUCE, MISMATCH, "element count", c->reduce->count = 0)
MISTAKE(call_differs, REDUCE, MISMATCH, "has pulse_outer_step", c->is_step = true)
MISTAKE(one_rank_is_lossless, REDUCE, MISMATCH, "lossless", c->reduce->theta = c->reduce->residual = NULL)
MISTAKE(tensor_count_differs, STEP_LIST, MISMATCH, "tensor count", (c->tensors = 2, c->step[1].count = 2000))
MISTAKE(boundaries_differ, STEP_LIST, MISMATCH, "names or sizes", (c->step[1].count--, c->step[2].count++))
MISTAKE(op_differs, REDUCE, MISMATCH, "has PULSE_SUM", c->op = PULSE_SUM)
MISTAKE(learning_rate_differs, STEP, MISMATCH, "lr differs", c->lr = 0.5F)
MISTAKE(mu_differs, STEP, MISMATCH, "mu differs", c->mu = 0.5F)
MISTAKE(mantissa_differs, STEP, MISMATCH, "mantissa_bits differs", c->config.mantissa_bits = 3)
MISTAKE(gate_scale_differs, STEP, MISMATCH, "gate_scale differs", c->config.gate_scale = 2)
MISTAKE(dither_differs, STEP, MISMATCH, "dither differs", c->config.dither = 0.5F)
MISTAKE(codec_differs, STEP, MISMATCH, "has fast", c->config.codec = PULSE_CODEC_FAST)
MISTAKE(algorithm_differs, STEP, MISMATCH, "has auto", c->config.algorithm = PULSE_ALGORITHM_AUTO)
MISTAKE(theta_differs_in_its_last_bit, REDUCE, MISMATCH, "theta differs",
        c->data.theta[4999] = nextafterf(c->data.theta[4999], 1))
MISTAKE(momentum_differs_in_a_small_tensor, STEP_LIST, MISMATCH, "momentum differs",
        c->data.momentum[2999] = 0x1p-140F)
MISTAKE(momentum_differs_in_part_of_a_tensor, STEP, MISMATCH, "momentum differs",
        memset(c->data.momentum + 4000, 1, 300 * sizeof(float)))
MISTAKE(tensors_in_another_order, STEP_LIST, MISMATCH, "theta differs",
        (c->step[0].theta = c->data.theta + 1000, c->step[1].theta = c->data.theta))

MISTAKE(workspace_too_small, STEP, MEMORY, "workspace_limit of 2000 bytes", c->config.workspace_limit = 2000)
/* clang-format on */

static void use_names(member *self) {
    trainer t = make_trainer(self->rank, COUNT, DATA_TRAINING);
    const pulse_allreduce_tensor list[] = {{t.grad, t.out, .count = 9},
                                           {t.grad + 9, t.out + 9, .count = 9}};
    char name[400] = "bias";
    const char *names[] = {"weight", name, "weight", NULL};
    EXPECT_OK(pulse_comm_set_tensor_names(self->comm, names + self->rank, 2));
    EXPECT_STATUS(pulse_allreduce_list(list, 2, PULSE_SUM, self->comm), PULSE_ERROR_MISMATCH,
                  "names or sizes differs");
    EXPECT(strstr(pulse_last_error(), "; rank 0 lists weight, bias") ||
           strstr(pulse_last_error(), "; rank 1 lists bias, weight"));
    EXPECT_OK(pulse_allreduce(t.grad, t.out, NULL, NULL, COUNT, PULSE_SUM, self->comm));
    EXPECT_STATUS(pulse_allreduce_list(list, 1, PULSE_SUM, self->comm), PULSE_ERROR_ARGUMENT,
                  "1 tensors, and 2 names");

    EXPECT_OK(pulse_comm_set_tensor_names(self->comm, names, 2));
    EXPECT_STATUS(pulse_comm_set_tensor_names(self->comm, names, 4), PULSE_ERROR_ARGUMENT,
                  "names[3]");
    memset(name, 'x', sizeof name - 1);
    EXPECT_OK(pulse_allreduce_list(list, 2, PULSE_SUM, self->comm));
    t.grad[12] = self->rank ? NAN : 0;
    EXPECT_STATUS(pulse_allreduce_list(list, 2, PULSE_SUM, self->comm), PULSE_ERROR_RANGE,
                  "rank 1: bias.grad[3] is NaN");

    EXPECT_OK(pulse_comm_set_tensor_names(self->comm, names, 2));
    EXPECT_STATUS(pulse_allreduce_list(list, 2, PULSE_SUM, self->comm), PULSE_ERROR_RANGE,
                  "xx.grad[3] is NaN");
    EXPECT_OK(pulse_comm_set_tensor_names(self->comm, NULL, 0));
    EXPECT_STATUS(pulse_allreduce_list(list, 2, PULSE_SUM, self->comm), PULSE_ERROR_RANGE,
                  "tensors[1].grad[3]");
    free_trainer(&t);
}

Test(errors, names_are_compared_and_quoted) {
    cr_assert(run_on_each_transport((team){.ranks = 2, .body = use_names}));
}

/* Rank 1 never comes to the round. It interrupts rank 0's wait, as a watchdog would. */
static void interrupt_peer(member *self) {
    pulse_comm **comms = self->context;
    comms[self->rank] = self->comm;
    trainer t = make_trainer(self->rank, COUNT, DATA_TRAINING);
    team_barrier(self);
    if (self->rank == 0) {
        EXPECT_STATUS(trainer_step(&t, self->comm), PULSE_ERROR_TRANSPORT, "interrupted");
        EXPECT(is_unchanged(&t));
        EXPECT_STATUS(trainer_step(&t, self->comm), PULSE_ERROR_STATE, "interrupted");
    } else {
        nanosleep(&(struct timespec){.tv_nsec = 50000000}, NULL);
        pulse_comm_interrupt(comms[0]);
    }
    team_barrier(self);
    free_trainer(&t);
}

Test(errors, another_thread_can_end_a_wait) {
    pulse_comm *comms[2];
    const transport_kind kinds[] = {POLLED_EXCHANGES, STREAMS};
    for (size_t i = 0; i < 2; i++)
        cr_assert(run_team(
            (team){.ranks = 2, .body = interrupt_peer, .context = comms, .transport = kinds[i]}));
}

static void harmless_momentum(member *self) {
    trainer t = make_trainer(self->rank, COUNT, DATA_TRAINING);
    t.momentum[0] = self->rank ? -0.0F : 0.0F;
    EXPECT_OK(trainer_step(&t, self->comm));
    t.momentum[0] = (float)self->rank;
    EXPECT_OK(pulse_outer_step(t.theta, t.local, t.momentum, t.residual, COUNT, 1, 0, self->comm));
    EXPECT_OK(trainer_step(&t, self->comm));
    free_trainer(&t);
}

Test(errors, momentum_may_differ_where_it_has_no_effect) {
    cr_assert(run_team((team){.ranks = 2, .body = harmless_momentum}));
}

static void allowed_aliases(member *self) {
    trainer t = make_trainer(0, COUNT, DATA_DENSE);
    EXPECT_OK(pulse_allreduce(t.theta, t.out, t.theta, t.residual, COUNT, PULSE_SUM, self->comm));
    EXPECT(t.out[5] == 2 * t.theta[5]);
    EXPECT_OK(pulse_allreduce(NULL, NULL, NULL, NULL, 0, PULSE_SUM, self->comm));
    EXPECT_OK(pulse_outer_step(NULL, NULL, NULL, NULL, 0, 1, 0, self->comm));
    EXPECT_OK(pulse_allreduce_list(NULL, 0, PULSE_SUM, self->comm));

    /* A lossless round ignores the knobs, so they need not agree. */
    pulse_config config = PULSE_CONFIG_INIT;
    config.mantissa_bits = self->rank;
    EXPECT_OK(pulse_comm_set_config(self->comm, &config));
    EXPECT_OK(pulse_allreduce(t.grad, t.out, NULL, NULL, COUNT, PULSE_MEAN, self->comm));
    EXPECT(t.out[5] == t.grad[5]);
    t.grad[3] = self->rank ? INFINITY : 0;
    EXPECT_STATUS(pulse_allreduce(t.grad, t.out, NULL, NULL, COUNT, PULSE_MEAN, self->comm),
                  PULSE_ERROR_RANGE, "rank 1: grad[3] is infinite");
    free_trainer(&t);
}

Test(errors, what_is_no_mistake) {
    cr_assert(run_team((team){.ranks = 2, .body = allowed_aliases}));
}

Test(errors, null_communicator) {
    pulse_stats stats = PULSE_STATS_INIT;
    cr_assert_str_eq(pulse_last_error(), "no error");
    cr_assert_eq(pulse_allreduce(NULL, NULL, NULL, NULL, 0, PULSE_SUM, NULL), PULSE_ERROR_ARGUMENT);
    cr_assert_str_eq(pulse_last_error(), "comm is NULL");
    cr_assert_eq(pulse_comm_get_stats(NULL, &stats), PULSE_ERROR_ARGUMENT);
    cr_assert_eq(pulse_comm_set_config(NULL, NULL), PULSE_ERROR_ARGUMENT);
    cr_assert_eq(pulse_comm_release_workspace(NULL), PULSE_ERROR_ARGUMENT);
    cr_assert_eq(pulse_round_wait(NULL), PULSE_ERROR_ARGUMENT);
    cr_assert_eq(pulse_round_abort(NULL), PULSE_OK);
    cr_assert_eq(pulse_comm_rank(NULL), -1);
    cr_assert_str_eq(pulse_status_name(PULSE_ERROR_STATE), "PULSE_ERROR_STATE");
    cr_assert_str_eq(pulse_status_name((pulse_status)-1), "unknown status");
    cr_assert_eq(pulse_comm_set_tensor_names(NULL, NULL, 0), PULSE_ERROR_ARGUMENT);
    pulse_comm_interrupt(NULL);
    pulse_comm_destroy(NULL);
}
