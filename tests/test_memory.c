/* The workspace: its size, its reuse and its limit. */
#include <criterion/criterion.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "comm/comm.h"
#include "support/team.h"
#include "support/trainer.h"

enum {
    STANDARD_COUNT = 32 << 20,
    TILE = 1 << 20
};

/* The standard workload, as one tile repeated: the sizes are the same, and it is quick to make. */
static void standard_rounds(member *self) {
    trainer tile = make_trainer(self->rank, TILE, DATA_TRAINING);
    float *theta = allocate(STANDARD_COUNT, sizeof *theta);
    float *grad = allocate(STANDARD_COUNT, sizeof *grad);
    float *residual = allocate(STANDARD_COUNT, sizeof *residual);
    size_t held[3];
    for (int round = 0; round < 3; round++) {
        for (size_t at = 0; at < STANDARD_COUNT; at += TILE) {
            memcpy(theta + at, tile.theta, TILE * sizeof *theta);
            memcpy(grad + at, tile.grad, TILE * sizeof *grad);
            memset(residual + at, 0, TILE * sizeof *residual);
        }
        EXPECT_OK(
            pulse_allreduce(grad, grad, theta, residual, STANDARD_COUNT, PULSE_MEAN, self->comm));
        held[round] = stats_of(self->comm).workspace_bytes;
    }
    EXPECT_THAT(held[0] > 0 && held[2] < STANDARD_COUNT * sizeof(float) / 4, "%zu bytes", held[2]);
    EXPECT(held[2] == held[1]);
    EXPECT_OK(pulse_comm_release_workspace(self->comm));
    EXPECT(stats_of(self->comm).workspace_bytes == 0);
    expect_next_round_works(self->comm);
    free_trainer(&tile);
    free(theta);
    free(grad);
    free(residual);
}

Test(memory, the_standard_workload_takes_under_a_quarter_of_a_buffer_and_reuses_it) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.threads = 1;
    cr_assert(run_team((team){.ranks = 4, .body = standard_rounds, .config = &config}));
    config.codec = PULSE_CODEC_FAST;
    config.algorithm = PULSE_ALGORITHM_ALLGATHER;
    cr_assert(run_team(
        (team){.ranks = 4, .body = standard_rounds, .config = &config, .transport = STREAMS}));
}

/* The limit rises until the round fits, so it strikes one allocation after another. */
static void raise_the_limit(member *self) {
    trainer clean = make_trainer(self->rank, 8000, DATA_HALF);
    trainer t = make_trainer(self->rank, 8000, DATA_HALF);
    pulse_config config = PULSE_CONFIG_INIT;
    config.algorithm = *(pulse_algorithm *)self->context;
    EXPECT_OK(pulse_comm_set_config(self->comm, &config));
    EXPECT_OK(trainer_step(&clean, self->comm));
    size_t limit = 1;
    for (pulse_status status = PULSE_ERROR_MEMORY; status == PULSE_ERROR_MEMORY; limit += 500) {
        EXPECT(is_unchanged(&t));
        config.workspace_limit = self->rank == 1 ? limit : 0;
        EXPECT_OK(pulse_comm_set_config(self->comm, &config));
        status = trainer_step(&t, self->comm);
        EXPECT(self->rank != 1 || stats_of(self->comm).workspace_bytes <= limit);
        if (status != PULSE_OK)
            EXPECT_STATUS(status, PULSE_ERROR_MEMORY, "rank 1: the round needs more");
    }
    EXPECT(limit > 20000 && trainers_equal(&t, &clean));
    free_trainer(&t);
    free_trainer(&clean);
}

static void alternate_sizes(member *self) {
    trainer small = make_trainer(self->rank, 200000, DATA_TRAINING);
    trainer large = make_trainer(self->rank, 2 << 20, DATA_TRAINING);
    pulse_config config = PULSE_CONFIG_INIT;
    config.threads = 1;
    EXPECT_OK(pulse_comm_set_config(self->comm, &config));
    EXPECT_OK(
        pulse_allreduce(large.grad, large.out, NULL, NULL, large.count, PULSE_SUM, self->comm));
    config.workspace_limit = stats_of(self->comm).workspace_bytes;
    EXPECT_OK(pulse_comm_set_config(self->comm, &config));
    for (int round = 0; round < 4; round++) {
        trainer *t = round % 2 ? &large : &small;
        EXPECT_OK(pulse_allreduce(t->grad, t->out, NULL, NULL, t->count, PULSE_SUM, self->comm));
    }
    free_trainer(&small);
    free_trainer(&large);
}

Test(memory, a_round_that_fits_its_limit_still_fits_after_one_of_another_size) {
    cr_assert(run_team((team){.ranks = 2, .body = alternate_sizes}));
}

Test(memory, a_limit_reached_anywhere_fails_all_ranks_cleanly) {
    for (pulse_algorithm a = PULSE_ALGORITHM_ALLGATHER; a <= PULSE_ALGORITHM_SPLIT; a++)
        cr_assert(run_on_each_transport(
            (team){.ranks = 3, .body = raise_the_limit, .context = &a, .small_windows = true}));
}

/* Rank 2 begins only once the others have done all that they can without it. */
static void run_ahead(member *self) {
    const size_t limit = 32 << 20;
    trainer t = make_trainer(self->rank, 4 << 20, DATA_DENSE);
    pulse_config config = PULSE_CONFIG_INIT;
    config.codec = PULSE_CODEC_FAST;
    config.algorithm = PULSE_ALGORITHM_ALLGATHER;
    config.workspace_limit = limit;
    config.threads = 1;
    EXPECT_OK(pulse_comm_set_config(self->comm, &config));
    const pulse_allreduce_tensor tensor = {t.grad, t.out, NULL, NULL, t.count};
    pulse_round *round = NULL;
    if (self->rank != 2)
        EXPECT_OK(pulse_allreduce_begin(&tensor, 1, PULSE_SUM, self->comm, &round));
    for (int turn = 0, done; turn < 20; turn++) {
        if (round)
            EXPECT_OK(pulse_round_test(round, &done));
        team_barrier(self);
    }
    /* A quarter of the limit, and one window more for each peer, of the 32 MiB that are to go. */
    size_t most = limit / 4 + 2 * (2 << 20) + 4096;
    EXPECT_THAT(*self->bytes_sent < most, "%zu bytes were sent", *self->bytes_sent);
    EXPECT(atomic_load(&self->comm->in_flight.used) < 2 * most);
    team_barrier(self);
    if (!round)
        EXPECT_OK(pulse_allreduce_begin(&tensor, 1, PULSE_SUM, self->comm, &round));
    EXPECT_OK(pulse_round_commit(round));
    EXPECT(stats_of(self->comm).round_trips >= 2 || self->rank == 2);
    EXPECT(atomic_load(&self->comm->in_flight.used) == 0);
    free_trainer(&t);
}

Test(memory, ranks_that_are_ahead_stop_at_the_budget) {
    cr_assert(run_team((team){.ranks = 3, .body = run_ahead}));
    cr_assert(run_team((team){.ranks = 3, .body = run_ahead, .transport = STREAMS}));
}

static size_t heap_in_use(member *self) {
    team_barrier(self);
    struct mallinfo2 heap = mallinfo2();
    team_barrier(self);
    return heap.uordblks + heap.hblkhd;
}

/* The updates differ from round to round, and one round in a hundred fails. */
static void go_on_and_on(member *self) {
    trainer t = make_trainer(self->rank, 4000, DATA_TRAINING);
    rng random = {(uint64_t)self->rank};
    size_t warm = 0;
    for (int round = 0; round < 10000; round++) {
        for (size_t i = 0; i < t.count; i += 3)
            t.local[i] = random_local(&random, DATA_TRAINING, t.theta[i]);
        t.count -= round % 100 == 0 && self->rank == 1;
        EXPECT(trainer_step(&t, self->comm) == (round % 100 ? PULSE_OK : PULSE_ERROR_MISMATCH));
        t.count = 4000;
        if (round == 1000)
            warm = heap_in_use(self);
    }
    size_t last = heap_in_use(self);
    EXPECT_THAT(last < warm + 65536, "from %zu bytes to %zu", warm, last);
    free_trainer(&t);
}

Test(memory, it_is_flat_over_ten_thousand_rounds) {
    if (mallinfo2().uordblks == 0)
        cr_skip_test("a sanitizer has replaced the allocator");
    cr_assert(run_team((team){.ranks = 3, .body = go_on_and_on, .transport = BLOCKING_EXCHANGES}));
}
