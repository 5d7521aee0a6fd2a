#include "allreduce/statistics.h"

#include <inttypes.h>

#include "allreduce/state.h"
#include "base/sized_struct.h"
#include "comm/log.h"
#include "transport/tcp_settings.h"

static double percent(uint64_t part, uint64_t whole) {
    return whole ? 100 * (double)part / (double)whole : 0;
}

/* The settings are looked at only after a round that waited far longer than its round trips. */
static void warn_of_tcp_settings(pulse_comm *comm) {
    const pulse_stats *stats = &comm->allreduce->stats;
    if (comm->allreduce->warned_of_tcp || !pl_log_is_on(comm, PULSE_LOG_WARN) ||
        stats->wait_seconds < (stats->round_trips + 2) * stats->link_round_trip_seconds)
        return;
    const pl_traffic traffic = {.bytes = (double)stats->bytes_sent /
                                         PL_MAX(pulse_comm_size(comm) - 1, 1),
                                .bytes_per_second = stats->link_bytes_per_second,
                                .round_trip = stats->link_round_trip_seconds};
    const char *advice = pl_tcp_advice(pl_read_tcp_settings, traffic);
    if (!advice)
        return;
    comm->allreduce->warned_of_tcp = true;
    pl_log(comm, PULSE_LOG_WARN,
           "TCP seems to hold rounds back, to %.0f Mbit/s on a link with a round trip of %.0f ms: "
           "%s. This is said once.",
           8e-6 * traffic.bytes_per_second, 1e3 * traffic.round_trip, advice);
}

void pl_log_allgather(pulse_comm *comm) {
    const pulse_stats *stats = &comm->allreduce->stats;
    pl_log(comm, PULSE_LOG_INFO,
           "all-gather: %" PRIu64 " bytes sent, %" PRIu64 " received, in %.1f ms; round trips %g",
           stats->bytes_sent, stats->bytes_received, 1e3 * stats->wait_seconds, stats->round_trips);
    warn_of_tcp_settings(comm);
}

void pl_log_commit(pulse_comm *comm) {
    const pulse_stats *stats = &comm->allreduce->stats;
    double sent = percent(stats->entries_sent, stats->elements);
    pl_log(comm, PULSE_LOG_INFO,
           "round %" PRIu64 ": %s, %" PRIu64 " elements, %.2f%% sent, union %.2f%%, %" PRIu64
           " bytes sent (a dense ring: %" PRIu64 "), residual norm %.3g; ms: select %.1f, encode "
           "%.1f, decode %.1f, wait %.1f, commit %.1f; round trips %g",
           comm->rounds_committed, pl_algorithm_names[stats->algorithm], stats->elements, sent,
           percent(stats->entries_union, stats->elements), stats->bytes_sent,
           stats->dense_ring_bytes, stats->residual_norm, 1e3 * stats->select_seconds,
           1e3 * stats->encode_seconds, 1e3 * stats->decode_seconds, 1e3 * stats->wait_seconds,
           1e3 * stats->commit_seconds, stats->round_trips);
    warn_of_tcp_settings(comm);

    const pl_rule *rule = &comm->allreduce->pipeline.round.rule;
    bool gated = rule->form != PL_FORM_LOSSLESS && !rule->dither;
    if (gated && sent > 50 && !comm->allreduce->warned_of_density &&
        pl_log_is_on(comm, PULSE_LOG_WARN)) {
        comm->allreduce->warned_of_density = true;
        pl_log(comm, PULSE_LOG_WARN,
               "%.0f%% of the entries are visible, as at pre-training learning rates. Results are "
               "exact, but such rounds cost about as much as dense ones, which the setting "
               "`dither` avoids. This is said once.",
               sent);
    }
}

pulse_status pulse_comm_get_stats(const pulse_comm *comm, pulse_stats *stats) {
    if (!comm || !stats)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "%s is NULL", comm ? "stats" : "comm");
    pulse_stats ours = comm->allreduce->stats;
    ours.size = sizeof ours;
    ours.workspace_bytes = atomic_load(&comm->workspace.used) + atomic_load(&comm->in_flight.used);
    ours.threads = pl_pool_threads(comm->pool);
    const char *device = comm->allreduce->pipeline.backend->name;
    ours.isa = device ? device : comm->environment.kernels->name;
    pl_error error = {0};
    if (PL_CHECK_SIZE(stats, PULSE_STATS_INIT, &error))
        *stats = ours;
    return pl_report(&error);
}
