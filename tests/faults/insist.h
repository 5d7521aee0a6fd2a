/* For tests that run out of memory, and that have a malloc_faults named `plan`. */
#ifndef INSIST_H
#define INSIST_H

#include "faults/malloc_faults.h"

/* Makes the call with allocations failing. If it fails, `intact` must hold, and it is made again
 * with memory to spare.
 */
#define INSIST(call, intact)                                                                       \
    do {                                                                                           \
        inject_malloc_faults(has_failed_malloc(&plan) ? NULL : &plan);                             \
        pulse_status status = (call);                                                              \
        inject_malloc_faults(NULL);                                                                \
        if (status != PULSE_OK) {                                                                  \
            EXPECT_STATUS(status, PULSE_ERROR_MEMORY, "memory");                                   \
            EXPECT(intact);                                                                        \
            EXPECT_OK(call);                                                                       \
        }                                                                                          \
    } while (0)

#endif
