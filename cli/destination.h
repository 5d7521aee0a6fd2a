/* Says what `pull` or `apply` is to write, and where. */
#ifndef CLI_DESTINATION_H
#define CLI_DESTINATION_H

#include "patch_stack.h"
#include "readers.h"

typedef struct destination {
    const char *path;
    const patch_stack *stack; /* lay_out_result has been called on it. */
    /* The worker or `apply` started from this checkpoint. It has digests, or is NULL. */
    const pl_checkpoint *base;
    pl_chain *chain; /* NULL when a single patch is applied. */
    bool force;
    readers readers; /* Those who may read what the result is made from. */
    /* write_output sets this if it failed because someone else wrote to the path, so that a retry
     * may work. */
    bool changed;
    /* If this is set, the stack has only a result, and the caller has chosen what that replaces:
     * the files with these file_keys. It is sorted. */
    const key_set *replaces;
} destination;

#endif
