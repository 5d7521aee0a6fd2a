/* Publishes tensors that are in memory, and keeps a snapshot of them at the published step. */
#ifndef PL_SNAPSHOT_H
#define PL_SNAPSHOT_H

#include "sync/publish.h"

/* Does the work of pulse_chain_publish. `config` must not be NULL, and `report` must be fresh. */
bool pl_publish_tensors(pulse_sync *sync, const char *directory, const pulse_tensor *snapshot,
                        const pulse_tensor *next, size_t count, uint64_t step,
                        const pulse_chain_config *config, pulse_sync_report *report,
                        pl_error *error);

#endif
