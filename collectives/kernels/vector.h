/* The kernels of scalar.c, written once on the operations of lanes.h. */
#ifndef PL_VECTOR_H
#define PL_VECTOR_H

#include "kernels/gaps.h"
#include "kernels/lanes.h"
#include "kernels/portable.h"
#include "kernels/set_bits.h"
#include "kernels/word_stream.h"

/* Runs its body for each vector of a word. */
#define EACH_VECTOR(lane)                                                                          \
    _Pragma("GCC unroll 16") for (unsigned(lane) = 0; (lane) < PL_WORD; (lane) += LANES)

enum {
    FEW_ENTRIES = 7,  /* pack_word copies up to this many entries one by one */
    PACK_WORDS = 128, /* words whose positions pack_words lists at once */
    NORM_WORDS = 16,  /* words whose squares are summed as floats, before a double takes over */
    LINE = 16         /* elements in a cache line */
};

INLINE void fetch_ahead(const float *array, size_t i) {
    if (i % LINE == 0)
        pl_fetch_ahead(array + i);
}

/* Prefetches the arrays that s is formed from. */
INLINE void fetch_inputs(pl_form form, pl_arrays arrays, size_t i) {
    fetch_ahead(arrays.input, i);
    if (form != PL_FORM_LOSSLESS)
        fetch_ahead(arrays.residual, i);
    if (form == PL_FORM_STEP)
        fetch_ahead(arrays.theta, i);
}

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

/* Packs one word's chosen elements, and returns their end. */
INLINE float *pack_word(const float *word, uint64_t bits, float *next) {
    /* With narrow vectors, a few elements are cheaper one by one. A fixed number, with the
     * surplus landing in the slack, leaves no branch to mispredict. */
    if (LANES < 16 && __builtin_popcountll(bits) <= FEW_ENTRIES) {
        float *end = next + __builtin_popcountll(bits);
        _Pragma("GCC unroll 8") for (size_t i = 0; i < FEW_ENTRIES; i++, bits &= bits - 1) next[i] =
            pl_element(word, (size_t)__builtin_ctzll(bits | UINT64_C(1) << 63));
        return end;
    }
    EACH_VECTOR(lane) {
        store(next, compress(load(word + lane), lanes_at(bits, lane)));
        next += count_lanes(lanes_at(bits, lane));
    }
    return next;
}

/* Packs the chosen elements of at most PACK_WORDS words, and returns their end. */
INLINE float *pack_words(const float *dense, size_t words, const uint64_t *mask, float *next) {
    /* With 16 lanes, compressing a word takes only four steps, so there is little to save. */
    if (LANES == 16 || !is_sparse(popcount(mask, words), words)) {
        for (size_t word = 0; word < words; word++)
            next = pack_word(dense + word * PL_WORD, mask[word], next);
        return next;
    }
    uint16_t places[PACK_WORDS * SPARSE_MEMBERS + PLACES_SLACK];
    uint16_t *end = places;
    for (size_t word = 0; word < words; word += VECTOR_WORDS)
        end = list_vector(mask, word, words, true, end);
    size_t count = (size_t)(end - places);
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++)
        next[i] = pl_element(dense, places[i]);
    return next + count;
}

/* `form` and `shortens` are constants at each call, which leaves a loop without branches. */
INLINE size_t gate_as(pl_form form, bool shortens, const pl_rule *rule, pl_arrays arrays,
                      size_t words, uint64_t *mask, float *values, bool *in_range) {
    const floats scale = splat(rule->gate_scale);
    const uint32_t unit = 1U << (23 - rule->mantissa_bits);
    uints largest = {0}; /* bit patterns, shifted to drop the sign */
    float *next = values;
    /* Packing runs two words behind the gate. Its store addresses are then known early, so loads
     * need not wait for them on a processor that does not speculate past stores. */
    _Alignas(64) float recent[4][PL_WORD];
    for (size_t word = 0; word < words; word++) {
        EACH_VECTOR(lane) {
            size_t i = word * PL_WORD + lane;
            fetch_inputs(form, arrays, i);
            if (form == PL_FORM_GATED)
                fetch_ahead(arrays.theta, i);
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
            store(recent[word % 4] + lane, s);
            set_lanes(mask + word, lane, chosen);
        }
        if (word >= 2)
            next = pack_word(recent[(word - 2) % 4], mask[word - 2], next);
    }
    for (size_t word = words - PL_MIN(words, 2); word < words; word++)
        next = pack_word(recent[word % 4], mask[word], next);
    if (below(splat_bits(PL_LIMIT_BITS - 1), largest >> 1))
        *in_range = false;
    return (size_t)(next - values);
}

static size_t gate(const pl_rule *rule, pl_arrays arrays, size_t words, uint64_t *mask,
                   float *values, bool *in_range) {
#define GATE(form, shortens) gate_as(form, shortens, rule, arrays, words, mask, values, in_range)
    bool all_bits = rule->mantissa_bits == 23;
    if (rule->form == PL_FORM_GATED)
        return all_bits ? GATE(PL_FORM_GATED, false) : GATE(PL_FORM_GATED, true);
    if (rule->form == PL_FORM_STEP)
        return all_bits ? GATE(PL_FORM_STEP, false) : GATE(PL_FORM_STEP, true);
    return GATE(PL_FORM_LOSSLESS, false);
#undef GATE
}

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

INLINE void store_word(float *to, const floats *vectors) {
    EACH_VECTOR(lane) {
        store(to + lane, vectors[lane / LANES]);
    }
}

INLINE size_t commit_as(pl_form form, pl_rule rule, pl_arrays arrays, size_t words,
                        const uint64_t *own, const uint64_t *mask, const float *sums,
                        double *squares) {
    const uint32_t unit = 1U << (23 - rule.mantissa_bits);
    /* Multiplying by the inverse gives the same bits as dividing only if the divisor is a power of
     * two. */
    const bool divides = (pl_bits(rule.divisor) & 0x7FFFFF) != 0;
    const bool add_own = rule.add_own;
    const floats divisor = splat(rule.divisor);
    const floats inverse = splat(1 / rule.divisor);
    const floats mu = splat(rule.mu);
    const floats minus_lr = splat(-rule.lr);
    const bool streams = rule.stream && form != PL_FORM_STEP && arrays.output != arrays.input &&
                         (uintptr_t)arrays.output % 16 == 0;
    floats sum_of_squares = {0};
    const float *next = sums;
    for (size_t word = 0; word < words; word++) {
        /* An outer step stores a whole word of each array at a time. Arrays that lie about a power
         * of two apart can evict each other's cache lines, so alternating between them for each
         * vector would miss on every access. */
        floats residuals[PL_WORD / LANES];
        floats momenta[PL_WORD / LANES];
        floats thetas[PL_WORD / LANES];
        EACH_VECTOR(lane) {
            /* All loads come first: arrays often share their low address bits, and a load waits for
             * an earlier store whose low bits match (4K aliasing). */
            size_t i = word * PL_WORD + lane;
            bool needs_s = form != PL_FORM_LOSSLESS || add_own;
            if (needs_s)
                fetch_inputs(form, arrays, i);
            if (form == PL_FORM_STEP)
                fetch_ahead(arrays.output, i);
            floats s = needs_s ? form_s(form, arrays, i) : splat(0);
            floats theta = form == PL_FORM_STEP ? load(arrays.theta + i) : splat(0);
            floats momentum = form == PL_FORM_STEP ? load(arrays.output + i) : splat(0);
            lanes summed = get_lanes(mask + word, lane);
            floats g = expand(load(next), summed);
            next += count_lanes(summed);

            floats sent = keep(shorten(s, unit), get_lanes(own + word, lane));
            g = add_own ? g + sent : g;
            g = divides ? g / divisor : g * inverse;
            if (form != PL_FORM_LOSSLESS)
                sum_of_squares = fused(s - sent, s - sent, sum_of_squares);
            if (form == PL_FORM_GATED)
                store(arrays.residual + i, s - sent);
            if (form == PL_FORM_STEP) {
                momentum = mu * momentum + g;
                residuals[lane / LANES] = s - sent;
                momenta[lane / LANES] = momentum;
                thetas[lane / LANES] = fused(minus_lr, fused(mu, momentum, g), theta);
            } else if (streams) {
                stream(arrays.output + i, g);
            } else {
                store(arrays.output + i, g);
            }
        }
        if (form == PL_FORM_STEP) {
            store_word(arrays.residual + word * PL_WORD, residuals);
            store_word(arrays.output + word * PL_WORD, momenta);
            store_word(arrays.theta + word * PL_WORD, thetas);
            store_word(arrays.input + word * PL_WORD, thetas);
        }
        if (form != PL_FORM_LOSSLESS &&
            (word % NORM_WORDS == NORM_WORDS - 1 || word == words - 1)) {
            size_t first = word - word % NORM_WORDS;
            *squares += total_squares(sum_of_squares, arrays.residual + first * PL_WORD,
                                      (word + 1 - first) * PL_WORD);
            sum_of_squares = splat(0);
        }
    }
    if (streams)
        end_streams();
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
    for (size_t word = 0; word < words; word += PACK_WORDS)
        next =
            pack_words(dense + word * PL_WORD, PL_MIN(words - word, PACK_WORDS), mask + word, next);
    return (size_t)(next - values);
}

static void classify(const float *theta, size_t words, const uint8_t *limits, uint64_t *near,
                     size_t stride) {
    bytes bounds[PL_CLASSES];
    for (size_t c = 0; c < PL_CLASSES; c++)
        bounds[c] = (bytes){0} + limits[c];
    for (size_t word = 0; word < words; word++) {
        for (size_t first = 0; first < PL_WORD; first += sizeof(bytes)) {
            uints exponents[4];
            for (size_t v = 0; v < 4; v++) {
                size_t i = word * PL_WORD + first + v * LANES;
                fetch_ahead(theta, i);
                floats weight = load(theta + i);
                uints distance =
                    (uints)(weight - (floats)(((uints)weight & 0xFFFF0000U) | 0x8000U));
                exponents[v] = (distance + distance) >> 24;
            }
            bytes narrowed = narrow(exponents);
            for (size_t c = 0; c < PL_CLASSES; c++) {
                uint64_t bits = bytes_below(narrowed, bounds[c]);
                memcpy((char *)&near[c * stride + word] + first / 8, &bits, sizeof(bytes) / 8);
            }
        }
    }
}

/* `extract` and `deposit` for processors without a fast PEXT and PDEP. They work on BATCH words at
 * once, one mask bit at a time. */
enum {
    BATCH = LANES / 2,
    BITS_PER_PASS = 6 /* mask bits between checks of whether all words are done */
};

typedef uint64_t longs __attribute__((vector_size(4 * LANES)));

INLINE longs load_words(const uint64_t *from, size_t left) {
    longs x = {0};
    if (left >= BATCH)
        memcpy(&x, from, sizeof x);
    else
        memcpy(&x, from, left * sizeof *from);
    return x;
}

static size_t extract(const uint64_t *bits, const uint64_t *mask, size_t words, uint64_t *stream) {
    word_writer writer = {.next = stream};
    for (size_t first = 0; first < words; first += BATCH) {
        longs rest = load_words(mask + first, words - first);
        longs ones = load_words(bits + first, words - first) & rest;
        unsigned widths[BATCH];
        for (size_t i = 0; i < BATCH; i++)
            widths[i] = (unsigned)__builtin_popcountll(rest[i]);
        longs packed = {0};
        longs place = packed + 1;
        do {
            for (int bit = 0; bit < BITS_PER_PASS; bit++, place += place) {
                rest &= rest - 1;
                packed |= place & ~(longs)((ones & rest) == ones);
                ones &= rest;
            }
        } while (any((uints)ones));
        for (size_t i = 0; i < BATCH; i++)
            put_word(&writer, packed[i], widths[i]);
    }
    return finish_words(&writer, stream);
}

static void deposit(const uint64_t *stream, const uint64_t *mask, size_t words, uint64_t *bits) {
    size_t at = 0;
    for (size_t first = 0; first < words; first += BATCH) {
        longs rest = load_words(mask + first, words - first);
        longs packed = {0};
        for (size_t i = 0; i < BATCH; i++) {
            packed[i] = peek_word(stream, at);
            at += (size_t)__builtin_popcountll(rest[i]);
        }
        longs spread_out = load_words(bits + first, words - first);
        longs place = (longs){0} + 1;
        do {
            for (int bit = 0; bit < BITS_PER_PASS; bit++, place += place) {
                longs lowest = rest & -rest;
                spread_out |= lowest & (longs)((packed & place) == place);
                rest ^= lowest;
            }
        } while (any((uints)rest));
        if (words - first >= BATCH)
            memcpy(bits + first, &spread_out, sizeof spread_out);
        else
            memcpy(bits + first, &spread_out, (words - first) * sizeof *bits);
    }
}

static void install_vector(pl_kernels *kernels) {
    install_portable(kernels);
    fill_places_table();
    install_gaps(kernels);
    kernels->gate = gate;
    kernels->commit = commit;
    kernels->accumulate = accumulate;
    kernels->gather = gather;
    kernels->classify = classify;
    kernels->extract = extract;
    kernels->deposit = deposit;
}

#endif
