/* What the SIMD kernels that select and commit share: reading a round's arrays, and forming s. */
#ifndef PL_INPUTS_H
#define PL_INPUTS_H

#include "kernels/lanes.h"

/* Runs its body for each vector of a word. */
#define EACH_VECTOR(lane)                                                                          \
    _Pragma("GCC unroll 16") for (unsigned(lane) = 0; (lane) < PL_WORD; (lane) += LANES)

enum {
    LINE = 16 /* elements in a cache line */
};

INLINE void fetch_ahead(const float *array, size_t i) {
    if (i % LINE == 0)
        pl_fetch_ahead(array + i);
}

/* Prefetches the arrays that s is formed from. */
INLINE void fetch_inputs(pl_form form, pl_arrays arrays, size_t i) {
    fetch_ahead(arrays.input, i);
    if (pl_has_residual(form))
        fetch_ahead(arrays.residual, i);
    if (pl_is_step(form))
        fetch_ahead(arrays.theta, i);
}

INLINE size_t count_lanes(lanes chosen) {
    return (size_t)__builtin_popcount(chosen);
}

INLINE floats shorten(floats x, uint32_t unit) {
    return (floats)(((uints)x + unit / 2) & -unit);
}

INLINE floats form_s(pl_form form, pl_arrays arrays, size_t i) {
    floats input = load(arrays.input + i);
    floats grad = pl_is_step(form) ? load(arrays.theta + i) - input : input;
    return pl_has_residual(form) ? grad + load(arrays.residual + i) : grad;
}

#endif
