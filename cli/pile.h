/* A checkpoint with patches on top. Its result is read a chunk at a time, through all of them, so
 * none of the steps between is ever stored. */
#ifndef CLI_PILE_H
#define CLI_PILE_H

#include "source.h"
#include "sync/chain.h"

typedef struct pile {
    const pl_checkpoint *top;    /* with digests, or NULL */
    const pl_checkpoint *layout; /* the latest that has files */
    pl_store patches;            /* pointers */
    source result;
} pile;

/* `bottom` has digests, or is NULL. */
pile start_pile(const pl_checkpoint *bottom);
void free_pile(pile *self);

/* Takes the patch over, whether or not it fits. */
bool pile_on(pile *self, pulse_patch *patch, pl_error *error);

/* Fails as a pl_traveller does. */
bool pile_route(pile *self, pl_chain *chain, pl_route route, pl_error *error);
/* Does the same with a failure to read the result. */
bool blame_route(const pile *self, pl_chain *chain, pl_route route, const pl_error *cause,
                 pl_error *error);

/* Sets self->result up as files. Weights that came without any keep the last layout that fits them,
 * or else become one safetensors file, beside the target's side files if that is a folder. */
bool lay_out_pile(pile *self, const char *target, pl_error *error);

#endif
