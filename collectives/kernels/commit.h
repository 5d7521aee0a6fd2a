/* The SIMD kernel that writes a round's results. */
#ifndef PL_COMMIT_H
#define PL_COMMIT_H

#include "kernels/inputs.h"
#include "kernels/momentum.h"

enum {
    NORM_WORDS = 16 /* words whose squares are summed as floats, before a double takes over */
};

/* Adds up the lanes of `partial`. If the float sum may have overflowed or underflowed, the squares
 * of `values` are summed again as doubles. */
static double total_squares(floats partial, const float *values, size_t count) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++)
        sum += partial[lane];
    if (sum > 1e-30F && sum < 1e38F)
        return sum;
    uints seen = {0};
    for (size_t i = 0; i < count; i += LANES)
        seen |= (uints)load(values + i);
    double total = 0;
    for (size_t i = 0; any(seen) && i < count; i++)
        total += (double)pl_element(values, i) * pl_element(values, i);
    return total;
}

/* pl_stored_momentum, in every lane. */
INLINE floats stored_momentum(floats momentum) {
    ints is_kept = ((ints)momentum & 0x7FFFFFFF) >= (ints)splat(PL_LEAST_MOMENTUM);
    return (floats)((ints)momentum & is_kept);
}

INLINE void store_word(float *to, const floats *vectors) {
    EACH_VECTOR(lane) {
        store(to + lane, vectors[lane / LANES]);
    }
}

/* Streams words to an array that is not aligned for that. Each is kept until the next has come, and
 * then written from an aligned address a few floats into it. */
typedef struct shifted_stream {
    _Alignas(64) float words[5][PL_WORD]; /* a ring of four, and the start of its first again */
} shifted_stream;

INLINE void keep_for_stream(shifted_stream *self, size_t word, unsigned lane, floats x) {
    store(self->words[word % 4] + lane, x);
    if (lane == 0 && word % 4 == 0)
        store(self->words[4], x);
}

/* Call this once `word` has been kept. It runs two words behind, so that its loads do not wait for
 * the stores that they straddle. The ends of the array are stored plainly. */
INLINE void advance_stream(const shifted_stream *self, float *to, size_t word, size_t words) {
    const size_t shift = -(uintptr_t)to % 16 / sizeof(float);
    const float *ring = (const float *)self->words;
    if (word == 0)
        store(to, load(ring));
    if (word >= 2) {
        EACH_VECTOR(lane) {
            stream(to + (word - 2) * PL_WORD + shift + lane,
                   load(ring + (word - 2) % 4 * PL_WORD + shift + lane));
        }
    }
    for (size_t last = word - (word > 0); word == words - 1 && last < words; last++)
        memcpy(to + last * PL_WORD, self->words[last % 4], sizeof *self->words);
}

INLINE size_t commit_as(pl_form form, bool dithered, pl_rule rule, pl_arrays arrays, size_t words,
                        const uint64_t *own, const float *own_values, const uint64_t *mask,
                        const float *sums, double *squares) {
    const bool is_step = pl_is_step(form);
    const uint32_t unit = 1U << (23 - rule.mantissa_bits);
    /* Multiplying by the inverse gives the same bits as dividing only if the divisor is a power of
     * two. */
    const bool divides = (pl_bits(rule.divisor) & 0x7FFFFF) != 0;
    const bool add_own = rule.add_own;
    const floats divisor = splat(rule.divisor);
    const floats inverse = splat(1 / rule.divisor);
    const floats mu = splat(rule.mu);
    const floats minus_lr = splat(-rule.lr);
    const uintptr_t misalignment = (uintptr_t)arrays.output % 16;
    const bool streams = rule.stream && !is_step && arrays.output != arrays.input &&
                         misalignment % sizeof(float) == 0;
    shifted_stream shifted;
    floats sum_of_squares = {0};
    _Alignas(64) float unsent[NORM_WORDS * PL_WORD]; /* a lean step's, for total_squares */
    const float *next = sums;
    for (size_t word = 0; word < words; word++) {
        /* An outer step stores a whole word of each array at a time. Arrays that lie about a power
         * of two apart can evict each other's cache lines, so alternating between them for each
         * vector would miss on every access. */
        floats residuals[PL_WORD / LANES];
        floats momenta[PL_WORD / LANES];
        floats thetas[PL_WORD / LANES];
        floats locals[PL_WORD / LANES];
        EACH_VECTOR(lane) {
            /* All loads come first: arrays often share their low address bits, and a load waits for
             * an earlier store whose low bits match (4K aliasing). */
            size_t i = word * PL_WORD + lane;
            bool needs_s = form != PL_FORM_LOSSLESS || add_own;
            if (needs_s)
                fetch_inputs(form, arrays, i);
            if (is_step)
                fetch_ahead(arrays, PL_OUTPUT, i);
            floats s = needs_s ? form_s(form, arrays, i) : splat(0);
            floats theta = is_step ? load(arrays.theta + i) : splat(0);
            floats momentum = is_step ? load(arrays.output + i) : splat(0);
            lanes summed = get_lanes(mask + word, lane);
            floats g = expand(load(next), summed);
            next += count_lanes(summed);

            lanes chosen = get_lanes(own + word, lane);
            floats sent =
                dithered ? expand(load(own_values), chosen) : keep(shorten(s, unit), chosen);
            if (dithered)
                own_values += count_lanes(chosen);
            g = add_own ? g + sent : g;
            g = divides ? g / divisor : g * inverse;
            if (form != PL_FORM_LOSSLESS)
                sum_of_squares = fused(s - sent, s - sent, sum_of_squares);
            if (form == PL_FORM_GATED)
                store(arrays.residual + i, s - sent);
            if (is_step) {
                momentum = mu * momentum + g;
                residuals[lane / LANES] = s - sent;
                momenta[lane / LANES] = stored_momentum(momentum);
                thetas[lane / LANES] = fused(minus_lr, fused(mu, momentum, g), theta);
                locals[lane / LANES] = thetas[lane / LANES];
                if (form == PL_FORM_LEAN)
                    locals[lane / LANES] -= (theta - sent) - load(arrays.input + i);
            } else if (streams && misalignment) {
                keep_for_stream(&shifted, word, lane, g);
            } else if (streams) {
                stream(arrays.output + i, g);
            } else {
                store(arrays.output + i, g);
            }
        }
        if (streams && misalignment)
            advance_stream(&shifted, arrays.output, word, words);
        float *left = form == PL_FORM_LEAN ? unsent + word % NORM_WORDS * PL_WORD : NULL;
        if (is_step) {
            store_word(form == PL_FORM_LEAN ? left : arrays.residual + word * PL_WORD, residuals);
            store_word(arrays.output + word * PL_WORD, momenta);
            store_word(arrays.theta + word * PL_WORD, thetas);
            store_word(arrays.input + word * PL_WORD, locals);
        }
        if (form != PL_FORM_LOSSLESS &&
            (word % NORM_WORDS == NORM_WORDS - 1 || word == words - 1)) {
            size_t first = word - word % NORM_WORDS;
            *squares += total_squares(
                sum_of_squares, form == PL_FORM_LEAN ? unsent : arrays.residual + first * PL_WORD,
                (word + 1 - first) * PL_WORD);
            sum_of_squares = splat(0);
        }
    }
    if (streams)
        end_streams();
    return (size_t)(next - sums);
}

static size_t commit(const pl_rule *rule, pl_arrays arrays, size_t words, const uint64_t *own,
                     const float *own_values, const uint64_t *mask, const float *sums,
                     double *squares) {
#define COMMIT(form, dithered)                                                                     \
    commit_as(form, dithered, *rule, arrays, words, own, own_values, mask, sums, squares)
    if (rule->form == PL_FORM_GATED)
        return rule->dither ? COMMIT(PL_FORM_GATED, true) : COMMIT(PL_FORM_GATED, false);
    if (rule->form == PL_FORM_STEP)
        return rule->dither ? COMMIT(PL_FORM_STEP, true) : COMMIT(PL_FORM_STEP, false);
    if (rule->form == PL_FORM_LEAN)
        return rule->dither ? COMMIT(PL_FORM_LEAN, true) : COMMIT(PL_FORM_LEAN, false);
    return COMMIT(PL_FORM_LOSSLESS, false);
#undef COMMIT
}

#endif
