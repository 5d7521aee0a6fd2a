#include "comm/config.h"

#include <stdlib.h>
#include <strings.h>

#include "base/cores.h"
#include "base/sized_struct.h"

const char *const pl_codec_names[] = {"small", "fast", "auto", NULL};
const char *const pl_algorithm_names[] = {"auto", "allgather", "split", NULL};

static bool check_range(const char *name, long long value, long long high, pl_error *error) {
    return (value >= 0 && value <= high) ||
           pl_fail(error, PULSE_ERROR_ARGUMENT, "%s is %lld; it must be from 0 to %lld", name,
                   value, high);
}

static bool check_dither(const pulse_config *config, pl_error *error) {
    if (pl_bits(config->dither) << 1 == 0)
        return true;
    if (pl_dither_code(config->dither) == 0)
        return pl_fail(error, PULSE_ERROR_ARGUMENT,
                       "dither is %.9g; it must be 0, or a power of two from 1/256 to 256",
                       config->dither);
    if (config->mantissa_bits != 23)
        return pl_fail(
            error, PULSE_ERROR_ARGUMENT,
            "dither is %g and mantissa_bits is %d; the dithered rule sends whole quanta, "
            "so leave mantissa_bits at 23",
            config->dither, config->mantissa_bits);
    return config->gate_scale == 1 ||
           pl_fail(error, PULSE_ERROR_ARGUMENT,
                   "dither is %g and gate_scale is %.9g; the dithered rule replaces the gate, so "
                   "leave gate_scale at 1",
                   config->dither, config->gate_scale);
}

bool pl_check_rule(const pulse_config *config, pl_error *error) {
    /* Test the bit pattern, since the caller's floating-point mode may treat subnormals as zero. */
    uint32_t scale = pl_bits(config->gate_scale);
    if (scale == 0 || scale >= 0x7F800000)
        return pl_fail(error, PULSE_ERROR_ARGUMENT,
                       "gate_scale is %g; it must be finite and above 0", config->gate_scale);
    return check_range("mantissa_bits", config->mantissa_bits, 23, error) &&
           check_dither(config, error);
}

static bool check_config(const pulse_config *config, pl_error *error) {
    if (config->timeout_ms < 0)
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "timeout_ms is %lld; use 0 to wait for ever",
                       (long long)config->timeout_ms);
    return pl_check_rule(config, error) &&
           check_range("codec", (int)config->codec, PULSE_CODEC_AUTO, error) &&
           check_range("algorithm", (int)config->algorithm, PULSE_ALGORITHM_SPLIT, error) &&
           check_range("threads", config->threads, PL_MAX_THREADS, error) &&
           check_range("log_level", (int)config->log_level, PULSE_LOG_INFO, error);
}

bool pl_read_config(const pulse_config *given, int rank, pulse_config *config, pl_error *error) {
    pl_error cause = {0};
    if (given && !(PL_CHECK_SIZE(given, PULSE_CONFIG_INIT, &cause) && check_config(given, &cause)))
        return pl_fail(error, cause.status, "rank %d: %s", rank, cause.text);
    *config = given ? *given : (pulse_config)PULSE_CONFIG_INIT;
    return true;
}

static bool read_log_level(int rank, pulse_log_level *level, pl_error *error) {
    static const char *const names[] = {"none", "warn", "info"};
    const char *value = getenv("PULSELOCO_LOG");
    if (!value || !value[0])
        return true;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        if (strcasecmp(value, names[i]) == 0) {
            *level = (pulse_log_level)i;
            return true;
        }
    }
    return pl_fail(error, PULSE_ERROR_ARGUMENT,
                   "rank %d: PULSELOCO_LOG is \"%.64s\"; it must be none, warn or info", rank,
                   value);
}

bool pl_read_environment(int rank, pl_environment *environment, pl_error *error) {
    const char *isa = getenv("PULSELOCO_ISA");
    const char *why;
    *environment = (pl_environment){.kernels = pl_kernels_find(isa, &why)};
    if (environment->kernels)
        return read_log_level(rank, &environment->log_level, error);
    pl_fail(error, PULSE_ERROR_ARGUMENT, "rank %d: PULSELOCO_ISA is \"%.64s\"; %s", rank, isa, why);
    environment->kernels = pl_kernels_find(NULL, &why);
    return false;
}
