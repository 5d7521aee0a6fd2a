/* Removes the updates and the snapshots that come before a snapshot. Sites may train meanwhile. */
#ifndef PL_RUN_PRUNE_H
#define PL_RUN_PRUNE_H

#include "run/manifest.h"

typedef struct pl_pruned {
    uint64_t updates;   /* files in updates/, with offers and notices */
    uint64_t snapshots; /* files in snapshots/ */
} pl_pruned;

/* With the lock. `base` is the round of a snapshot that has been found intact, and `latest` is the
 * log's last round. Every round from `base` on can still be read, whenever this stops. */
bool pl_prune_run(pl_client *client, const pl_manifest *manifest, uint64_t base, uint64_t latest,
                  pl_pruned *removed, pl_error *error);

#endif
