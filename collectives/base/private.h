/* What the companion libraries need of libpulseloco. This is outside the public ABI: the table is
 * given only to a library of the same version. */
#ifndef PL_PRIVATE_H
#define PL_PRIVATE_H

#include "base/error.h"

#define PL_QUOTE(text) #text
#define PL_DOTTED(major, minor, patch) PL_QUOTE(major) "." PL_QUOTE(minor) "." PL_QUOTE(patch)
#define PL_VERSION PL_DOTTED(PULSE_VERSION_MAJOR, PULSE_VERSION_MINOR, PULSE_VERSION_PATCH)

typedef struct pl_private {
    pulse_status (*refuse)(pulse_status status, const char *format, ...) PL_PRINTF(2, 3);
} pl_private;

/* Pass PL_VERSION. Returns NULL, with pulse_last_error set, if this library is of another. */
PULSE_API const pl_private *pulse_private_table(const char *version);

#endif
