/* An MPI program that knows pulseloco only by the shim's header. Its argument picks a scenario. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "faults/malloc_faults.h"
#include "pulseloco_shim.h"
#include "support/data.h"
#include "support/definition.h"

enum {
    N = 70000,
    MOST_RANKS = 8
};

static float theta[N];
static float grad[N];
static float out[N];
static float residual[N];
static float old_residual[N];
static float ideal[N];
static int rank;
static int ranks;
static int mantissa_bits = 23;

#define CHECK(condition) check(condition, #condition, __LINE__)

static void check(int holds, const char *condition, int line) {
    if (holds)
        return;
    fprintf(stderr, "program.c:%d: rank %d: failed: %s\n", line, rank, condition);
    MPI_Abort(MPI_COMM_WORLD, 3);
}

static int same(const float *a, const float *b) {
    return memcmp((const void *)a, (const void *)b, sizeof out) == 0;
}

static void draw(data_kind kind) {
    static rng random;
    random.state += (uint64_t)rank + 1;
    for (int i = 0; i < N; i++)
        grad[i] = theta[i] - random_local(&random, kind, theta[i]);
    memcpy(old_residual, residual, sizeof residual);
}

static void sum_in_rank_order(const float *own, MPI_Comm comm) {
    static float all[MOST_RANKS][N];
    int size;
    MPI_Comm_size(comm, &size);
    MPI_Allgather(own, N, MPI_FLOAT, all, N, MPI_FLOAT, comm);
    memset(ideal, 0, sizeof ideal);
    for (int r = 0; r < size; r++)
        for (int i = 0; i < N; i++)
            ideal[i] += all[r][i];
}

static void check_gated(MPI_Comm comm) {
    static float sent[N];
    for (int i = 0; i < N; i++) {
        float s = grad[i] + old_residual[i];
        sent[i] = define_sent(s, theta[i], mantissa_bits, 1);
        old_residual[i] = s - sent[i];
    }
    sum_in_rank_order(sent, comm);
    CHECK(same(out, ideal) && same(residual, old_residual));
}

static void check_dense(MPI_Op op, MPI_Comm comm) {
    PMPI_Allreduce(grad, ideal, N, MPI_FLOAT, op, comm);
    CHECK(same(out, ideal) && same(residual, old_residual));
}

static int reduce(MPI_Comm comm) {
    return MPI_Allreduce(grad, out, N, MPI_FLOAT, MPI_SUM, comm);
}

static void round_is(int gated, MPI_Comm comm) {
    draw(DATA_TRAINING);
    CHECK(reduce(comm) == MPI_SUCCESS);
    if (gated)
        check_gated(comm);
    else
        check_dense(MPI_SUM, comm);
}

/* Each call is a tensor of its own, so blocks and phases count from the start of its slice. */
static void dithered(void) {
    static float quanta[N];
    static float sent[N];
    const int cuts[] = {0, 1001, N};
    CHECK(pulse_shim_bind(out, theta, residual, N) == 1);
    draw(DATA_TRAINING);
    for (int part = 0; part < 2; part++) {
        int first = cuts[part];
        int count = cuts[part + 1] - first;
        MPI_Allreduce(grad + first, out + first, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        define_quanta(theta + first, (size_t)count, 0.25F, quanta + first);
        for (int i = first; i < first + count; i++) {
            sent[i] = define_dithered(grad[i], quanta[i], rank, (size_t)(i - first));
            old_residual[i] = grad[i] - sent[i];
        }
    }
    sum_in_rank_order(sent, MPI_COMM_WORLD);
    CHECK(same(out, ideal) && same(residual, old_residual));
}

static void without_preload(void) {
    CHECK(pulse_shim_bind(out, theta, residual, N) == 0);
    round_is(0, MPI_COMM_WORLD);
    CHECK(pulse_shim_unbind(out) == 0);
}

static void gate(void) {
    round_is(0, MPI_COMM_WORLD);
    CHECK(pulse_shim_bind(out, theta, residual, N) == 1);
    round_is(1, MPI_COMM_WORLD);

    draw(DATA_TRAINING);
    memcpy(out, grad, sizeof out);
    for (int first = 0, count = 1; first < N; first += count, count *= 7) {
        count = count < N - first ? count : N - first;
        MPI_Allreduce(MPI_IN_PLACE, out + first, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    check_gated(MPI_COMM_WORLD);

    CHECK(pulse_shim_bind(out + 5, theta, residual, 0) == 1 && pulse_shim_unbind(out + 5) == 1);
    CHECK(pulse_shim_unbind(out + 1) == 0 && pulse_shim_unbind(out) == 1);
    round_is(0, MPI_COMM_WORLD);
}

static void pass_through(void) {
    CHECK(pulse_shim_bind(out, theta, residual, N - 1) == 1);
    round_is(0, MPI_COMM_WORLD); /* it reaches past the binding */
    CHECK(pulse_shim_bind(out, theta, residual, N) == 1);
    MPI_Allreduce(grad, out, N, MPI_FLOAT, MPI_MAX, MPI_COMM_WORLD);
    check_dense(MPI_MAX, MPI_COMM_WORLD);
    MPI_Allreduce(grad, out, N / 2, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    PMPI_Allreduce(grad, ideal, N / 2, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    CHECK(same(out, ideal));
    float loss = 1e-9F;
    MPI_Allreduce(MPI_IN_PLACE, &loss, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(loss > 1.5e-9F && MPI_Pcontrol(1) == MPI_SUCCESS);

    CHECK(pulse_shim_bind(out, theta, NULL, N) == 0 && pulse_shim_bind(out, out, residual, N) == 0);
    round_is(1, MPI_COMM_WORLD); /* a refusal leaves the old binding */
}

static void communicators(void) {
    MPI_Comm half;
    MPI_Comm bridge;
    MPI_Comm twin;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
    MPI_Intercomm_create(half, 0, MPI_COMM_WORLD, ranks - 1 - (ranks + rank) % 2, 0, &bridge);
    CHECK(pulse_shim_bind(out, theta, residual, N) == 1);
    round_is(0, bridge);
    round_is(1, half);
    round_is(0, MPI_COMM_WORLD);
    MPI_Comm_dup(half, &twin);
    round_is(0, twin);
    round_is(1, half);
    MPI_Comm_free(&bridge);
    MPI_Comm_free(&half);
    round_is(0, twin);
    CHECK(pulse_shim_bind(out, theta, residual, N) == 1);
    round_is(1, twin); /* which is left for MPI_Finalize */
    CHECK(pulse_shim_bind(out, theta, residual, N) == 1);
    round_is(1, MPI_COMM_SELF);
}

static void not_finite(void) {
    CHECK(pulse_shim_bind(out, theta, residual, N) == 1);
    round_is(1, MPI_COMM_WORLD);
    draw(DATA_TRAINING);
    if (rank == ranks - 1) {
        grad[N - 1] = NAN;
        grad[5] = INFINITY;
    }
    memcpy(out, grad, sizeof out);
    MPI_Allreduce(MPI_IN_PLACE, out, N, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    CHECK(isnan(out[N - 1]) && isinf(out[5]));
    check_dense(MPI_SUM, MPI_COMM_WORLD);
    round_is(1, MPI_COMM_WORLD);
}

static void weights_differ(void) {
    CHECK(pulse_shim_bind(out, theta, residual, N) == 1);
    theta[9] += (float)rank;
    draw(DATA_TRAINING);
    char text[MPI_MAX_ERROR_STRING];
    int length;
    int class;
    int code = reduce(MPI_COMM_WORLD);
    MPI_Error_string(code, text, &length);
    MPI_Error_class(code, &class);
    CHECK(class != MPI_SUCCESS && strstr(text, "theta differs") && same(residual, old_residual));
    theta[9] = 0;
    round_is(1, MPI_COMM_WORLD);
}

static void errors_return(void) {
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    weights_differ();
}

static void only_one_binds(void) {
    if (rank == 0)
        pulse_shim_bind(out, theta, residual, N);
    reduce(MPI_COMM_WORLD);
}

/* The others give up on rank 0, which then must not hang either. */
static void one_is_late(void) {
    MPI_Comm group;
    MPI_Comm_dup(MPI_COMM_WORLD, &group);
    MPI_Comm_set_errhandler(group, MPI_ERRORS_RETURN);
    pulse_shim_bind(out, theta, residual, N);
    if (rank != 0)
        CHECK(reduce(group) != MPI_SUCCESS);
    MPI_Barrier(MPI_COMM_WORLD);
    CHECK(reduce(group) != MPI_SUCCESS);
    MPI_Barrier(MPI_COMM_WORLD);
    fprintf(stderr, "nobody hung\n");
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Abort(MPI_COMM_WORLD, 1); /* with a collective stuck, MPI_Finalize may not return */
}

static void lossless(void) {
    for (int bound = 0; bound < 2; bound++) {
        draw(DATA_RARE);
        reduce(MPI_COMM_WORLD);
        sum_in_rank_order(grad, MPI_COMM_WORLD);
        CHECK(same(out, ideal));
        draw(rank == 0 ? DATA_DENSE : DATA_STILL);
        reduce(MPI_COMM_WORLD);
        check_dense(MPI_SUM, MPI_COMM_WORLD);
        CHECK(pulse_shim_bind(out, NULL, NULL, N) == 1);
    }
}

/* Each of the libraries' allocations fails in turn, on one rank. */
static void starve(void) {
    int struck = 0;
    for (malloc_faults plan = {.only = "libpulseloco"}; plan.at == (size_t)struck; plan.at++) {
        MPI_Comm group;
        MPI_Comm_dup(MPI_COMM_WORLD, &group);
        MPI_Comm_set_errhandler(group, MPI_ERRORS_RETURN);
        draw(DATA_TRAINING);
        plan.seen = 0;
        inject_malloc_faults(&plan);
        int worked = pulse_shim_bind(out, theta, residual, N) && reduce(group) == MPI_SUCCESS;
        inject_malloc_faults(NULL);
        if (worked)
            check_gated(group);
        CHECK(worked || (has_failed_malloc(&plan) && same(residual, old_residual)));
        struck += has_failed_malloc(&plan);
        pulse_shim_unbind(out);
        MPI_Comm_free(&group);
    }
    CHECK(struck > 10);
}

static void never_bind(void) {
    round_is(0, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
#define SCENARIO(name)                                                                             \
    { #name, name }
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {SCENARIO(without_preload), SCENARIO(gate),           SCENARIO(pass_through),
                     SCENARIO(communicators),   SCENARIO(not_finite),     SCENARIO(weights_differ),
                     SCENARIO(errors_return),   SCENARIO(only_one_binds), SCENARIO(lossless),
                     SCENARIO(one_is_late),     SCENARIO(never_bind),     SCENARIO(starve),
                     SCENARIO(dithered)};
    int too_early = pulse_shim_bind(out, theta, residual, N);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(!too_early && argc > 1 && ranks <= MOST_RANKS);
    if (argc > 2)
        mantissa_bits = (int)strtol(argv[2], NULL, 10);
    rng random = {1000};
    for (int i = 0; i < N; i++)
        theta[i] = random_weight(&random, DATA_TRAINING);
    for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++) {
        if (strcmp(argv[1], scenarios[i].name) == 0) {
            scenarios[i].run();
            printf("%s passed\n", argv[1]);
        }
    }
    MPI_Finalize();
    return pulse_shim_unbind(out);
}
