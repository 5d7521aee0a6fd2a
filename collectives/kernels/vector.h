/* The kernels of scalar.c, written once on the operations of lanes.h. */
#ifndef PL_VECTOR_H
#define PL_VECTOR_H

#include "kernels/lanes.h"
#include "kernels/portable.h"

/* Runs its body for each vector of a word. */
#define EACH_VECTOR(lane)                                                                          \
    _Pragma("GCC unroll 16") for (unsigned(lane) = 0; (lane) < PL_WORD; (lane) += LANES)

INLINE size_t count_lanes(lanes chosen) {
    return (size_t)__builtin_popcount(chosen);
}

INLINE floats bf16(floats x) {
    uints bits = (uints)x;
    return (floats)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000U);
}

INLINE floats shorten(floats x, uint32_t unit) {
    return (floats)(((uints)x + unit / 2) & -unit);
}

INLINE floats form_s(pl_form form, pl_arrays arrays, size_t i) {
    floats input = load(arrays.input + i);
    if (form == PL_FORM_LOSSLESS)
        return input;
    return (form == PL_FORM_STEP ? load(arrays.theta + i) - input : input) +
           load(arrays.residual + i);
}

/* `form` and `shortens` are constants at each call, which leaves a loop without branches. */
INLINE size_t gate_as(pl_form form, bool shortens, const pl_rule *rule, pl_arrays arrays,
                      size_t words, uint64_t *mask, float *values, bool *in_range) {
    const floats scale = splat(rule->gate_scale);
    const uint32_t unit = 1U << (23 - rule->mantissa_bits);
    uints largest = {0}; /* bit patterns, shifted to drop the sign */
    float *next = values;
    for (size_t word = 0; word < words; word++) {
        uint64_t bits = 0;
        EACH_VECTOR(lane) {
            size_t i = word * PL_WORD + lane;
            floats s = form_s(form, arrays, i);
            largest = maximum(largest, (uints)s + (uints)s);
            lanes chosen;
            if (form == PL_FORM_LOSSLESS) {
                chosen = differ(s, splat(0));
            } else {
                floats theta = load(arrays.theta + i);
                largest = maximum(largest, (uints)theta + (uints)theta);
                chosen = differ(bf16(theta - scale * s), bf16(theta));
            }
            if (shortens) {
                s = shorten(s, unit);
                chosen &= differ(s, splat(0));
            }
            store(next, compress(s, chosen));
            next += count_lanes(chosen);
            bits |= (uint64_t)chosen << lane;
        }
        mask[word] = bits;
    }
    if (below(splat_bits(PL_LIMIT_BITS - 1), largest >> 1))
        *in_range = false;
    return (size_t)(next - values);
}

static size_t gate(const pl_rule *rule, pl_arrays arrays, size_t words, uint64_t *mask,
                   float *values, bool *in_range) {
#define GATE(form, shortens) gate_as(form, shortens, rule, arrays, words, mask, values, in_range)
    bool whole = rule->mantissa_bits == 23;
    if (rule->form == PL_FORM_GATED)
        return whole ? GATE(PL_FORM_GATED, false) : GATE(PL_FORM_GATED, true);
    if (rule->form == PL_FORM_STEP)
        return whole ? GATE(PL_FORM_STEP, false) : GATE(PL_FORM_STEP, true);
    return GATE(PL_FORM_LOSSLESS, false);
#undef GATE
}

INLINE size_t commit_as(pl_form form, pl_rule rule, pl_arrays arrays, size_t words,
                        const uint64_t *own, const uint64_t *mask, const float *sums,
                        double *squares) {
    const uint32_t unit = 1U << (23 - rule.mantissa_bits);
    /* Multiplying gives the same bits as dividing only by a power of two. */
    const bool divides = (pl_bits(rule.divisor) & 0x7FFFFF) != 0;
    const floats divisor = splat(rule.divisor);
    const floats inverse = splat(1 / rule.divisor);
    const floats mu = splat(rule.mu);
    const floats minus_lr = splat(-rule.lr);
    const bool streams = rule.stream && form != PL_FORM_STEP && arrays.output != arrays.input &&
                         (uintptr_t)arrays.output % 16 == 0;
    doubles sum_of_squares = {0};
    const float *next = sums;
    for (size_t word = 0; word < words; word++) {
        const uint64_t own_bits = own[word];
        const uint64_t sum_bits = mask[word];
        EACH_VECTOR(lane) {
            size_t i = word * PL_WORD + lane;
            floats g = expand(load(next), lanes_at(sum_bits, lane));
            next += count_lanes(lanes_at(sum_bits, lane));
            if (form != PL_FORM_LOSSLESS || rule.add_own) {
                floats s = form_s(form, arrays, i);
                floats sent = keep(shorten(s, unit), lanes_at(own_bits, lane));
                if (form != PL_FORM_LOSSLESS) {
                    store(arrays.residual + i, s - sent);
                    sum_of_squares = add_squares(sum_of_squares, s - sent);
                }
                if (rule.add_own)
                    g += sent;
            }
            g = divides ? g / divisor : g * inverse;
            if (form == PL_FORM_STEP) {
                floats momentum = mu * load(arrays.output + i) + g;
                floats theta = fused(minus_lr, fused(mu, momentum, g), load(arrays.theta + i));
                store(arrays.output + i, momentum);
                store(arrays.theta + i, theta);
                store(arrays.input + i, theta);
            } else if (streams) {
                stream(arrays.output + i, g);
            } else {
                store(arrays.output + i, g);
            }
        }
    }
    if (streams)
        end_streams();
    for (int lane = 0; lane < LANES / 2; lane++)
        *squares += sum_of_squares[lane];
    return (size_t)(next - sums);
}

static size_t commit(const pl_rule *rule, pl_arrays arrays, size_t words, const uint64_t *own,
                     const uint64_t *mask, const float *sums, double *squares) {
    if (rule->form == PL_FORM_GATED)
        return commit_as(PL_FORM_GATED, *rule, arrays, words, own, mask, sums, squares);
    if (rule->form == PL_FORM_STEP)
        return commit_as(PL_FORM_STEP, *rule, arrays, words, own, mask, sums, squares);
    return commit_as(PL_FORM_LOSSLESS, *rule, arrays, words, own, mask, sums, squares);
}

static void accumulate(float *dense, size_t words, const uint64_t *mask, const float *values) {
    for (size_t word = 0; word < words; word++) {
        const uint64_t bits = mask[word];
        if (!bits)
            continue;
        EACH_VECTOR(lane) {
            float *at = dense + word * PL_WORD + lane;
            store(at, load(at) + expand(load(values), lanes_at(bits, lane)));
            values += count_lanes(lanes_at(bits, lane));
        }
    }
}

static size_t gather(const float *dense, size_t words, const uint64_t *mask, float *values) {
    float *next = values;
    for (size_t word = 0; word < words; word++) {
        const uint64_t bits = mask[word];
        if (!bits)
            continue;
        EACH_VECTOR(lane) {
            store(next, compress(load(dense + word * PL_WORD + lane), lanes_at(bits, lane)));
            next += count_lanes(lanes_at(bits, lane));
        }
    }
    return (size_t)(next - values);
}

static void classify(const float *theta, size_t words, const uint8_t *limits, uint64_t *near,
                     size_t stride) {
    uints bounds[PL_CLASSES];
    for (size_t c = 0; c < PL_CLASSES; c++)
        bounds[c] = splat_bits((uint32_t)limits[c] << 23);
    for (size_t word = 0; word < words; word++) {
        uint64_t bits[PL_CLASSES] = {0};
        EACH_VECTOR(lane) {
            floats weight = load(theta + word * PL_WORD + lane);
            floats boundary = (floats)(((uints)weight & 0xFFFF0000U) | 0x8000U);
            uints distance = (uints)(weight - boundary) & 0x7FFFFFFF;
            for (size_t c = 0; c < PL_CLASSES; c++)
                bits[c] |= (uint64_t)below(distance, bounds[c]) << lane;
        }
        for (size_t c = 0; c < PL_CLASSES; c++)
            near[c * stride + word] = bits[c];
    }
}

static void install_vector(pl_kernels *kernels) {
    install_portable(kernels);
    kernels->gate = gate;
    kernels->commit = commit;
    kernels->accumulate = accumulate;
    kernels->gather = gather;
    kernels->classify = classify;
}

#endif
