/* A chunk's changes to bytes and back. docs/patch-format.md has the format. */
#ifndef PL_STEPS_H
#define PL_STEPS_H

#include "kernels/kernels.h"

enum {
    PL_MOST_CHANGES = 1 << 19, /* in a chunk */
    PL_STEPS_SLACK = 64        /* bytes that the writer may scribble past its room */
};

/* By grade, and then in the order of the elements. */
typedef struct pl_changes {
    uint8_t floor;
    size_t count;
    uint32_t ends[PL_GRADES];
    uint32_t *ordinals; /* how many elements of its grade come before each */
    int64_t *steps;
} pl_changes;

static inline uint32_t pl_grade_start(const pl_changes *changes, unsigned grade) {
    return grade == 0 ? 0 : changes->ends[grade - 1];
}

/* Sets all but the lists, from how many of the changed elements have each exponent. */
void pl_plan_grades(const uint32_t exponents[256], size_t count, pl_changes *changes);

/* In both, `scratch` has lists as long as the changes. */

/* Returns the size, or 0 if that would pass `room`. */
size_t pl_write_steps(const pl_changes *changes, pl_changes scratch, uint8_t *out, size_t room);

/* changes->count says how many there must be. Any bytes are safe: this returns false if they are
 * malformed. A grade's ordinals rise, but may be too large for the chunk. */
bool pl_read_steps(pl_span bytes, pl_changes scratch, pl_changes *changes);

#endif
