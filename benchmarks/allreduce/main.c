/* pulseloco-bench. The contenders take turns within each iteration, so that the machine's drift
 * touches both alike. */
#include <stdio.h>
#include <stdlib.h>

#include "contenders.h"
#include "table.h"

/* In microseconds: this rank's time, and the slowest rank's. */
typedef struct timing {
    double own;
    double slowest;
} timing;

static double over_ranks(double value, MPI_Op op) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, op, MPI_COMM_WORLD);
    return value;
}

static timing time_call(const arena *buffers, void (*call)(const arena *)) {
    reset(buffers);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    call(buffers);
    double own = 1e6 * (MPI_Wtime() - start);
    return (timing){own, over_ranks(own, MPI_MAX)};
}

static void add_figures(const arena *buffers, timing ours, timing dense, row *result) {
    pulse_stats stats = PULSE_STATS_INIT;
    pulse_comm_get_stats(buffers->comm, &stats);
    const double figures[FIGURES] = {
        [LATENCY_US] = ours.own,
        [MPI_LATENCY_US] = dense.own,
        [DENSITY] = (double)stats.entries_sent / (double)stats.elements,
        [UNION] = (double)stats.entries_union / (double)stats.elements,
        [BYTES_SENT] = (double)stats.bytes_sent,
        [DENSE_RING_BYTES] = (double)stats.dense_ring_bytes,
        [WORKSPACE_BYTES] = (double)stats.workspace_bytes,
        [SELECT_US] = 1e6 * stats.select_seconds,
        [ENCODE_US] = 1e6 * stats.encode_seconds,
        [DECODE_US] = 1e6 * stats.decode_seconds,
        [WAIT_US] = 1e6 * stats.wait_seconds,
        [COMMIT_US] = 1e6 * stats.commit_seconds,
    };
    for (int i = 0; i < FIGURES; i++)
        result->means[i] += figures[i] / result->iterations;
    result->algorithm = stats.algorithm;
}

static row measure(arena *buffers, size_t size) {
    const options *settings = buffers->settings;
    bool large = size > 1 << 20;
    int warmup = settings->warmup >= 0 ? settings->warmup : large ? 2 : 10;
    row result = {.size = size / sizeof(float) * sizeof(float),
                  .iterations = settings->iterations > 0 ? settings->iterations
                                : large                  ? 10
                                                         : 100};
    size_t iterations = (size_t)result.iterations;
    double *speedups = allocate_touched(2 * iterations, sizeof *speedups);
    double *against_flat = speedups + iterations;
    set_count(buffers, size / sizeof(float));
    for (int i = -warmup; i < result.iterations; i++) {
        timing flat = settings->tensors ? time_call(buffers, run_flat) : (timing){0};
        timing dense = time_call(buffers, run_dense);
        timing ours = time_call(buffers, settings->tensors ? run_list : run_flat);
        if (i < 0)
            continue;
        add_figures(buffers, ours, dense, &result);
        speedups[i] = dense.slowest / ours.slowest;
        against_flat[i] = flat.slowest / ours.slowest;
    }
    result.exact = !settings->validate || results_are_exact(buffers);
    result.speedup = median(speedups, iterations);
    result.against_flat = median(against_flat, iterations);
    result.min_latency_us = over_ranks(result.means[LATENCY_US], MPI_MIN);
    result.max_latency_us = over_ranks(result.means[LATENCY_US], MPI_MAX);
    for (int i = 0; i < FIGURES; i++)
        result.means[i] = over_ranks(result.means[i], MPI_SUM) / pulse_comm_size(buffers->comm);
    free(speedups);
    return result;
}

static int run(const options *settings, bool speaks) {
    pulse_comm *comm;
    if (pulse_comm_from_mpi(MPI_COMM_WORLD, &settings->config, &comm) != PULSE_OK) {
        if (speaks)
            fprintf(stderr, "pulseloco-bench: %s\n", pulse_last_error());
        return 1;
    }
    if (speaks)
        print_head(settings, comm);
    arena buffers = make_arena(settings, comm);
    bool exact = true;
    for (size_t size = settings->min_size; size <= settings->max_size; size *= 2) {
        row result = measure(&buffers, size);
        exact &= result.exact;
        if (speaks)
            print_row(settings, &result, size == settings->min_size);
    }
    if (speaks)
        print_foot(settings);
    free_arena(&buffers);
    pulse_comm_destroy(comm);
    return exact ? 0 : 1;
}

int main(int argc, char **argv) {
    int provided;
    int rank;
    options settings;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int status = parse_options(argc, argv, rank == 0, &settings);
    if (status < 0)
        status = run(&settings, rank == 0);
    MPI_Finalize();
    return status;
}
