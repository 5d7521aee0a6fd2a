/* Writes a checkpoint, which appears whole or not at all. */
#ifndef CLI_EXPORT_H
#define CLI_EXPORT_H

#include "sync/sweep.h"

/* Whether a file that the new checkpoint lacks was an older one's, and so may go. */
typedef bool (*is_obsolete)(void *context, const char *path);

/* Fails unless the checkpoint can take the target's place with nothing else lost. With `obsolete`
 * NULL, anything in a folder may go. */
bool check_target(const pl_checkpoint *checkpoint, const char *target, is_obsolete obsolete,
                  void *context, pl_error *error);

/* Each part is checked against its digest, unless it has none. With `target` NULL
 * that is all. */
bool export_checkpoint(pulse_sync *sync, const pl_checkpoint *checkpoint, const char *target,
                       pl_error *error);

#endif
