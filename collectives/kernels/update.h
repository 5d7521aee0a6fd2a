/* The SIMD kernels of select and apply, which do in two halves what commit does at once. */
#ifndef PL_UPDATE_KERNELS_H
#define PL_UPDATE_KERNELS_H

#include "kernels/commit.h"
#include "kernels/digest.h"
#include "kernels/select.h"
#include "kernels/set_bits.h"
#include "kernels/step.h"

static bool all_in_range(const float *values, size_t count) {
    uints largest = {0};
    size_t i = 0;
    for (; i + PL_WORD <= count; i += PL_WORD) {
        EACH_VECTOR(lane) {
            fetch_line_ahead(values + i, lane);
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

typedef enum rule_kind {
    GATED,
    GATED_AND_SHORTENED,
    DITHERED
} rule_kind;

/* Returns what is sent of s under the gate. */
INLINE floats visible_part(rule_kind kind, const pl_rule *rule, floats theta, floats s) {
    lanes visible = differ(bf16(theta - splat(rule->gate_scale) * s), bf16(theta));
    return keep(kind == GATED ? s : shorten(s, 1U << (23 - rule->mantissa_bits)), visible);
}

/* Selecting and writing share one loop, so that the writes cost no time while memory is read. */
INLINE bool withdraw_as(pl_form form, rule_kind kind, pl_rule rule, pl_arrays arrays, size_t words,
                        uint32_t counter, pl_withdrawal *out) {
    uints counters;
    for (uint32_t lane = 0; lane < LANES; lane++)
        counters[lane] = counter + lane;
    const uint32_t exponent_change = pl_quantum_exponent(127, rule.dither) - 127;
    const pl_withdrawal to = *out;
    float *next = to.values;
    recent_words recent;
    stripe_sums segments[MOST_SEGMENTS];
    const running_hash hashing = start_hash(to.theta_hash, arrays.theta, words);
    floats sum_of_squares = {0};
    for (size_t word = 0; word < words; word++) {
        uints largest = {0};
        uints quantum = {0};
        if (kind == DITHERED) {
            largest = largest_of_quarters(arrays.theta + word * PL_WORD);
            quantum = (size_exponent(largest >> 24) + exponent_change) << 23;
        }
        floats locals[PL_WORD / LANES];
        floats residuals[PL_WORD / LANES];
        EACH_VECTOR(lane) {
            size_t i = word * PL_WORD + lane;
            fetch_inputs(form, arrays, i);
            floats theta = load(arrays.theta + i);
            floats s = form_s(form, arrays, i);
            largest = maximum(largest, (uints)s + (uints)s);
            if (form == PL_FORM_LEAN)
                largest = maximum(largest, (uints)load(arrays.input + i) << 1);
            if (kind != DITHERED)
                largest = maximum(largest, (uints)theta + (uints)theta);
            floats sent = kind == DITHERED ? whole_quanta(s, quantum, counters)
                                           : visible_part(kind, &rule, theta, s);
            counters += LANES;
            lanes chosen = differ(sent, splat(0));
            if (kind == GATED_AND_SHORTENED)
                sent = keep(sent, chosen); /* it may have been rounded to -0 */
            store(recent.words[word % 4] + lane, sent);
            set_lanes(to.mask + word, lane, chosen);
            sum_of_squares = fused(s - sent, s - sent, sum_of_squares);
            residuals[lane / LANES] = s - sent;
            locals[lane / LANES] = theta - sent;
        }
        bool in_range = true;
        check_range(largest, &in_range);
        if (!in_range)
            return false;
        store_word(to.residual + word * PL_WORD, residuals);
        if (form != PL_FORM_LEAN)
            store_word(to.local + word * PL_WORD, locals);
        next = pack_behind(&recent, word, to.mask, next);
        hash_through(hashing, word, segments);
        if (word % NORM_WORDS == NORM_WORDS - 1 || word == words - 1) {
            size_t first = word - word % NORM_WORDS;
            out->squares += total_squares(sum_of_squares, to.residual + first * PL_WORD,
                                          (word + 1 - first) * PL_WORD);
            sum_of_squares = splat(0);
        }
    }
    end_hash(hashing, segments);
    out->values = pack_rest(&recent, words, to.mask, next);
    return true;
}

static bool withdraw(const pl_rule *rule, pl_arrays arrays, size_t words, uint32_t counter,
                     pl_withdrawal *out) {
#define WITHDRAW(kind)                                                                             \
    (arrays.residual ? withdraw_as(PL_FORM_STEP, kind, *rule, arrays, words, counter, out)         \
                     : withdraw_as(PL_FORM_LEAN, kind, *rule, arrays, words, counter, out))
    if (rule->dither)
        return WITHDRAW(DITHERED);
    return rule->mantissa_bits == 23 ? WITHDRAW(GATED) : WITHDRAW(GATED_AND_SHORTENED);
#undef WITHDRAW
}

/* Lists the members of 64 half words from `word` on, visiting only those that have any. */
INLINE uint16_t *list_rare(const uint64_t *mask, size_t word, uint16_t *next) {
    const float *halves = (const float *)(mask + word);
    uint64_t occupied = 0;
    EACH_VECTOR(lane) {
        uints ones = minimum((uints)load(halves + lane), splat_bits(1));
        occupied |= (uint64_t)below(splat_bits(0), ones) << lane;
    }
    for (; occupied; occupied &= occupied - 1) {
        size_t half = (size_t)__builtin_ctzll(occupied);
        uint32_t bits = pl_load32(halves + half);
        do
            *next++ = (uint16_t)(word * PL_WORD + half * 32 + (size_t)__builtin_ctz(bits));
        while (bits &= bits - 1);
    }
    return next;
}

static void list_places(const uint64_t *mask, size_t words, size_t count, uint16_t *places) {
    size_t word = 0;
    for (; 2 * count < words && word + PL_WORD / 2 <= words; word += PL_WORD / 2)
        places = list_rare(mask, word, places);
    const bool sparse = is_sparse(count, words);
    for (; word < words; word += VECTOR_WORDS)
        places = list_vector(mask, word, words, sparse, places);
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
            fetch_ahead(arrays, PL_THETA, i);
            fetch_ahead(arrays, PL_OUTPUT, i);
            floats theta = load(arrays.theta + i);
            floats g = divides ? load(sums + i) / divisor : load(sums + i) * inverse;
            floats momentum = mu * load(arrays.output + i) + g;
            floats stepped = fused(minus_lr, fused(mu, momentum, g), theta);
            momenta[lane / LANES] = stored_momentum(momentum);
            thetas[lane / LANES] = stepped;
            if (has_local) {
                fetch_ahead(arrays, PL_INPUT, i);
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
    pl_step_elements(rule, arrays, count - count % PL_WORD, count, sums, own);
}

enum {
    DIGEST_VECTORS = 8 /* that go through the rounds side by side, since each round is slow */
};

/* Each long that is loaded holds 8 / width elements, which go to as many vectors. */
INLINE uint64_t digest_as(size_t width, const uint8_t *elements, size_t count, uint64_t index) {
    const size_t per_long = 8 / width;
    const size_t per_pass = DIGEST_VECTORS * LANES / 2;
    longs keys;
    for (size_t lane = 0; lane < LANES / 2; lane++)
        keys[lane] = (index + 1 + lane * per_long) * PL_DIGEST_STRIDE;
    longs sums = {0};
    size_t i = 0;
    for (; i + per_pass <= count; i += per_pass, keys += per_pass * PL_DIGEST_STRIDE) {
        longs x[DIGEST_VECTORS];
#pragma GCC unroll 8
        for (size_t v = 0; v < DIGEST_VECTORS; v++) {
            const size_t first = v / per_long * sizeof(longs) / width;
            const size_t part = v % per_long;
            if (part == 0 && first * width % 64 == 0)
                pl_fetch_ahead(elements + (i + first) * width);
            memcpy(&x[v], elements + (i + first) * width, sizeof(longs));
            x[v] = (x[v] >> 8 * width * part & UINT64_MAX >> (64 - 8 * width)) + keys +
                   (first + part) * PL_DIGEST_STRIDE;
        }
#pragma GCC unroll 4
        for (int round = 0; round < PL_DIGEST_ROUNDS; round++) {
#pragma GCC unroll 8
            for (size_t v = 0; v < DIGEST_VECTORS; v++)
                x[v] = (longs)swap_lanes((uints)(x[v] ^ multiply_low(x[v], PL_DIGEST_FACTOR)), 1);
        }
#pragma GCC unroll 8
        for (size_t v = 0; v < DIGEST_VECTORS; v++)
            sums += x[v];
    }
    uint64_t sum = pl_digest_elements(elements + i * width, count - i, width, index + i);
    for (size_t lane = 0; lane < LANES / 2; lane++)
        sum += sums[lane];
    return sum;
}

static uint64_t digest(const void *elements, size_t count, size_t width, uint64_t index) {
#define DIGEST(width) digest_as(width, elements, count, index)
    return width == 1 ? DIGEST(1) : width == 2 ? DIGEST(2) : width == 4 ? DIGEST(4) : DIGEST(8);
#undef DIGEST
}

#endif
