/* Damaged messages, dead peers and failing transports. */
#include <criterion/criterion.h>
#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "base/clock.h"
#include "support/team.h"
#include "support/trainer.h"
#include "transport/stream.h"

enum {
    COUNT = 2500,
    RANKS = 3
};

typedef struct damage {
    size_t number; /* of the message from rank 1 to rank 2 */
    rng random;
    bool done;
    bool had_body;
    atomic_int failed_ranks;
} damage;

static bool flip_a_bit(void *context, transit *passing) {
    damage *plan = context;
    if (passing->from == 1 && passing->to == 2 && passing->number == plan->number) {
        size_t reach = random_below(&plan->random, 2) ? passing->size : 56; /* or the framing */
        size_t bit =
            random_below(&plan->random, 8 * (reach < passing->size ? reach : passing->size));
        passing->data[bit / 8] ^= (uint8_t)(1 << bit % 8);
        plan->done = true;
        plan->had_body = passing->size > 2 * sizeof(pl_frame_header);
    }
    return true;
}

static void step_through_damage(member *self) {
    damage *plan = self->context;
    trainer t = make_trainer(self->rank, COUNT, DATA_TRAINING);
    trainer clean = make_trainer(self->rank, COUNT, DATA_TRAINING);
    pulse_status status = trainer_step(&t, self->comm);
    team_barrier(self);
    if (self->rank == 0)
        plan->number = SIZE_MAX;
    team_barrier(self);
    if (status != PULSE_OK) {
        plan->failed_ranks++;
        EXPECT_STATUS(status, PULSE_ERROR_CORRUPT, "rank 2: a message from rank 1 was damaged");
        EXPECT(is_unchanged(&t));
        EXPECT_OK(trainer_step(&t, self->comm));
    }
    EXPECT_OK(trainer_step(&clean, self->comm));
    EXPECT(trainers_equal(&t, &clean));
    free_trainer(&t);
    free_trainer(&clean);
}

/* Only a frame that has no body, and comes after the receiver's vote, shrugs a flipped bit off. It
 * has two copies of its header. */
Test(faults, a_flipped_bit_in_any_message_fails_all_ranks_and_a_retry_is_exact) {
    for (uint64_t seed = 0; seed < 24; seed++) {
        pulse_config config = PULSE_CONFIG_INIT;
        config.timeout_ms = 30000;
        config.algorithm = seed & 1 ? PULSE_ALGORITHM_SPLIT : PULSE_ALGORITHM_ALLGATHER;
        config.codec = seed & 2 ? PULSE_CODEC_FAST : PULSE_CODEC_SMALL;
        size_t noticed = 0;
        for (size_t number = 2;; number++) {
            damage plan = {.number = number, .random = {seed * 100 + number}};
            cr_assert(run_team((team){.ranks = RANKS,
                                      .body = step_through_damage,
                                      .context = &plan,
                                      .config = &config,
                                      .transport = seed & 8 ? STREAMS : POLLED_EXCHANGES,
                                      .small_windows = seed & 4,
                                      .tamper = flip_a_bit}));
            if (!plan.done)
                break;
            cr_assert(plan.failed_ranks == RANKS || (plan.failed_ranks == 0 && !plan.had_body),
                      "message %zu went unnoticed", number);
            noticed += plan.failed_ranks > 0;
        }
        cr_assert_geq(noticed, 2);
    }
}

static void shorten_timeout(member *self) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.timeout_ms = 200;
    EXPECT_OK(pulse_comm_set_config(self->comm, &config));
}

static void expect_fatal(member *self, pulse_status status, const char *words) {
    trainer t = make_trainer(self->rank, COUNT, DATA_TRAINING);
    EXPECT_STATUS(trainer_step(&t, self->comm), status, words);
    EXPECT_STATUS(trainer_step(&t, self->comm), PULSE_ERROR_STATE, words);
    EXPECT(is_unchanged(&t));
    free_trainer(&t);
}

static void one_never_comes(member *self) {
    shorten_timeout(self);
    if (self->rank != 1)
        expect_fatal(self, PULSE_ERROR_TIMEOUT,
                     self->transport->start && !self->transport->test ? "timed out" : "200 ms");
}

Test(faults, a_dead_peer_gives_a_timeout) {
    cr_assert(run_on_each_transport((team){.ranks = RANKS, .body = one_never_comes}));
}

static bool cut_link(void *context, transit *passing) {
    (void)context;
    return passing->number < 4;
}

static void all_time_out(member *self) {
    shorten_timeout(self);
    expect_fatal(self, PULSE_ERROR_TIMEOUT, "no progress");
}

Test(faults, a_link_cut_in_mid_round_gives_a_timeout) {
    for (int streams = 0; streams < 2; streams++)
        cr_assert(run_team((team){.ranks = RANKS,
                                  .body = all_time_out,
                                  .transport = streams ? STREAMS : POLLED_EXCHANGES,
                                  .small_windows = true,
                                  .tamper = cut_link}));
}

/* Only the way from rank 1 to rank 2 is slow, at 2 Mbit/s. */
static bool trickle(void *context, transit *passing) {
    double *busy_until = context;
    if (passing->from == 1 && passing->to == 2) {
        *busy_until = PL_MAX(*busy_until, pl_now()) + (double)passing->size / 250e3;
        passing->delay = *busy_until - pl_now();
    }
    return true;
}

/* An empty round, from which the ranks learn each other's timeouts. */
static void tell_timeout(member *self) {
    EXPECT_OK(pulse_allreduce(NULL, NULL, NULL, NULL, 0, PULSE_SUM, self->comm));
}

/* One message takes over twice rank 0's timeout. It has nothing to send, and must wait for those
 * who have, and whose timeouts are far longer. */
static void outlast_the_timeout(member *self) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.codec = PULSE_CODEC_FAST;
    config.algorithm = PULSE_ALGORITHM_ALLGATHER;
    config.timeout_ms = self->rank == 0 ? 800 : 600000;
    EXPECT_OK(pulse_comm_set_config(self->comm, &config));
    tell_timeout(self);
    trainer t = make_trainer(self->rank, 120000, self->rank == 1 ? DATA_DENSE : DATA_STILL);
    size_t before = *self->bytes_sent;
    EXPECT_OK(pulse_allreduce(t.grad, t.out, NULL, NULL, t.count, PULSE_SUM, self->comm));
    EXPECT(stats_of(self->comm).bytes_sent == *self->bytes_sent - before);
    trainer sender = make_trainer(1, t.count, DATA_DENSE);
    EXPECT(memcmp((void *)t.out, (void *)sender.grad, t.count * sizeof(float)) == 0);
    free_trainer(&sender);
    free_trainer(&t);
}

/* The round fails at once, and yet cannot end until rank 2 has read all that is on its way. */
static void fail_behind_a_backlog(member *self) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.timeout_ms = 500;
    config.algorithm = PULSE_ALGORITHM_ALLGATHER;
    EXPECT_OK(pulse_comm_set_config(self->comm, &config));
    tell_timeout(self);
    trainer t = make_trainer(self->rank, 80000, self->rank == 1 ? DATA_WILD : DATA_STILL);
    t.grad[0] = self->rank == 0 ? NAN : 0;
    EXPECT_STATUS(pulse_allreduce(t.grad, t.out, NULL, NULL, t.count, PULSE_SUM, self->comm),
                  PULSE_ERROR_RANGE, "rank 0");
    tell_timeout(self);
    free_trainer(&t);
}

Test(faults, a_slow_link_that_keeps_delivering_is_no_timeout) {
    for (transport_kind kind = 0; kind <= STREAMS; kind++)
        cr_assert(run_team((team){.ranks = RANKS,
                                  .body = outlast_the_timeout,
                                  .context = &(double){0},
                                  .transport = kind,
                                  .tamper = trickle}));
}

Test(faults, nor_is_one_that_a_failed_round_has_filled) {
    cr_assert(run_team((team){.ranks = RANKS,
                              .body = fail_behind_a_backlog,
                              .context = &(double){0},
                              .transport = STREAMS,
                              .tamper = trickle}));
}

static bool wipe(void *context, transit *passing) {
    (void)context;
    if (passing->number == 2)
        memset(passing->data, 0, passing->size);
    return true;
}

static void lose_framing(member *self) {
    expect_fatal(self, PULSE_ERROR_TRANSPORT, "fatal to the communicator");
}

Test(faults, lost_framing_is_fatal) {
    cr_assert(run_team((team){.ranks = RANKS, .body = lose_framing, .tamper = wipe}));
    cr_assert(run_team(
        (team){.ranks = RANKS, .body = lose_framing, .transport = STREAMS, .tamper = wipe}));
}

static pulse_status refuse(void *context, const pulse_exchange *exchange) {
    (void)context;
    (void)exchange;
    return PULSE_ERROR_TRANSPORT;
}

static const char *explain(void *context) {
    (void)context;
    return "the cable is out";
}

static void count_destruction(void *context) {
    ++*(int *)context;
}

Test(faults, a_transport_gives_its_own_reason_and_is_destroyed_once) {
    int destroyed = 0;
    pulse_transport transport = PULSE_TRANSPORT_INIT;
    transport.context = &destroyed;
    transport.ranks = 2;
    transport.start = refuse;
    transport.last_error = explain;
    transport.destroy = count_destruction;
    pulse_comm *comm;
    cr_assert_eq(pulse_comm_from_transport(&transport, NULL, &comm), PULSE_ERROR_TRANSPORT);
    cr_assert_str_eq(pulse_last_error(), "rank 0: the transport failed: the cable is out");
    cr_assert(comm == NULL && destroyed == 0);
    transport.ranks = 1;
    cr_assert_eq(pulse_comm_from_transport(&transport, NULL, &comm), PULSE_OK);
    pulse_comm_destroy(comm);
    cr_assert_eq(destroyed, 1);
}
