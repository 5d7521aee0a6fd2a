#include "kernels/local_settings.h"

#include <stdlib.h>

#include "base/cores.h"

const pl_kernels *pl_local_settings(int *threads, pl_error *error) {
    const char *isa = getenv("PULSELOCO_ISA");
    const char *why;
    const pl_kernels *kernels = pl_kernels_find(isa, &why);
    if (!kernels)
        pl_fail(error, PULSE_ERROR_ARGUMENT, "PULSELOCO_ISA is \"%.64s\"; %s", isa, why);
    if (*threads < 0 || *threads > PL_MAX_THREADS)
        pl_fail(error, PULSE_ERROR_ARGUMENT, "threads is %d; it must be from 0 to %d", *threads,
                PL_MAX_THREADS);
    if (error->status != PULSE_OK)
        return NULL;
    if (*threads == 0) {
        const pl_affinity affinity = pl_own_affinity();
        int cores = pl_cores_usable(&affinity, 1, 0);
        *threads = PL_MIN(cores, PL_MAX_DEFAULT_THREADS);
    }
    return kernels;
}
