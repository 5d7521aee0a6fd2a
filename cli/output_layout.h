/* Chooses the files that a patch stack's result is written as. */
#ifndef CLI_OUTPUT_LAYOUT_H
#define CLI_OUTPUT_LAYOUT_H

#include "patch_stack.h"

/* Fills self->result with the files to write. Weights that were published from memory keep the
 * latest file layout, if that fits them. Otherwise they become one safetensors file, which goes
 * inside the target if that is a folder, with those of the chain's side files that the folder
 * lacks. `chain` may be NULL. */
bool lay_out_result(patch_stack *self, const pl_chain *chain, const char *target, pl_error *error);

#endif
