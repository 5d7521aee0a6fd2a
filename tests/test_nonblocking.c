/* Nonblocking rounds: begin, test, wait, commit and abort. */
#include <criterion/criterion.h>
#include <math.h>

#include "support/team.h"
#include "support/trainer.h"

enum {
    COUNT = 6000
};

/* With each kind of transport, with or without a background thread. */
static bool holds_everywhere(void (*body)(member *)) {
    bool passed = true;
    for (int any_thread = 0; any_thread < 2; any_thread++)
        passed &= run_on_each_transport(
            (team){.ranks = 3, .body = body, .small_windows = true, .any_thread = any_thread});
    return passed;
}

static void abort_then_retry(member *self) {
    trainer clean = make_trainer(self->rank, COUNT, DATA_TRAINING);
    trainer retried = make_trainer(self->rank, COUNT, DATA_TRAINING);
    EXPECT_OK(trainer_step(&clean, self->comm));
    pulse_round *round = NULL;
    for (int waits = 0; waits < 2; waits++) {
        EXPECT_OK(trainer_begin(&retried, self->comm, &round));
        if (waits)
            EXPECT_OK(pulse_round_wait(round));
        EXPECT(is_unchanged(&retried));
        EXPECT_OK(pulse_round_abort(round));
        EXPECT(is_unchanged(&retried));
    }
    EXPECT_OK(trainer_begin(&retried, self->comm, &round));
    int done = 0;
    while (!done)
        EXPECT_OK(pulse_round_test(round, &done));
    EXPECT(is_unchanged(&retried));
    EXPECT_OK(pulse_round_commit(round));
    EXPECT(!is_unchanged(&retried) && trainers_equal(&clean, &retried));
    free_trainer(&clean);
    free_trainer(&retried);
}

Test(nonblocking, only_commit_writes_and_a_retry_equals_a_clean_round) {
    cr_assert(holds_everywhere(abort_then_retry));
}

static void begin_alone(member *self) {
    trainer t = make_trainer(self->rank, COUNT, DATA_TRAINING);
    pulse_round *round = NULL;
    if (self->rank == 0) {
        int done = 1;
        EXPECT_OK(trainer_begin(&t, self->comm, &round));
        EXPECT_OK(pulse_round_test(round, &done));
        EXPECT(!done);
    }
    team_barrier(self);
    EXPECT_OK(self->rank == 0 ? pulse_round_commit(round) : trainer_step(&t, self->comm));
    free_trainer(&t);
}

Test(nonblocking, begin_and_test_do_not_wait_for_other_ranks) {
    cr_assert(run_team((team){.ranks = 3, .body = begin_alone}));
    cr_assert(run_team((team){.ranks = 3, .body = begin_alone, .transport = ERRATIC_STREAMS}));
    cr_assert(run_team((team){.ranks = 3, .body = begin_alone, .any_thread = true}));
}

/* The others can finish only if rank 0's exchange runs while it stands at the barrier. */
static void stay_away(member *self) {
    trainer t = make_trainer(self->rank, COUNT, DATA_TRAINING);
    pulse_round *round = NULL;
    EXPECT_OK(trainer_begin(&t, self->comm, &round));
    if (self->rank != 0)
        EXPECT_OK(pulse_round_wait(round));
    team_barrier(self);
    EXPECT_OK(pulse_round_commit(round));
    free_trainer(&t);
}

Test(nonblocking, the_exchange_advances_in_the_background) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.timeout_ms = 30000;
    cr_assert(run_on_each_transport((team){.ranks = 3,
                                           .body = stay_away,
                                           .config = &config,
                                           .any_thread = true,
                                           .small_windows = true}));
}

static void abort_early(member *self) {
    trainer t = make_trainer(self->rank, COUNT, DATA_TRAINING);
    pulse_round *round = NULL;
    if (self->rank == 1)
        EXPECT_OK(trainer_begin(&t, self->comm, &round));
    team_barrier(self);
    if (self->rank == 1)
        EXPECT_OK(pulse_round_abort(round));
    else
        EXPECT_STATUS(trainer_step(&t, self->comm), PULSE_ERROR_ABORTED, "rank 1 aborted");
    EXPECT(is_unchanged(&t));
    expect_next_round_works(self->comm);
    free_trainer(&t);
}

Test(nonblocking, an_early_abort_reaches_the_others) {
    cr_assert(run_on_each_transport((team){.ranks = 3, .body = abort_early}));
}

/* The others have sent all their entries by the time that rank 1 begins. */
static void come_last_and_abort(member *self) {
    trainer t = make_trainer(self->rank, COUNT, DATA_TRAINING);
    pulse_round *round = NULL;
    if (self->rank == 0)
        EXPECT_OK(trainer_begin(&t, self->comm, &round));
    team_barrier(self);
    if (self->rank == 1) {
        EXPECT_OK(trainer_begin(&t, self->comm, &round));
        EXPECT_OK(pulse_round_abort(round));
    } else {
        EXPECT_STATUS(pulse_round_commit(round), PULSE_ERROR_ABORTED, "rank 1 aborted");
    }
    EXPECT(is_unchanged(&t));
    free_trainer(&t);
}

Test(nonblocking, so_does_one_straight_after_begin_on_the_last_rank) {
    cr_assert(run_team((team){.ranks = 2, .body = come_last_and_abort, .transport = STREAMS}));
}

static void abort_late(member *self) {
    trainer t = make_trainer(self->rank, COUNT, DATA_TRAINING);
    pulse_round *round = NULL;
    EXPECT_OK(trainer_begin(&t, self->comm, &round));
    EXPECT_OK(pulse_round_wait(round));
    EXPECT_OK(self->rank == 2 ? pulse_round_abort(round) : pulse_round_commit(round));
    save_trainer(&t);
    EXPECT_STATUS(trainer_step(&t, self->comm), PULSE_ERROR_MISMATCH,
                  "the round number differs between ranks: rank 2 has 0");
    EXPECT_STATUS(trainer_step(&t, self->comm), PULSE_ERROR_MISMATCH, "theta differs");
    EXPECT(is_unchanged(&t));
    expect_next_round_works(self->comm);
    free_trainer(&t);
}

Test(nonblocking, a_late_abort_shows_in_the_next_round) {
    cr_assert(holds_everywhere(abort_late));
}

static void fail_nonblocking(member *self) {
    trainer t = make_trainer(self->rank, COUNT, DATA_TRAINING);
    pulse_round *round = NULL;
    EXPECT_STATUS(self->rank == 1 ? trainer_begin(&t, self->comm, NULL)
                                  : trainer_step(&t, self->comm),
                  PULSE_ERROR_ARGUMENT, "rank 1: round is NULL");
    t.local[COUNT - 1] = self->rank == 2 ? NAN : 0;
    save_trainer(&t);
    for (int aborts = 0; aborts < 2; aborts++) {
        int done = 0;
        EXPECT_OK(trainer_begin(&t, self->comm, &round));
        EXPECT_STATUS(pulse_round_wait(round), PULSE_ERROR_RANGE, "rank 2");
        EXPECT_STATUS(pulse_round_test(round, &done), PULSE_ERROR_RANGE, "rank 2");
        EXPECT(done);
        EXPECT_STATUS(pulse_round_commit(round), PULSE_ERROR_RANGE, "rank 2");
        if (aborts)
            EXPECT_OK(pulse_round_abort(round));
    }
    EXPECT(is_unchanged(&t));
    free_trainer(&t);
}

Test(nonblocking, errors_come_from_wait_test_and_commit) {
    cr_assert(holds_everywhere(fail_nonblocking));
}

static void call_out_of_order(member *self) {
    trainer t = make_trainer(self->rank, COUNT, DATA_TRAINING);
    pulse_round *round = NULL;
    pulse_round *second = (pulse_round *)&t;
    EXPECT_OK(trainer_begin(&t, self->comm, &round));
    EXPECT_STATUS(trainer_begin(&t, self->comm, &second), PULSE_ERROR_STATE, "a round is open");
    EXPECT(second == NULL);
    EXPECT_STATUS(trainer_begin(&t, self->comm, &round), PULSE_ERROR_STATE, "a round is open");
    EXPECT_STATUS(trainer_step(&t, self->comm), PULSE_ERROR_STATE, "a round is open");
    EXPECT_STATUS(pulse_comm_set_config(self->comm, NULL), PULSE_ERROR_STATE, "a round is open");
    EXPECT_STATUS(pulse_comm_release_workspace(self->comm), PULSE_ERROR_STATE, "a round is open");
    EXPECT_STATUS(pulse_round_test(round, NULL), PULSE_ERROR_ARGUMENT, "done is NULL");
    EXPECT_OK(pulse_round_commit(round));
    save_trainer(&t);
    EXPECT_STATUS(pulse_round_commit(round), PULSE_ERROR_STATE, "already committed");

    EXPECT_OK(trainer_begin(&t, self->comm, &round));
    pulse_comm_destroy(self->comm);
    self->comm = NULL;
    EXPECT(is_unchanged(&t));
    free_trainer(&t);
}

Test(nonblocking, calls_out_of_order_are_refused) {
    cr_assert(holds_everywhere(call_out_of_order));
}
