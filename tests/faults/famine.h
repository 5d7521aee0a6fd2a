/* Makes allocations fail, in the program that links this, and in all its libraries. */
#ifndef FAMINE_H
#define FAMINE_H

#include <stdbool.h>
#include <stddef.h>

typedef struct famine {
    size_t at;        /* the allocation that fails, counted from 0 */
    bool lasts;       /* so do all after it */
    const char *only; /* unless NULL, part of the name of the libraries whose allocations count */
    size_t seen;
} famine;

/* For the calling thread, until it is called with NULL. It spares memalign. */
void suffer(famine *plan);

static inline bool has_struck(const famine *plan) {
    return plan->seen > plan->at;
}

#endif
