/* The SIMD kernel that takes several steps with no entries. A *strip* of elements stays in
 * registers for all of them. */
#ifndef PL_COAST_H
#define PL_COAST_H

#include "kernels/commit.h"
#include "kernels/step.h"

/* Each step waits for the one before, so a strip has as many vectors as the registers allow. */
enum {
    STRIP_VECTORS = LANES == 8 ? 4 : 8,
    STRIP = STRIP_VECTORS * LANES
};

#define EACH_OF_STRIP(v) _Pragma("GCC unroll 8") for (size_t(v) = 0; (v) < STRIP_VECTORS; (v)++)

typedef struct strip {
    floats momentum[STRIP_VECTORS];
    floats theta[STRIP_VECTORS];
    floats local[STRIP_VECTORS];
} strip;

INLINE void load_strip(bool has_local, pl_arrays arrays, size_t first, strip *held) {
    EACH_OF_STRIP(v) {
        held->momentum[v] = load(arrays.output + first + v * LANES);
        held->theta[v] = load(arrays.theta + first + v * LANES);
        held->local[v] = has_local ? load(arrays.input + first + v * LANES) : splat(0);
    }
}

INLINE void store_vectors(float *to, const floats *vectors) {
    EACH_OF_STRIP(v) {
        store(to + v * LANES, vectors[v]);
    }
}

INLINE void move_weights(bool has_local, strip *held, size_t v, floats minus_lr, floats direction) {
    floats progress = held->theta[v] - held->local[v];
    held->theta[v] = fused(minus_lr, direction, held->theta[v]);
    if (has_local)
        held->local[v] = held->theta[v] - progress;
}

INLINE void coast_in_full(bool has_local, const pl_rule *rules, size_t steps, pl_arrays arrays,
                          size_t first) {
    strip held;
    load_strip(has_local, arrays, first, &held);
    for (const pl_rule *rule = rules; rule < rules + steps; rule++) {
        const floats mu = splat(rule->mu);
        EACH_OF_STRIP(v) {
            floats momentum = mu * held.momentum[v] + splat(0);
            move_weights(has_local, &held, v, splat(-rule->lr), fused(mu, momentum, splat(0)));
            held.momentum[v] = stored_momentum(momentum);
        }
    }
    store_vectors(arrays.output + first, held.momentum);
    store_vectors(arrays.theta + first, held.theta);
    if (has_local)
        store_vectors(arrays.input + first, held.local);
}

/* The same bits, if all steps have one positive mu, and no momentum becomes too small to store. A
 * step's direction is then the next step's momentum, so one product serves both. */
INLINE void coast_steadily(bool has_local, const pl_rule *rules, size_t steps, pl_arrays arrays,
                           size_t first) {
    const floats mu = splat(rules->mu);
    const pl_rule *last = rules + steps - 1;
    strip held;
    load_strip(has_local, arrays, first, &held);
    EACH_OF_STRIP(v) {
        held.momentum[v] = fused(mu, held.momentum[v], splat(0)); /* which turns -0 into +0 */
    }
    for (const pl_rule *rule = rules; rule <= last; rule++) {
        if (rule == last)
            store_vectors(arrays.output + first, held.momentum);
        EACH_OF_STRIP(v) {
            held.momentum[v] *= mu;
            move_weights(has_local, &held, v, splat(-rule->lr), held.momentum[v]);
        }
    }
    store_vectors(arrays.theta + first, held.theta);
    if (has_local)
        store_vectors(arrays.input + first, held.local);
}

/* Returns the bits of the least non-zero momentum that may coast steadily, or 0 if none may. */
static uint32_t least_steady(const pl_rule *rules, size_t steps) {
    float least = 2 * PL_LEAST_MOMENTUM; /* the factor covers all rounding */
    for (size_t k = 0; k < steps; k++) {
        if (rules[k].mu != rules->mu || rules->mu <= 0)
            return 0;
        least /= PL_MIN(rules->mu, 1);
    }
    return pl_bits(least);
}

/* Whether a strip has a magnitude above zero and below `least`. */
INLINE bool has_any_below(const float *values, uint32_t least) {
    uints smallest = splat_bits(UINT32_MAX);
    EACH_OF_STRIP(v) {
        uints bits = (uints)load(values + v * LANES);
        smallest = minimum(smallest, bits + bits - 1); /* zero wraps round to the top */
    }
    return below(smallest >> 1, splat_bits(least));
}

INLINE void coast_as(bool has_local, const pl_rule *rules, size_t steps, pl_arrays arrays,
                     size_t count) {
    const uint32_t least = least_steady(rules, steps);
    for (size_t first = 0; first + STRIP <= count; first += STRIP) {
        for (size_t array = has_local ? PL_INPUT : PL_OUTPUT; array <= PL_THETA; array++)
            for (size_t i = first; i < first + STRIP; i += LINE)
                pl_fetch(arrays.all[array] + i, count * sizeof(float));
        const bool is_steady = least && !has_any_below(arrays.output + first, least);
        __asm__("" ::: "memory"); /* loads that both ways shared would be spilled */
        if (__builtin_expect(is_steady, 1))
            coast_steadily(has_local, rules, steps, arrays, first);
        else
            coast_in_full(has_local, rules, steps, arrays, first);
    }
}

static void coast(const pl_rule *rules, size_t steps, pl_arrays arrays, size_t count) {
    if (arrays.input)
        coast_as(true, rules, steps, arrays, count);
    else
        coast_as(false, rules, steps, arrays, count);
    pl_coast_elements(rules, steps, arrays, count - count % STRIP, count);
}

#endif
