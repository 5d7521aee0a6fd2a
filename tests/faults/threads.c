/* For ThreadSanitizer. Two teams run at once in one process, with pools of threads and rounds in
 * the background. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "faults/player.h"
#include "support/team.h"
#include "support/trial.h"

static void reduce(member *self) {
    for (uint64_t seed = 0; seed < 10; seed++) {
        trial plan = random_trial(seed + *(uint64_t *)self->context, 6000);
        plan.config.threads = 3;
        run_trial(self->comm, &plan);
    }
}

static void fail_and_abort(member *self) {
    trainer t = make_trainer(self->rank, 5000, DATA_TRAINING);
    for (int turn = 0; turn < 12; turn++) {
        pulse_round *round;
        EXPECT_OK(trainer_begin(&t, self->comm, &round));
        stats_of(self->comm);
        if (self->rank != turn % self->ranks) {
            pulse_status status = pulse_round_wait(round);
            EXPECT(status == PULSE_OK || status == PULSE_ERROR_ABORTED);
        }
        EXPECT_OK(pulse_round_abort(round));
    }
    t.count -= self->rank == 0;
    EXPECT_STATUS(trainer_step(&t, self->comm), PULSE_ERROR_MISMATCH, "differs");
    free_trainer(&t);
}

static void broadcast(member *self) {
    const game rules = {GAME_BROADCAST, 0, self->ranks, 1200000};
    player own = make_player(&rules, self->rank);
    pulse_sync_destroy(own.sync);
    EXPECT_OK(pulse_sync_create(3, &own.sync));
    prepare_turn(&own);
    EXPECT_OK(take_turn(&own, self->comm));
    free_player(&own);
}

static void do_everything(member *self) {
    reduce(self);
    fail_and_abort(self);
    broadcast(self);
}

static void *run_one_team(void *seed) {
    run_on_each_transport((team){.ranks = 3,
                                 .body = do_everything,
                                 .context = seed,
                                 .any_thread = true,
                                 .small_windows = true});
    return NULL;
}

int main(void) {
    uint64_t seeds[] = {0, 100};
    pthread_t other;
    if (pthread_create(&other, NULL, run_one_team, &seeds[0]) != 0)
        abort();
    run_one_team(&seeds[1]);
    pthread_join(other, NULL);
    printf("2 teams ran, and %d checks failed\n", failed_expectations());
    return failed_expectations() != 0;
}
