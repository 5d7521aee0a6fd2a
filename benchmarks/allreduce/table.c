#include "table.h"

#include <stdio.h>

void print_head(const options *settings, const pulse_comm *comm, const char *baseline) {
    const pulse_config *config = &settings->config;
    static const char *const calls[2][2] = {{"pulse_allreduce", "pulse_outer_step"},
                                            {"pulse_cuda_allreduce", "pulse_cuda_outer_step"}};
    const char *call = calls[settings->cuda][settings->fused];
    pulse_stats stats = PULSE_STATS_INIT;
    pulse_comm_get_stats(comm, &stats);
    stats.isa = settings->cuda ? "cuda" : stats.isa;
    if (settings->json) {
        printf("{\"version\": \"%s\", \"call\": \"%s\", \"ranks\": %d, \"isa\": \"%s\", "
               "\"threads\": %d, \"codec\": \"%s\", \"mantissa_bits\": %d, \"gate_scale\": %g, "
               "\"dither\": %g, \"lean\": %s, \"tensors\": %zu, \"results\": [",
               pulse_version(), call, pulse_comm_size(comm), stats.isa, stats.threads,
               codec_names[config->codec], config->mantissa_bits, config->gate_scale,
               config->dither, settings->lean ? "true" : "false",
               settings->tensors ? settings->tensors : 1);
        return;
    }
    printf("# pulseloco Allreduce Latency Test v%s\n# Datatype: MPI_FLOAT.\n"
           "# %s%s against %s\n"
           "# ranks %d, isa %s, threads %d, codec %s, mantissa_bits %d, gate_scale %g, dither %g\n",
           pulse_version(), call, settings->lean ? ", lean," : "",
           settings->replay    ? "pulse_apply"
           : settings->updates ? "pulse_select + pulse_apply"
                               : baseline,
           pulse_comm_size(comm), stats.isa, stats.threads, codec_names[config->codec],
           config->mantissa_bits, config->gate_scale, config->dither);
    if (settings->updates)
        return;
    printf("%-10s%18s", "# Size", "Avg Latency(us)");
    if (settings->full)
        printf("%18s%18s%12s", "Min Latency(us)", "Max Latency(us)", "Iterations");
    if (settings->validate)
        printf("%12s", "Validation");
    printf("%18s%10s%12s%12s%12s%11s%s%s\n",
           settings->cuda ? "NCCL Latency(us)" : "MPI Latency(us)", "Speed-up", "Density(%)",
           "Bytes Sent", "Ring Bytes", "Algorithm", settings->tensors ? "  Against Flat" : "",
           settings->lean ? "  Against Residual" : "");
}

static void print_json_row(const options *settings, const row *result, bool first) {
    static const char *const names[FIGURES] = {"avg_latency_us",
                                               "dense_latency_us",
                                               "density",
                                               "union",
                                               "bytes_sent",
                                               "dense_ring_bytes",
                                               "workspace_bytes",
                                               "select_us",
                                               "encode_us",
                                               "decode_us",
                                               "wait_us",
                                               "commit_us",
                                               "round_trips",
                                               "link_round_trip_us",
                                               "link_bytes_per_second"};
    printf("%s\n  {\"size\": %zu, \"iterations\": %d, \"speedup\": %.4g", first ? "" : ",",
           result->size, result->iterations, result->speedup);
    for (int i = 0; i < FIGURES; i++)
        printf(", \"%s\": %.*f", names[i], i == DENSITY || i == UNION ? 6 : 1, result->means[i]);
    printf(", \"min_latency_us\": %.1f, \"max_latency_us\": %.1f, \"algorithm\": \"%s\"",
           result->min_latency_us, result->max_latency_us, algorithm_names[result->algorithm]);
    if (settings->tensors)
        printf(", \"against_flat\": %.4g", result->against_flat);
    if (settings->lean)
        printf(", \"against_residual\": %.4g", result->against_residual);
    if (settings->validate)
        printf(", \"validation\": \"%s\"", result->exact ? "Pass" : "Fail");
    printf("}");
}

static void print_text_row(const options *settings, const row *result) {
    const double *means = result->means;
    printf("%-10zu%18.2f", result->size, means[LATENCY_US]);
    if (settings->full)
        printf("%18.2f%18.2f%12d", result->min_latency_us, result->max_latency_us,
               result->iterations);
    if (settings->validate)
        printf("%12s", result->exact ? "Pass" : "Fail");
    printf("%18.2f%10.2f%12.2f%12.0f%12.0f%11s", means[DENSE_LATENCY_US], result->speedup,
           100 * means[DENSITY], means[BYTES_SENT], means[DENSE_RING_BYTES],
           algorithm_names[result->algorithm]);
    if (settings->tensors)
        printf("%14.2f", result->against_flat);
    if (settings->lean)
        printf("%18.2f", result->against_residual);
    printf("\n");
}

void print_row(const options *settings, const row *result, bool first) {
    if (settings->json)
        print_json_row(settings, result, first);
    else
        print_text_row(settings, result);
    fflush(stdout);
}

void print_foot(const options *settings) {
    if (settings->json)
        printf("\n]}\n");
}
