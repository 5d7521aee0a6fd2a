/* Public structs begin with their own size, which their _INIT macro sets. Any other value there
 * means a struct that was not initialised, or a program compiled against another release. */
#ifndef PL_SIZED_STRUCT_H
#define PL_SIZED_STRUCT_H

#include "base/error.h"

/* Call this before reading or writing any other field of the caller's struct. `init` is the name of
 * its initialiser macro, for the error message. */
#define PL_CHECK_SIZE(given, init, error)                                                          \
    pl_check_struct_size((given)->size, sizeof *(given), #init, error)

bool pl_check_struct_size(size_t size, size_t expected, const char *init, pl_error *error);

#endif
