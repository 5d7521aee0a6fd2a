/* The SIMD kernels that select a rank's entries: the gate, and the dithered rule. */
#ifndef PL_SELECT_H
#define PL_SELECT_H

#include "kernels/inputs.h"
#include "kernels/running_hash.h"

enum {
    FEW_ENTRIES = 7,  /* pack_word copies up to this many entries one by one */
    FEW_DITHERED = 1, /* entries a word, up to which it pays to rule elements out first */
    SAMPLED_WORDS = 6
};

INLINE floats bf16(floats x) {
    uints bits = (uints)x;
    return (floats)((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000U);
}

INLINE void fetch_to_select(pl_form form, pl_arrays arrays, size_t i) {
    fetch_inputs(form, arrays, i);
    if (form == PL_FORM_GATED)
        fetch_ahead(arrays, PL_THETA, i);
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

/* Packing runs two words behind selection. Its store addresses are then known early, so loads need
 * not wait for them on a processor that does not speculate past stores. */
typedef struct recent_words {
    _Alignas(64) float words[4][PL_WORD];
} recent_words;

INLINE float *pack_behind(const recent_words *recent, size_t word, const uint64_t *mask,
                          float *next) {
    return word < 2 ? next : pack_word(recent->words[(word - 2) % 4], mask[word - 2], next);
}

INLINE float *pack_rest(const recent_words *recent, size_t words, const uint64_t *mask,
                        float *next) {
    return pack_behind(recent, words + 1, mask, pack_behind(recent, words, mask, next));
}

/* `largest` has bit patterns, shifted left to drop the sign. */
INLINE void check_range(uints largest, bool *in_range) {
    if (below(splat_bits(PL_LIMIT_BITS - 1), largest >> 1))
        *in_range = false;
}

/* `form` and `shortens` are constants at each call, which leaves a loop without branches. */
INLINE size_t gate_as(pl_form form, bool shortens, const pl_rule *rule, pl_arrays arrays,
                      size_t words, uint64_t *mask, float *values, bool *in_range,
                      uint64_t *theta_hash) {
    const floats scale = splat(rule->gate_scale);
    const uint32_t unit = 1U << (23 - rule->mantissa_bits);
    uints largest = {0}; /* bit patterns, shifted to drop the sign */
    float *next = values;
    recent_words recent;
    stripe_sums segments[MOST_SEGMENTS];
    const running_hash hashing = start_hash(theta_hash, arrays.theta, words);
    for (size_t word = 0; word < words; word++) {
        EACH_VECTOR(lane) {
            size_t i = word * PL_WORD + lane;
            fetch_to_select(form, arrays, i);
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
            store(recent.words[word % 4] + lane, s);
            set_lanes(mask + word, lane, chosen);
        }
        next = pack_behind(&recent, word, mask, next);
        hash_through(hashing, word, segments);
    }
    end_hash(hashing, segments);
    check_range(largest, in_range);
    return (size_t)(pack_rest(&recent, words, mask, next) - values);
}

static size_t gate(const pl_rule *rule, pl_arrays arrays, size_t words, uint64_t *mask,
                   float *values, bool *in_range, uint64_t *theta_hash) {
#define GATE(form, shortens)                                                                       \
    gate_as(form, shortens, rule, arrays, words, mask, values, in_range, theta_hash)
    bool all_bits = rule->mantissa_bits == 23;
    if (rule->form == PL_FORM_GATED)
        return all_bits ? GATE(PL_FORM_GATED, false) : GATE(PL_FORM_GATED, true);
    if (rule->form == PL_FORM_STEP)
        return all_bits ? GATE(PL_FORM_STEP, false) : GATE(PL_FORM_STEP, true);
    if (rule->form == PL_FORM_LEAN)
        return all_bits ? GATE(PL_FORM_LEAN, false) : GATE(PL_FORM_LEAN, true);
    return GATE(PL_FORM_LOSSLESS, false);
#undef GATE
}

/* Returns the largest |theta| of each quarter of a word, as bits that are shifted left by one.
 * Every group of four lanes has all four. */
INLINE uints largest_of_quarters(const float *theta) {
    uints four[4];
    EACH_VECTOR(lane) {
        uints bits = (uints)load(theta + lane);
        uints *quarter = &four[lane / PL_QUARTER];
        *quarter = lane % PL_QUARTER ? maximum(*quarter, bits + bits) : bits + bits;
    }
    /* Transposing on the way lets one reduction serve all four. */
    uints front = maximum(zip_low(four[0], four[1]), zip_high(four[0], four[1]));
    uints back = maximum(zip_low(four[2], four[3]), zip_high(four[2], four[3]));
    uints all = maximum(zip_low(front, back), zip_high(front, back));
#pragma GCC unroll 2
    for (unsigned distance = 4; distance < LANES; distance *= 2)
        all = maximum(all, swap_lanes(all, distance));
    return all;
}

/* pl_size_exponent in every lane, given the quarters' exponent fields in every group of four. */
INLINE uints size_exponent(uints quarters) {
    uints neighbours = swap_lanes(quarters, 1);
    uints least = minimum(quarters, neighbours);
    uints largest = maximum(quarters, neighbours);
    least = minimum(least, swap_lanes(least, 2));
    largest = maximum(largest, swap_lanes(largest, 2));
    uints lower_bound =
        maximum(largest, splat_bits(PL_LEAST_EXPONENT + PL_OUTLIER_BITS)) - PL_OUTLIER_BITS;
    return maximum(minimum(least + 1, largest), lower_bound);
}

/* Returns what is sent of s, given the bits of the quantum. */
INLINE floats whole_quanta(floats s, uints quantum, uints counters) {
    PL_MIX(counters);
    floats phases_times_2p24 = __builtin_convertvector((ints)(counters >> 8 | 1), floats);
    floats x = s * (floats)(pl_inverse_bits(0) - quantum);
    /* The product is exact, so fusing it changes no bit. */
    floats sent = round_down(fused(phases_times_2p24, splat(0x1p-24F), x)) * (floats)quantum;
    ints has_fraction = (ints)((uints)x & 0x7FFFFFFF) < PL_WHOLE_BITS;
    return (floats)(((ints)sent & has_fraction) | ((ints)s & ~has_fraction));
}

/* Returns the lanes in which whole_quanta may not be 0, for half of its work. That needs
 * x + phase to lie outside [0, 1). The mixer's last step leaves the top 16 bits as they are, so
 * without it the phase is off by less than 2^-16. An s that is out of range is always a suspect. */
INLINE lanes suspects(floats s, uints quantum, uints counters) {
    const uint32_t one = 127U << 23;
    const uint32_t margin = 1U << 9; /* 2^-14, in the last places of a float from 1 to 2 */
    const floats inverse = (floats)(pl_inverse_bits(0) - quantum);
    PL_MIX_HIGH(counters);
    uints above = (uints)fused(s, inverse, (floats)(counters >> 9 | one)) - (one + margin);
    return below(splat_bits(((1U << 23) - 2 * margin) / 2), above >> 1);
}

/* Where the dithered rule has got to. */
typedef struct dithering {
    uints counters[PL_WORD / LANES]; /* of the first word's elements */
    uints largest;
    float *next;
} dithering;

INLINE uints counters_at(const dithering *self, size_t word, unsigned lane) {
    return self->counters[lane / LANES] + (uint32_t)(word * PL_WORD);
}

/* Applies the rule to one vector of a word. Packs its entries, and returns their bits of the mask.
 */
INLINE uint64_t settle_vector(pl_form form, dithering *self, pl_arrays arrays, size_t word,
                              unsigned lane, uints quantum) {
    floats s = form_s(form, arrays, word * PL_WORD + lane);
    self->largest = maximum(self->largest, (uints)s + (uints)s);
    floats sent = whole_quanta(s, quantum, counters_at(self, word, lane));
    lanes chosen = differ(sent, splat(0));
    store(self->next, compress(sent, chosen));
    self->next += count_lanes(chosen);
    return (uint64_t)chosen << lane;
}

/* Replaces the suspects in `mask` with entries. `unsettled` has a bit for each word from `first` on
 * that has any. */
INLINE void settle_suspects(pl_form form, dithering *self, pl_arrays arrays, size_t first,
                            uint64_t unsettled, const uint8_t *quanta, uint64_t *mask) {
    for (; unsettled; unsettled &= unsettled - 1) {
        const size_t word = first + (size_t)__builtin_ctzll(unsettled);
        uint64_t rest = mask[word];
        mask[word] = 0;
        while (rest) {
            const unsigned lane = (unsigned)__builtin_ctzll(rest) / LANES * LANES;
            rest &= UINT64_MAX << LANES << lane;
            mask[word] |= settle_vector(form, self, arrays, word, lane,
                                        splat_bits((uint32_t)quanta[word] << 23));
        }
    }
}

/* Stores a word's quantum, and returns its bits. */
INLINE uints find_quantum(dithering *self, const float *theta, uint32_t code, uint8_t *stored) {
    uints quarters = largest_of_quarters(theta);
    uints exponent = size_exponent(quarters >> 24) + (pl_quantum_exponent(127, code) - 127);
    *stored = (uint8_t)exponent[0];
    self->largest = maximum(self->largest, quarters);
    return exponent << 23;
}

/* Few elements are usually sent, so one pass over some words rules out most, and a second settles
 * the suspects. If the first words show that many are sent, the rest are settled in one pass. */
INLINE size_t dither_as(pl_form form, uint32_t code, pl_arrays arrays, size_t words,
                        uint32_t counter, uint8_t *quanta, uint64_t *mask, float *values,
                        bool *in_range, uint64_t *theta_hash) {
    dithering self = {.next = values};
    for (uint32_t i = 0; i < PL_WORD; i++)
        self.counters[i / LANES][i % LANES] = counter + i;
    stripe_sums segments[MOST_SEGMENTS];
    const running_hash hashing = start_hash(theta_hash, arrays.theta, words);
    size_t word = 0;
    while (word < words && (size_t)(self.next - values) <= FEW_DITHERED * word) {
        const size_t first = word;
        const size_t end = PL_MIN(first ? first + 64 : SAMPLED_WORDS, words);
        uint64_t unsettled = 0;
        for (; word < end; word++) {
            uints quantum = find_quantum(&self, arrays.theta + word * PL_WORD, code, quanta + word);
            uint64_t found = 0;
            EACH_VECTOR(lane) {
                fetch_to_select(form, arrays, word * PL_WORD + lane);
                floats s = form_s(form, arrays, word * PL_WORD + lane);
                found |= (uint64_t)suspects(s, quantum, counters_at(&self, word, lane)) << lane;
            }
            mask[word] = found;
            unsettled |= (uint64_t)(found != 0) << (word - first);
            hash_through(hashing, word, segments);
        }
        settle_suspects(form, &self, arrays, first, unsettled, quanta, mask);
    }
    for (; word < words; word++) {
        uints quantum = find_quantum(&self, arrays.theta + word * PL_WORD, code, quanta + word);
        uint64_t sent = 0;
        EACH_VECTOR(lane) {
            fetch_to_select(form, arrays, word * PL_WORD + lane);
            sent |= settle_vector(form, &self, arrays, word, lane, quantum);
        }
        mask[word] = sent;
        hash_through(hashing, word, segments);
    }
    end_hash(hashing, segments);
    check_range(self.largest, in_range);
    return (size_t)(self.next - values);
}

static size_t dither(const pl_rule *rule, pl_arrays arrays, size_t words, uint32_t counter,
                     uint8_t *quanta, uint64_t *mask, float *values, bool *in_range,
                     uint64_t *theta_hash) {
#define DITHER(form)                                                                               \
    dither_as(form, rule->dither, arrays, words, counter, quanta, mask, values, in_range,          \
              theta_hash)
    if (rule->form == PL_FORM_GATED)
        return DITHER(PL_FORM_GATED);
    return rule->form == PL_FORM_LEAN ? DITHER(PL_FORM_LEAN) : DITHER(PL_FORM_STEP);
#undef DITHER
}

#endif
