#include "base/private.h"

#include <string.h>

const char *pulse_version(void) {
    return PL_VERSION;
}

const pl_private *pulse_private_table(const char *version) {
    static const pl_private table = {.refuse = pl_refuse};
    if (strcmp(version, PL_VERSION) == 0)
        return &table;
    pl_refuse(PULSE_ERROR_MISMATCH,
              "libpulseloco " PL_VERSION " is loaded with a companion library of version %s; "
              "install them together",
              version);
    return NULL;
}
