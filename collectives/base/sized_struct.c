#include "base/sized_struct.h"

bool pl_check_struct_size(size_t size, size_t expected, const char *init, pl_error *error) {
    return size == expected ||
           pl_fail(error, PULSE_ERROR_ARGUMENT,
                   "a struct's size field is %zu; initialise it with %s, and compile against the "
                   "headers of pulseloco %s, where it is %zu",
                   size, init, pulse_version(), expected);
}
