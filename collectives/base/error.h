/* A status with its sentence, and the calling thread's last one. */
#ifndef PL_ERROR_H
#define PL_ERROR_H

#include <stdbool.h>

#include "pulseloco.h"

#define PL_PRINTF(string, first) __attribute__((format(printf, string, first)))

enum {
    PL_ERROR_TEXT = 320
};

typedef struct pl_error {
    pulse_status status;
    char text[PL_ERROR_TEXT];
} pl_error;

/* Records a failure unless one is there already: the first cause is the one to tell. Returns
 * false, for `return pl_fail(...)`. */
bool pl_fail(pl_error *error, pulse_status status, const char *format, ...) PL_PRINTF(3, 4);

/* Both set what pulse_last_error gives on this thread, and return the status. */
pulse_status pl_report(const pl_error *error);
pulse_status pl_refuse(pulse_status status, const char *format, ...) PL_PRINTF(2, 3);

#endif
