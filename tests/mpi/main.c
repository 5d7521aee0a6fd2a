/* The shared libraries under mpirun. With the argument "multiple", MPI allows threads; with
 * "timeout", one rank stays away from a round. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pulseloco_mpi.h"
#include "support/definition.h"
#include "support/gathering.h"
#include "support/trainer.h"
#include "support/trial.h"

static void check_results(pulse_comm *comm) {
    for (uint64_t seed = 0; seed < 30; seed++) {
        trial plan = random_trial(seed, 8000);
        run_trial(comm, &plan);
    }
    trial large = plain_trial(2200001);
    large.rounds = 1;
    large.call = TRIAL_STEP;
    large.nonblocking = true;
    run_trial(comm, &large);
    for (uint64_t seed = 0; seed < 4; seed++)
        EXPECT_OK(gather_and_check(comm, seed, seed == 0 ? 20 << 20 : 1000));
}

static void check_errors(pulse_comm *comm, int rank, int ranks) {
    char culprit[32];
    snprintf(culprit, sizeof culprit, "rank %d", ranks - 1);
    trainer t = make_trainer(rank, 100000, DATA_TRAINING);
    t.local[99999] = rank == ranks - 1 ? NAN : 0;
    save_trainer(&t);
    EXPECT_STATUS(trainer_step(&t, comm), PULSE_ERROR_RANGE, culprit);
    EXPECT(is_unchanged(&t));
    expect_next_round_works(comm);
    free_trainer(&t);

    pulse_config config = PULSE_CONFIG_INIT;
    config.mantissa_bits = rank == ranks - 1 ? 99 : 23;
    pulse_comm *refused;
    EXPECT_STATUS(pulse_comm_from_mpi(MPI_COMM_WORLD, &config, &refused), PULSE_ERROR_ARGUMENT,
                  culprit);
    EXPECT_STATUS(pulse_comm_from_mpi(MPI_COMM_NULL, NULL, &refused), PULSE_ERROR_ARGUMENT,
                  "MPI_COMM_NULL");
}

/* Odd ranks make the caller's collective before the round, and even ranks inside it. */
static void check_isolation(pulse_comm *comm, int rank) {
    trainer t = make_trainer(rank, 100000, DATA_TRAINING);
    pulse_round *round;
    if (rank % 2)
        MPI_Barrier(MPI_COMM_WORLD);
    EXPECT_OK(trainer_begin(&t, comm, &round));
    if (rank % 2 == 0)
        MPI_Barrier(MPI_COMM_WORLD);
    EXPECT_OK(pulse_round_commit(round));
    free_trainer(&t);
}

static void *try_rounds(void *comm) {
    for (uint64_t seed = 0; seed < 10; seed++) {
        trial plan = random_trial(seed, 8000);
        run_trial(comm, &plan);
    }
    return NULL;
}

static void check_threads(int level) {
    pulse_comm *comms[2];
    pthread_t other;
    if (level != MPI_THREAD_MULTIPLE)
        return;
    for (int i = 0; i < 2; i++)
        EXPECT_OK(pulse_comm_from_mpi(MPI_COMM_WORLD, NULL, &comms[i]));
    if (pthread_create(&other, NULL, try_rounds, comms[0]) != 0)
        abort();
    try_rounds(comms[1]);
    pthread_join(other, NULL);
    for (int i = 0; i < 2; i++)
        pulse_comm_destroy(comms[i]);
}

static void check_subgroups(int rank, int ranks) {
    MPI_Comm half;
    pulse_comm *comm;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    if (ranks > 1) {
        MPI_Comm bridge;
        MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, 1 - rank % 2, 0, &bridge);
        EXPECT_STATUS(pulse_comm_from_mpi(bridge, NULL, &comm), PULSE_ERROR_ARGUMENT,
                      "intercommunicator");
        MPI_Comm_free(&bridge);
    }
    EXPECT_OK(pulse_comm_from_mpi(half, NULL, &comm));
    MPI_Comm_free(&half);
    EXPECT(pulse_comm_rank(comm) == rank / 2);
    expect_next_round_works(comm);
    pulse_comm_destroy(comm);
}

static void expect_defined_step(trainer *t, MPI_Comm mpi, pulse_comm *comm) {
    size_t ranks = (size_t)pulse_comm_size(comm);
    trainer ideal = make_trainer(0, t->count, DATA_STILL);
    float *all = allocate(ranks * t->count, sizeof *all);
    rng random = {100 * ranks + (uint64_t)pulse_comm_rank(comm)};
    for (size_t i = 0; i < t->count; i++)
        t->local[i] = random_local(&random, DATA_TRAINING, t->theta[i]);
    memcpy(ideal.theta, t->theta, (size_t)(t->out + t->count - t->theta) * sizeof *all);
    float *own = all + (size_t)pulse_comm_rank(comm) * t->count;
    for (size_t i = 0; i < t->count; i++) {
        float s = (t->theta[i] - t->local[i]) + t->residual[i];
        own[i] = define_sent(s, t->theta[i], 23, 1);
        ideal.residual[i] = s - own[i];
    }
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, all, (int)t->count, MPI_FLOAT, mpi);
    for (size_t i = 0; i < t->count; i++) {
        float total = 0;
        for (size_t rank = 0; rank < ranks; rank++)
            total += all[rank * t->count + i];
        define_nesterov(&ideal.theta[i], &ideal.momentum[i], total / (float)ranks, 0.7F, 0.9F);
        ideal.local[i] = ideal.theta[i];
    }
    EXPECT_OK(trainer_step(t, comm));
    EXPECT(trainers_equal(t, &ideal));
    free_trainer(&ideal);
    free(all);
}

/* After one step the last rank is gone, and rank 0 takes over what it had not sent. Later it is
 * back, with the others' weights and momentum, and a zero residual. */
static void check_restart(pulse_comm *world, int rank, int ranks) {
    trainer t = make_trainer(rank, 5000, DATA_TRAINING);
    int count = (int)t.count;
    bool leaves = rank == ranks - 1;
    expect_defined_step(&t, MPI_COMM_WORLD, world);
    if (leaves)
        MPI_Send(t.residual, count, MPI_FLOAT, 0, 0, MPI_COMM_WORLD);
    if (rank == 0)
        MPI_Recv(t.out, count, MPI_FLOAT, ranks - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (size_t i = 0; i < t.count; i++)
        t.residual[i] = leaves ? 0 : t.residual[i] + (rank == 0 ? t.out[i] : 0);

    for (int returns = 0; returns < 2; returns++) {
        MPI_Comm job;
        pulse_comm *comm;
        MPI_Comm_split(MPI_COMM_WORLD, leaves && !returns ? MPI_UNDEFINED : 0, rank, &job);
        if (job == MPI_COMM_NULL)
            continue;
        MPI_Bcast(t.theta, count, MPI_FLOAT, 0, job);
        MPI_Bcast(t.momentum, count, MPI_FLOAT, 0, job);
        EXPECT_OK(pulse_comm_from_mpi(job, NULL, &comm));
        expect_defined_step(&t, job, comm);
        pulse_comm_destroy(comm);
        MPI_Comm_free(&job);
    }
    free_trainer(&t);
}

static void check_timeout(pulse_comm *comm, int rank) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.timeout_ms = 300;
    EXPECT_OK(pulse_comm_set_config(comm, &config));
    trainer t = make_trainer(rank, 1000, DATA_TRAINING);
    if (rank != 0)
        EXPECT_STATUS(trainer_step(&t, comm), PULSE_ERROR_TIMEOUT, "300 ms");
    EXPECT(is_unchanged(&t));
    free_trainer(&t);
    MPI_Barrier(MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    const char *mode = argc > 1 ? argv[1] : "";
    pulse_comm *comm;
    EXPECT_STATUS(pulse_comm_from_mpi(MPI_COMM_WORLD, NULL, &comm), PULSE_ERROR_ARGUMENT,
                  "MPI_Init");

    int wanted = strcmp(mode, "multiple") == 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED;
    int provided;
    int rank;
    int ranks;
    MPI_Init_thread(&argc, &argv, wanted, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    EXPECT(provided >= wanted);
    if (!EXPECT_OK(pulse_comm_from_mpi(MPI_COMM_WORLD, NULL, &comm)))
        MPI_Abort(MPI_COMM_WORLD, 1);
    if (strcmp(mode, "timeout") == 0) {
        check_timeout(comm, rank);
    } else {
        check_results(comm);
        check_errors(comm, rank, ranks);
        check_isolation(comm, rank);
        check_subgroups(rank, ranks);
        check_threads(provided);
        if (ranks > 1) {
            EXPECT_OK(pulse_comm_set_config(comm, NULL));
            check_restart(comm, rank, ranks);
        }
    }
    pulse_comm_destroy(comm);
    MPI_Finalize();
    return failed_expectations() ? 1 : 0;
}
