/* The SIMD kernels of select and apply, which do in two halves what commit does at once. */
#ifndef PL_UPDATE_KERNELS_H
#define PL_UPDATE_KERNELS_H

#include "kernels/commit.h"
#include "kernels/select.h"
#include "kernels/step.h"

static bool all_in_range(const float *values, size_t count) {
    uints largest = {0};
    size_t i = 0;
    for (; i + PL_WORD <= count; i += PL_WORD) {
        EACH_VECTOR(lane) {
            fetch_ahead(values + i, lane);
            uints bits = (uints)load(values + i + lane);
            largest = maximum(largest, bits + bits);
        }
    }
    bool in_range = true;
    check_range(largest, &in_range);
    for (; i < count; i++)
        in_range &= pl_in_range(pl_element(values, i));
    return in_range;
}

static double withdraw(pl_arrays arrays, size_t words, const uint64_t *mask, const float *values,
                       float *local, float *residual) {
    floats sum_of_squares = {0};
    for (size_t word = 0; word < words; word++) {
        floats locals[PL_WORD / LANES];
        floats residuals[PL_WORD / LANES];
        EACH_VECTOR(lane) {
            size_t i = word * PL_WORD + lane;
            lanes chosen = get_lanes(mask + word, lane);
            floats sent = expand(load(values), chosen);
            values += count_lanes(chosen);
            floats left = form_s(PL_FORM_STEP, arrays, i) - sent;
            sum_of_squares = fused(left, left, sum_of_squares);
            residuals[lane / LANES] = left;
            locals[lane / LANES] = load(arrays.theta + i) - sent;
        }
        store_word(residual + word * PL_WORD, residuals);
        store_word(local + word * PL_WORD, locals);
    }
    return total_squares(sum_of_squares, residual, words * PL_WORD);
}

/* Loads and stores are grouped as in commit, for the same reasons. */
INLINE void take_step_as(bool has_local, pl_rule rule, pl_arrays arrays, size_t words, float *sums,
                         float *own) {
    const bool divides = (pl_bits(rule.divisor) & 0x7FFFFF) != 0;
    const floats divisor = splat(rule.divisor);
    const floats inverse = splat(1 / rule.divisor);
    const floats mu = splat(rule.mu);
    const floats minus_lr = splat(-rule.lr);
    const floats zeros[PL_WORD / LANES] = {0};
    for (size_t first = 0; first < words * PL_WORD; first += PL_WORD) {
        floats momenta[PL_WORD / LANES];
        floats thetas[PL_WORD / LANES];
        floats locals[PL_WORD / LANES];
        EACH_VECTOR(lane) {
            size_t i = first + lane;
            fetch_ahead(arrays.theta, i);
            fetch_ahead(arrays.output, i);
            floats theta = load(arrays.theta + i);
            floats g = divides ? load(sums + i) / divisor : load(sums + i) * inverse;
            floats momentum = mu * load(arrays.output + i) + g;
            floats stepped = fused(minus_lr, fused(mu, momentum, g), theta);
            momenta[lane / LANES] = stored_momentum(momentum);
            thetas[lane / LANES] = stepped;
            if (has_local) {
                fetch_ahead(arrays.input, i);
                locals[lane / LANES] = stepped - ((theta - load(own + i)) - load(arrays.input + i));
            }
        }
        store_word(sums + first, zeros);
        store_word(arrays.output + first, momenta);
        store_word(arrays.theta + first, thetas);
        if (has_local) {
            store_word(own + first, zeros);
            store_word(arrays.input + first, locals);
        }
    }
}

static void take_step(const pl_rule *rule, pl_arrays arrays, size_t count, float *sums,
                      float *own) {
    if (arrays.input)
        take_step_as(true, *rule, arrays, count / PL_WORD, sums, own);
    else
        take_step_as(false, *rule, arrays, count / PL_WORD, sums, own);
    for (size_t i = count - count % PL_WORD; i < count; i++)
        pl_step_element(rule, arrays, i, sums, own);
}

#endif
