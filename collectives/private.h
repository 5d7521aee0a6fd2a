/* What the companion libraries need of libpulseloco. This is outside the public ABI: the table is
 * given only to a library of the same version, which may then also look inside a communicator. */
#ifndef PL_PRIVATE_H
#define PL_PRIVATE_H

#include "allreduce/round.h"
#include "allreduce/state.h"
#include "base/interrupt.h"
#include "sync/pipeline.h"
#include "update/updater.h"

#define PL_QUOTE(text) #text
#define PL_DOTTED(major, minor, patch) PL_QUOTE(major) "." PL_QUOTE(minor) "." PL_QUOTE(patch)
#define PL_VERSION PL_DOTTED(PULSE_VERSION_MAJOR, PULSE_VERSION_MINOR, PULSE_VERSION_PATCH)

typedef struct pl_private {
    pulse_status (*refuse)(pulse_status status, const char *format, ...) PL_PRINTF(2, 3);
    pulse_status (*report)(const pl_error *error);
    pulse_status (*check_idle)(const pulse_comm *comm);
    pulse_status (*fail_on_all_ranks)(pulse_comm *comm, pulse_status status, const char *message);
    pulse_status (*run_round)(pulse_comm *comm, pl_call call);
    pulse_status (*begin_round)(pulse_comm *comm, pl_call call, pulse_round **handle);
    /* Waits for the exchange that is under way, if any. Fails if the link has. */
    bool (*finish_exchange)(pl_link *link, pl_error *error);
    pulse_sync *(*make_sync)(int threads, const pl_sync_backend *backend, pl_error *error);
    bool (*interrupted)(void);
    pulse_updater *(*make_updater)(int threads, const pl_update_backend *backend, pl_error *error);
    bool (*blame_value)(const pl_shards *shards, size_t shard, const char *what, size_t index,
                        float value, pl_error *error);
} pl_private;

/* Pass PL_VERSION. Returns NULL, with pulse_last_error set, if this library is of another. */
PULSE_API const pl_private *pulse_private_table(const char *version);

/* For making a transport. A config that is not valid is refused later, on all ranks together. */
static inline int64_t pl_timeout_of(const pulse_config *config) {
    const pulse_config defaults = PULSE_CONFIG_INIT;
    bool usable = config && config->size == sizeof *config && config->timeout_ms >= 0;
    return (usable ? config : &defaults)->timeout_ms;
}

#endif
