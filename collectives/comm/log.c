#include "comm/log.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

bool pl_log_is_on(const pulse_comm *comm, pulse_log_level level) {
    return level <= comm->config.log_level || level <= comm->environment.log_level;
}

void pl_log(const pulse_comm *comm, pulse_log_level level, const char *format, ...) {
    if (!pl_log_is_on(comm, level))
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
    pl_log(comm, PULSE_LOG_INFO,
           "version %s, ranks %d, isa %s, threads %d, codec %s, algorithm %s, mantissa_bits %d, "
           "gate_scale %g, dither %g",
           pulse_version(), pulse_comm_size(comm), comm->environment.kernels->name,
           pl_pool_threads(comm->pool), pl_codec_names[config->codec],
           pl_algorithm_names[config->algorithm], config->mantissa_bits, config->gate_scale,
           config->dither);
}

void pl_log_failure(const pulse_comm *comm) {
    if (comm->headers[pulse_comm_rank(comm)].collective == PL_ALLGATHER)
        pl_log(comm, PULSE_LOG_WARN, "an all-gather failed: %s", comm->channel.error.text);
    else
        pl_log(comm, PULSE_LOG_WARN, "round %" PRIu64 " failed: %s", comm->rounds_committed + 1,
               comm->channel.error.text);
}
