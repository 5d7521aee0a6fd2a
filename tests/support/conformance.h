/* What every instruction set must pass, whether it runs natively or emulated. */
#ifndef CONFORMANCE_H
#define CONFORMANCE_H

#include "kernels/kernels.h"

/* Compares each kernel with the scalar one. */
bool kernels_match_scalar(const pl_kernels *kernels);

/* Runs random trials with 1 to 8 ranks, and this many for each. Sets PULSELOCO_ISA. */
bool rounds_match_definition(const char *isa, int trials);

#endif
