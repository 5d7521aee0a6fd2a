/* The PULSELOCO_* variables. */
#ifndef SHIM_SETTINGS_H
#define SHIM_SETTINGS_H

#include <stdbool.h>

#include "pulseloco.h"

typedef struct shim_settings {
    pulse_config config;
    bool lossless;
    bool report;
    char error[200]; /* the first variable that is malformed, or empty */
} shim_settings;

shim_settings shim_read_settings(void);

/* Says which PULSELOCO_* variables mean nothing, since they are likely typing errors. */
void shim_warn_of_unknown_variables(void);

#endif
