/* Adds a step to a chain. */
#ifndef PL_PUBLISH_H
#define PL_PUBLISH_H

#include "sync/pipeline.h"

/* Does the work of pulse_chain_publish, but does not update the snapshot `base`, which may be NULL.
 * If the step is in the chain, the report gives it, even if the call then fails. If `written` is
 * not NULL and a file is written, it receives that file, open: the patch if there is one, and
 * otherwise the anchor. */
bool pl_publish(pulse_sync *sync, const char *directory, pl_checkpoint *base, pl_checkpoint *next,
                uint64_t step, const pulse_chain_config *config, pulse_sync_report *report,
                pl_store *written, pl_error *error);

#endif
