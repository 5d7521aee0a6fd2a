/* pulseloco-bench. The contenders take turns within each iteration, so that the machine's drift
 * touches both alike. */
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "contenders.h"
#include "halves.h"
#include "table.h"
#include "world.h"

/* In microseconds: this rank's time, and the slowest rank's. */
typedef struct timing {
    double own;
    double slowest;
} timing;

static timing time_call(const arena *field, void (*call)(const arena *)) {
    reset(field);
    world_barrier();
    double start = pl_now();
    call(field);
    double own = 1e6 * (pl_now() - start);
    return (timing){own, over_ranks(own, WORLD_MAX)};
}

static void add_figures(const arena *field, timing ours, timing dense, row *result) {
    pulse_stats stats = PULSE_STATS_INIT;
    pulse_comm_get_stats(field->comm, &stats);
    const double figures[FIGURES] = {
        [LATENCY_US] = ours.own,
        [DENSE_LATENCY_US] = dense.own,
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
        [ROUND_TRIPS] = stats.round_trips,
        [LINK_ROUND_TRIP_US] = 1e6 * stats.link_round_trip_seconds,
        [LINK_BYTES_PER_SECOND] = stats.link_bytes_per_second,
    };
    for (int i = 0; i < FIGURES; i++)
        result->means[i] += figures[i] / result->iterations;
    result->algorithm = stats.algorithm;
}

static row measure(arena *field, size_t size) {
    const options *settings = field->settings;
    row result = {.size = size / sizeof(float) * sizeof(float),
                  .iterations = iterations_at(settings, size)};
    size_t iterations = (size_t)result.iterations;
    double *speedups = allocate_touched(3 * iterations, sizeof *speedups);
    double *against_flat = speedups + iterations;
    double *against_residual = against_flat + iterations;
    void (*run_ours)(const arena *) = settings->tensors ? run_list : run_flat;
    for (int i = -warmup_at(settings, size); i < result.iterations; i++) {
        set_call(field, size / sizeof(float), false);
        timing with_residual = settings->lean ? time_call(field, run_ours) : (timing){0};
        set_call(field, size / sizeof(float), settings->lean);
        timing flat = settings->tensors ? time_call(field, run_flat) : (timing){0};
        timing dense = time_call(field, field->place->run_dense);
        timing ours = time_call(field, run_ours);
        if (i < 0)
            continue;
        add_figures(field, ours, dense, &result);
        speedups[i] = dense.slowest / ours.slowest;
        against_flat[i] = flat.slowest / ours.slowest;
        against_residual[i] = with_residual.slowest / ours.slowest;
    }
    result.exact = !settings->validate || results_are_exact(field);
    result.speedup = median(speedups, iterations);
    result.against_flat = median(against_flat, iterations);
    result.against_residual = median(against_residual, iterations);
    result.min_latency_us = over_ranks(result.means[LATENCY_US], WORLD_MIN);
    result.max_latency_us = over_ranks(result.means[LATENCY_US], WORLD_MAX);
    for (int i = 0; i < FIGURES; i++)
        result.means[i] = over_ranks(result.means[i], WORLD_SUM) / world_size();
    free(speedups);
    return result;
}

static bool time_rounds(arena *field, bool speaks) {
    const options *settings = field->settings;
    bool exact = true;
    for (size_t size = settings->min_size; size <= settings->max_size; size *= 2) {
        row result = measure(field, size);
        exact &= result.exact;
        if (speaks)
            print_row(settings, &result, size == settings->min_size);
    }
    return exact;
}

static int refuse(const char *reason, bool speaks) {
    if (speaks)
        fprintf(stderr, "pulseloco-bench: %s\n", reason);
    return 1;
}

static int run(const options *settings, bool speaks) {
    const place *where = settings->cuda ? on_gpu : &on_host;
    pulse_comm *comm;
    if (!where)
        return refuse("it was built without CUDA", speaks);
    if (settings->updates && settings->cuda)
        return refuse("--updates and --replay need buffers on the host", speaks);
    if (where->connect(&settings->config, &comm) != PULSE_OK)
        return refuse(pulse_last_error(), speaks);
    if (speaks)
        print_head(settings, comm, settings->fused ? where->fused_baseline : where->baseline);
    arena field = make_arena(settings, where, comm);
    bool exact = (settings->updates ? time_halves : time_rounds)(&field, speaks);
    if (where->time_kernels)
        where->time_kernels(&field, speaks);
    if (speaks)
        print_foot(settings);
    free_arena(&field);
    where->disconnect(comm);
    return exact ? 0 : 1;
}

int main(int argc, char **argv) {
    options settings;
    world_start(&argc, &argv);
    int status = parse_options(argc, argv, world_rank() == 0, &settings);
    if (status < 0)
        status = run(&settings, world_rank() == 0);
    world_end();
    return status;
}
