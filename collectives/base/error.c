#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

bool pl_fail(pl_error *error, pulse_status status, const char *format, ...) {
    if (error->status == PULSE_OK) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(error->text, sizeof error->text, format, arguments);
        va_end(arguments);
        error->status = status;
    }
    return false;
}
