/* A patch stack is a checkpoint with patches on top. Its result is read a chunk at a time, through
 * all of them. On a long route the stack is flattened now and then into a temporary file, which
 * bounds its memory and open files. */
#ifndef CLI_PATCH_STACK_H
#define CLI_PATCH_STACK_H

#include "key_set.h"
#include "source.h"
#include "sync/chain.h"
#include "sync/pipeline.h"

typedef struct patch_stack {
    const pl_checkpoint *top; /* The result so far. It has digests, or is NULL. */
    /* The latest checkpoint in the stack that has files. */
    const pl_checkpoint *layout;
    const pulse_patch *last; /* This patch's result is the top. */
    pl_store patches;        /* This array holds pointers to the open patches. */
    uint64_t cost;           /* The open patches take about this many bytes. */
    key_set removed;         /* The text_keys of the files that any patch removed. It is sorted. */

    /* This many of the route's entries were flattened, and come before the open patches. */
    size_t flattened;
    pl_store scratch; /* This temporary file holds the flattened result. */
    /* These patches described the top and the layout at the last flattening. Their parts now lie in
     * `scratch`. */
    pulse_patch *flat[2];
    bool cannot_flatten;

    source result;
    pulse_patch *side_files; /* The chain's, if the result has any of them. */
    bool has_new_header;     /* No layout fitted, so the result is one newly laid out file. */
} patch_stack;

/* `bottom` has digests, or is NULL. */
patch_stack start_patch_stack(const pl_checkpoint *bottom);
void free_patch_stack(patch_stack *self);

/* Puts a patch on top. The stack owns the patch afterwards, even if this fails. */
bool push_patch(patch_stack *self, pulse_patch *patch, pl_error *error);

/* Pushes each entry of a route. If an entry is at fault, it marks that one bad in the chain and
 * returns false with no error set, so that pl_follow tries another route. */
bool push_route(pulse_sync *sync, patch_stack *self, pl_chain *chain, pl_route route,
                pl_error *error);
/* Handles a failure to read the result, and always returns false. It marks the entries at fault as
 * push_route does. If there are none, it copies `cause` to `error`. */
bool mark_bad_entries(const patch_stack *self, pl_chain *chain, pl_route route,
                      const pl_error *cause, pl_error *error);

#endif
