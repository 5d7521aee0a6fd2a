/* The instruction set and the threads of an object that has no communicator to take them from. */
#ifndef PL_KERNELS_LOCAL_SETTINGS_H
#define PL_KERNELS_LOCAL_SETTINGS_H

#include "base/error.h"
#include "kernels/kernels.h"

/* Returns the kernels that PULSELOCO_ISA allows, and replaces a *threads of 0 with the default.
 * Returns NULL if either setting is invalid. */
const pl_kernels *pl_local_settings(int *threads, pl_error *error);

#endif
