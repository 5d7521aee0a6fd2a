/* Settings, from the caller's structs and the environment. */
#ifndef PL_CONFIG_H
#define PL_CONFIG_H

#include "kernels/kernels.h"

/* Indexed by the public enums, and ended by NULL. */
extern const char *const pl_codec_names[];
extern const char *const pl_algorithm_names[];

/* Copies and checks the caller's config, or gives the defaults if `given` is NULL. On failure
 * *config is unchanged. */
bool pl_read_config(const pulse_config *given, int rank, pulse_config *config, pl_error *error);

/* Checks only mantissa_bits, gate_scale and dither. */
bool pl_check_rule(const pulse_config *config, pl_error *error);

typedef struct pl_environment {
    const pl_kernels *kernels;
    pulse_log_level log_level;
} pl_environment;

/* Reads PULSELOCO_ISA and PULSELOCO_LOG. On failure *environment still has usable defaults. */
bool pl_read_environment(int rank, pl_environment *environment, pl_error *error);

#endif
