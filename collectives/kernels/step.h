/* The take_step and coast kernels an element at a time: their definition, and the SIMD versions'
 * last few elements. */
#ifndef PL_STEP_H
#define PL_STEP_H

#include "kernels/kernels.h"
#include "kernels/momentum.h"

static inline void pl_step_element(const pl_rule *rule, pl_arrays arrays, size_t i, float sum,
                                   float own) {
    float theta = pl_element(arrays.theta, i);
    float g = sum / rule->divisor;
    float momentum = rule->mu * pl_element(arrays.output, i) + g;
    float stepped = fmaf(-rule->lr, fmaf(rule->mu, momentum, g), theta);
    pl_store32(arrays.output + i, pl_bits(pl_stored_momentum(momentum)));
    pl_store32(arrays.theta + i, pl_bits(stepped));
    if (arrays.input)
        pl_store32(arrays.input + i,
                   pl_bits(stepped - ((theta - own) - pl_element(arrays.input, i))));
}

static inline void pl_step_elements(const pl_rule *rule, pl_arrays arrays, size_t first, size_t end,
                                    float *sums, float *own) {
    for (size_t i = first; i < end; i++) {
        pl_step_element(rule, arrays, i, sums[i], own[i]);
        sums[i] = own[i] = 0;
    }
}

static inline void pl_coast_elements(const pl_rule *rules, size_t steps, pl_arrays arrays,
                                     size_t first, size_t end) {
    for (const pl_rule *rule = rules; rule < rules + steps; rule++)
        for (size_t i = first; i < end; i++)
            pl_step_element(rule, arrays, i, 0, 0);
}

#endif
