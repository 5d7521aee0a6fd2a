/* What the packed and the modelled coder have in common. */
#ifndef PL_CODER_H
#define PL_CODER_H

#include "codec/codec.h"

/* Returns the step between the items that an encoder samples. It is odd, so that the samples do not
 * all fall in the same columns of a matrix. */
static inline size_t pl_sample_stride(size_t count, size_t samples) {
    return count <= samples ? 1 : pl_ceil_div(count, samples) | 1;
}

static inline bool pl_malformed(pl_error *error, const char *clause) {
    return pl_fail(error, PULSE_ERROR_CORRUPT, "%s", clause);
}

#endif
