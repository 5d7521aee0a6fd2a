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

INLINE void fetch_line_ahead(const float *array, size_t i) {
    if (i % LINE == 0)
        pl_fetch_ahead(array + i);
}

/* Each array has a distance of its own. Arrays that lie about a power of two apart share cache
 * sets, and prefetches to one set at one time get in each other's way. */
INLINE void fetch_ahead(pl_arrays arrays, unsigned array, size_t i) {
    static const size_t distances[PL_ARRAYS] = {
        [PL_INPUT] = 6144, [PL_THETA] = 4992, [PL_RESIDUAL] = 3840, [PL_OUTPUT] = 2688};
    if (i % LINE == 0)
        pl_fetch(arrays.all[array] + i, distances[array]);
}

/* Prefetches the arrays that s is formed from. */
INLINE void fetch_inputs(pl_form form, pl_arrays arrays, size_t i) {
    fetch_ahead(arrays, PL_INPUT, i);
    if (pl_has_residual(form))
        fetch_ahead(arrays, PL_RESIDUAL, i);
    if (pl_is_step(form))
        fetch_ahead(arrays, PL_THETA, i);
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
