/* The take_step kernel on one element: its definition, and the SIMD versions' last few elements. */
#ifndef PL_STEP_H
#define PL_STEP_H

#include "kernels/kernels.h"
#include "kernels/momentum.h"

static inline void pl_step_element(const pl_rule *rule, pl_arrays arrays, size_t i, float *sums,
                                   float *own) {
    float theta = pl_element(arrays.theta, i);
    float g = sums[i] / rule->divisor;
    float momentum = rule->mu * pl_element(arrays.output, i) + g;
    float stepped = fmaf(-rule->lr, fmaf(rule->mu, momentum, g), theta);
    pl_store32(arrays.output + i, pl_bits(pl_stored_momentum(momentum)));
    pl_store32(arrays.theta + i, pl_bits(stepped));
    sums[i] = 0;
    if (!arrays.input)
        return;
    float progress = (theta - own[i]) - pl_element(arrays.input, i);
    pl_store32(arrays.input + i, pl_bits(stepped - progress));
    own[i] = 0;
}

#endif
