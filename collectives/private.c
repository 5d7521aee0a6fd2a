#include "private.h"

#include <string.h>

#include "comm/agreement.h"

const char *pulse_version(void) {
    return PL_VERSION;
}

static bool finish_exchange(pl_link *link, pl_error *error) {
    while (link->in_flight && !pl_link_advance(link) && pl_link_may_wait(link))
        pl_link_pause(link, false);
    return link->error.status == PULSE_OK ||
           pl_fail(error, link->error.status, "%s", link->error.text);
}

const pl_private *pulse_private_table(const char *version) {
    static const pl_private table = {
        pl_refuse,      pl_report,       pl_check_idle,   pl_fail_on_all_ranks,
        pl_run_round,   pl_begin_round,  finish_exchange, pl_make_sync,
        pl_interrupted, pl_make_updater, pl_blame_value};
    if (strcmp(version, PL_VERSION) == 0)
        return &table;
    pl_refuse(PULSE_ERROR_MISMATCH,
              "libpulseloco " PL_VERSION " is loaded with a companion library of version %s; "
              "install them together",
              version);
    return NULL;
}
