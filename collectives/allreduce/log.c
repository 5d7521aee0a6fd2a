#include "allreduce/log.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

static bool wanted(const pulse_comm *comm, pulse_log_level level) {
    return level <= comm->config.log_level || level <= comm->environment.log_level;
}

PL_PRINTF(3, 4)
static void say(const pulse_comm *comm, pulse_log_level level, const char *format, ...) {
    if (!wanted(comm, level))
        return;
    char line[2 * PL_ERROR_TEXT];
    int prefix = snprintf(line, sizeof line, "pulseloco rank %d: ", pulse_comm_rank(comm));
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + prefix, sizeof line - (size_t)prefix, format, arguments);
    va_end(arguments);
    if (comm->config.log)
        comm->config.log(comm->config.log_context, level, line);
    else
        fprintf(stderr, "%s\n", line);
}

void pl_log_settings(const pulse_comm *comm) {
    const pulse_config *config = &comm->config;
    say(comm, PULSE_LOG_INFO,
        "version %s, ranks %d, isa %s, threads %d, codec %s, algorithm %s, mantissa_bits %d, "
        "gate_scale %g",
        pulse_version(), pulse_comm_size(comm), comm->engine.kernels->name,
        pl_pool_threads(comm->engine.pool), pl_codec_names[config->codec],
        pl_algorithm_names[config->algorithm], config->mantissa_bits, config->gate_scale);
}

void pl_log_failure(const pulse_comm *comm) {
    say(comm, PULSE_LOG_WARN, "round %" PRIu64 " failed, with nothing changed: %s",
        comm->exchange.committed + 1, comm->channel.error.text);
}

static double percent(uint64_t part, uint64_t whole) {
    return whole ? 100 * (double)part / (double)whole : 0;
}

void pl_log_commit(pulse_comm *comm) {
    const pulse_stats *stats = &comm->stats;
    double sent = percent(stats->entries_sent, stats->elements);
    say(comm, PULSE_LOG_INFO,
        "round %" PRIu64 ": %s, %" PRIu64 " elements, %.2f%% sent, union %.2f%%, %" PRIu64
        " bytes sent (a dense ring: %" PRIu64 "), residual norm %.3g; ms: select %.1f, encode "
        "%.1f, decode %.1f, wait %.1f, commit %.1f",
        comm->exchange.committed, pl_algorithm_names[stats->algorithm], stats->elements, sent,
        percent(stats->entries_union, stats->elements), stats->bytes_sent, stats->dense_ring_bytes,
        stats->residual_norm, 1e3 * stats->select_seconds, 1e3 * stats->encode_seconds,
        1e3 * stats->decode_seconds, 1e3 * stats->wait_seconds, 1e3 * stats->commit_seconds);

    bool gated = comm->exchange.tensors.form != PL_FORM_LOSSLESS;
    if (gated && sent > 50 && !comm->told_of_density && wanted(comm, PULSE_LOG_WARN)) {
        comm->told_of_density = true;
        say(comm, PULSE_LOG_WARN,
            "%.0f%% of the entries are visible, as at pre-training learning rates. Results are "
            "exact, but such rounds cost about as much as dense ones. This is said once.",
            sent);
    }
}
