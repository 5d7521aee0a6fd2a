/* Makes allocations fail, in the program that links this, and in all its libraries. */
#ifndef MALLOC_FAULTS_H
#define MALLOC_FAULTS_H

#include <stdbool.h>
#include <stddef.h>

typedef struct malloc_faults {
    size_t at;        /* the allocation that fails, counted from 0 */
    bool lasts;       /* so do all after it */
    const char *only; /* unless NULL, part of the name of the libraries whose allocations count */
    size_t seen;
} malloc_faults;

/* Applies the plan to the calling thread, until this is called with NULL. memalign never fails.
 * Returns the plan that the thread had. */
malloc_faults *inject_malloc_faults(malloc_faults *plan);

static inline bool has_failed_malloc(const malloc_faults *plan) {
    return plan->seen > plan->at;
}

#endif
