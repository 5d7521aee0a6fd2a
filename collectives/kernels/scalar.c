/* The kernels in plain C: the definition that the others must match. */
#include <math.h>

#include "kernels/digest.h"
#include "kernels/momentum.h"
#include "kernels/portable.h"
#include "kernels/step.h"
#include "kernels/word_stream.h"

static void store(float *array, size_t i, float value) {
    pl_store32(array + i, pl_bits(value));
}

static bool is_set(const uint64_t *mask, size_t i) {
    return mask[i / PL_WORD] >> i % PL_WORD & 1;
}

/* Rounds to BF16: to nearest, ties to even, keeping subnormals. */
static float bf16(float x) {
    uint32_t bits = pl_bits(x);
    return pl_float((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000U);
}

/* Rounds to `mantissa_bits` bits: to nearest, ties away from zero. */
static float shorten(float x, int mantissa_bits) {
    uint32_t unit = 1U << (23 - mantissa_bits);
    return pl_float((pl_bits(x) + unit / 2) & -unit);
}

static void hash_if_wanted(const float *theta, size_t words, uint64_t *result) {
    if (result)
        *result = hash(theta, words * PL_WORD * sizeof *theta);
}

static size_t gate(const pl_rule *rule, pl_arrays arrays, size_t words, uint64_t *mask,
                   float *values, bool *in_range, uint64_t *theta_hash) {
    hash_if_wanted(arrays.theta, words, theta_hash);
    size_t count = 0;
    memset(mask, 0, words * sizeof *mask);
    for (size_t i = 0; i < words * PL_WORD; i++) {
        float s = pl_form_s(rule->form, arrays, i);
        float theta = arrays.theta ? pl_element(arrays.theta, i) : 0;
        if (!pl_in_range(s) || !pl_in_range(theta))
            *in_range = false;
        if (arrays.theta && bf16(theta - rule->gate_scale * s) == bf16(theta))
            continue;
        float sent = shorten(s, rule->mantissa_bits);
        if (sent != 0) {
            mask[i / PL_WORD] |= UINT64_C(1) << i % PL_WORD;
            values[count++] = sent;
        }
    }
    return count;
}

static uint32_t block_size(const float *theta) {
    uint32_t least = UINT32_MAX;
    uint32_t largest = 0;
    for (size_t first = 0; first < PL_WORD; first += PL_QUARTER) {
        uint32_t quarter = 0;
        for (size_t i = first; i < first + PL_QUARTER; i++)
            quarter = PL_MAX(quarter, (uint32_t)pl_exponent(pl_load32(theta + i)));
        least = PL_MIN(least, quarter);
        largest = PL_MAX(largest, quarter);
    }
    return pl_size_exponent(least, largest);
}

static size_t dither(const pl_rule *rule, pl_arrays arrays, size_t words, uint32_t counter,
                     uint8_t *quanta, uint64_t *mask, float *values, bool *in_range,
                     uint64_t *theta_hash) {
    hash_if_wanted(arrays.theta, words, theta_hash);
    size_t count = 0;
    for (size_t word = 0; word < words; word++) {
        size_t first = word * PL_WORD;
        quanta[word] = (uint8_t)pl_quantum_exponent(block_size(arrays.theta + first), rule->dither);
        float quantum = pl_float((uint32_t)quanta[word] << 23);
        mask[word] = 0;
        for (size_t i = first; i < first + PL_WORD; i++) {
            float s = pl_form_s(rule->form, arrays, i);
            if (!pl_in_range(s) || !pl_in_range(pl_element(arrays.theta, i)))
                *in_range = false;
            float x = s / quantum;
            float phase = pl_dither_phase(counter + (uint32_t)i);
            float sent = fabsf(x) < 0x1p23F ? floorf(x + phase) * quantum : s;
            if (sent != 0) {
                mask[word] |= UINT64_C(1) << i % PL_WORD;
                values[count++] = sent;
            }
        }
    }
    return count;
}

static size_t commit(const pl_rule *rule, pl_arrays arrays, size_t words, const uint64_t *own,
                     const float *own_values, const uint64_t *mask, const float *sums,
                     double *squares) {
    size_t used = 0;
    for (size_t i = 0; i < words * PL_WORD; i++) {
        float s = pl_form_s(rule->form, arrays, i);
        float sent = 0;
        if (is_set(own, i))
            sent = rule->dither ? *own_values++ : shorten(s, rule->mantissa_bits);
        float unsent = s - sent;
        if (rule->form != PL_FORM_LOSSLESS)
            *squares += (double)unsent * unsent;
        if (pl_has_residual(rule->form))
            store(arrays.residual, i, unsent);
        float total = is_set(mask, i) ? sums[used++] : 0;
        float g = (rule->add_own ? total + sent : total) / rule->divisor;
        if (!pl_is_step(rule->form)) {
            store(arrays.output, i, g);
            continue;
        }
        float momentum = rule->mu * pl_element(arrays.output, i) + g;
        float theta = fmaf(-rule->lr, fmaf(rule->mu, momentum, g), pl_element(arrays.theta, i));
        float progress = (pl_element(arrays.theta, i) - sent) - pl_element(arrays.input, i);
        store(arrays.output, i, pl_stored_momentum(momentum));
        store(arrays.theta, i, theta);
        store(arrays.input, i, rule->form == PL_FORM_LEAN ? theta - progress : theta);
    }
    return used;
}

static bool all_in_range(const float *values, size_t count) {
    unsigned outside = 0;
    for (size_t i = 0; i < count; i++)
        outside |= !pl_in_range(pl_element(values, i));
    return !outside;
}

static bool withdraw(const pl_rule *rule, pl_arrays arrays, size_t words, uint32_t counter,
                     pl_withdrawal *out) {
    pl_rule own = *rule;
    own.form = arrays.residual ? PL_FORM_STEP : PL_FORM_LEAN;
    hash_if_wanted(arrays.theta, words, out->theta_hash);
    for (size_t first = 0; first < words * PL_WORD; first += PL_WORD) {
        const pl_arrays word = {.input = arrays.input + first,
                                .theta = arrays.theta + first,
                                .residual = arrays.residual ? arrays.residual + first : NULL};
        uint64_t *mask = out->mask + first / PL_WORD;
        uint8_t quantum;
        bool in_range = arrays.residual || all_in_range(word.input, PL_WORD);
        if (rule->dither)
            dither(&own, word, 1, counter + (uint32_t)first, &quantum, mask, out->values, &in_range,
                   NULL);
        else
            gate(&own, word, 1, mask, out->values, &in_range, NULL);
        if (!in_range)
            return false;
        for (size_t i = 0; i < PL_WORD; i++) {
            float sent = is_set(mask, i) ? *out->values++ : 0;
            float left = pl_form_s(own.form, word, i) - sent;
            store(out->residual, first + i, left);
            if (arrays.residual)
                store(out->local, first + i, pl_element(word.theta, i) - sent);
            out->squares += (double)left * left;
        }
    }
    return true;
}

static void list_places(const uint64_t *mask, size_t words, size_t count, uint16_t *places) {
    (void)count;
    for (size_t word = 0; word < words; word++)
        for (uint64_t bits = mask[word]; bits; bits &= bits - 1)
            *places++ = (uint16_t)(word * PL_WORD + (size_t)__builtin_ctzll(bits));
}

static void take_step(const pl_rule *rule, pl_arrays arrays, size_t count, float *sums,
                      float *own) {
    pl_step_elements(rule, arrays, 0, count, sums, own);
}

static void coast(const pl_rule *rules, size_t steps, pl_arrays arrays, size_t count) {
    pl_coast_elements(rules, steps, arrays, 0, count);
}

static void accumulate(float *dense, size_t words, const uint64_t *mask, const float *values) {
    for (size_t word = 0; word < words; word++)
        for (uint64_t bits = mask[word]; bits; bits &= bits - 1)
            dense[word * PL_WORD + (size_t)__builtin_ctzll(bits)] += *values++;
}

static size_t gather(const float *dense, size_t words, const uint64_t *mask, float *values) {
    size_t count = 0;
    for (size_t word = 0; word < words; word++)
        for (uint64_t bits = mask[word]; bits; bits &= bits - 1)
            values[count++] = pl_element(dense, word * PL_WORD + (size_t)__builtin_ctzll(bits));
    return count;
}

static void classify(const float *theta, size_t words, const uint8_t *limits, uint64_t *near,
                     size_t stride) {
    for (size_t word = 0; word < words; word++) {
        uint64_t bits[PL_CLASSES] = {0};
        for (size_t i = 0; i < PL_WORD; i++) {
            int32_t exponent = pl_distance_exponent(pl_load32(theta + word * PL_WORD + i));
            for (size_t c = 0; c < PL_CLASSES; c++)
                bits[c] |= (uint64_t)(exponent < limits[c]) << i;
        }
        for (size_t c = 0; c < PL_CLASSES; c++)
            near[c * stride + word] = bits[c];
    }
}

static size_t extract(const uint64_t *bits, const uint64_t *mask, size_t words, uint64_t *stream) {
    word_writer writer = {.next = stream};
    for (size_t word = 0; word < words; word++) {
        uint64_t packed = 0;
        unsigned width = 0;
        for (uint64_t rest = mask[word]; rest; rest &= rest - 1)
            packed |= (uint64_t)((bits[word] & rest & -rest) != 0) << width++;
        put_word(&writer, packed, width);
    }
    return finish_words(&writer, stream);
}

static void deposit(const uint64_t *stream, const uint64_t *mask, size_t words, uint64_t *bits) {
    size_t at = 0;
    for (size_t word = 0; word < words; word++) {
        uint64_t packed = peek_word(stream, at);
        for (uint64_t rest = mask[word]; rest; rest &= rest - 1, packed >>= 1, at++)
            bits[word] |= rest & -rest & -(packed & 1);
    }
}

/* Sets bits in rising order. The word stays in a register, which a plain |= would reload. */
typedef struct bit_setter {
    uint64_t *words;
    size_t index;
    uint64_t word;
} bit_setter;

static inline void set_bit(bit_setter *setter, size_t at) {
    uint64_t same_word = -(uint64_t)(at / 64 == setter->index);
    setter->word = (setter->word & same_word) | UINT64_C(1) << at % 64;
    setter->index = at / 64;
    setter->words[at / 64] = setter->word;
}

static size_t write_gaps(const uint64_t *set, size_t words, size_t count, unsigned parameter,
                         uint8_t *low_bits, uint64_t *unary) {
    (void)count;
    memset(unary, 0, words * sizeof *unary);
    pl_bit_writer writer = {.next = low_bits};
    bit_setter setter = {.words = unary};
    size_t next = 0;
    size_t length = 0;
    for (size_t word = 0; word < words; word++) {
        for (uint64_t bits = set[word]; bits; bits &= bits - 1) {
            size_t gap = word * 64 + (size_t)__builtin_ctzll(bits) - next;
            next += gap + 1;
            pl_put_bits(&writer, gap & ((1U << parameter) - 1), parameter);
            length += gap >> parameter;
            set_bit(&setter, length++);
        }
    }
    return pl_ceil_div(length, 8);
}

/* Writes `places` if it `lists`, and otherwise `set`. */
static inline bool read_gaps_as(bool lists, const uint64_t *unary, size_t words, unsigned parameter,
                                pl_span low_bits, uint64_t *set, uint16_t *places, size_t size) {
    bit_setter setter = {.words = set};
    size_t seen = 0;
    size_t lows = 0;
    for (size_t word = 0; word < words; word++) {
        for (uint64_t bits = unary[word]; bits; bits &= bits - 1, seen++) {
            size_t zeros = word * 64 + (size_t)__builtin_ctzll(bits) - seen;
            lows += pl_peek_bits(low_bits, seen * parameter) & ((1U << parameter) - 1);
            size_t at = (zeros << parameter) + lows + seen;
            if (at >= size)
                return false;
            if (lists)
                places[seen] = (uint16_t)at;
            else
                set_bit(&setter, at);
        }
    }
    return true;
}

static bool read_gaps(const uint64_t *unary, size_t words, size_t count, unsigned parameter,
                      pl_span low_bits, uint64_t *set, size_t size) {
    (void)count;
    return read_gaps_as(false, unary, words, parameter, low_bits, set, NULL, size);
}

static bool read_places(const uint64_t *unary, size_t words, size_t count, unsigned parameter,
                        pl_span low_bits, uint16_t *places, size_t size) {
    (void)count;
    return read_gaps_as(true, unary, words, parameter, low_bits, NULL, places, size);
}

void pl_install_scalar(pl_kernels *kernels) {
    install_portable(kernels);
    kernels->gate = gate;
    kernels->dither = dither;
    kernels->commit = commit;
    kernels->all_in_range = all_in_range;
    kernels->withdraw = withdraw;
    kernels->list_places = list_places;
    kernels->take_step = take_step;
    kernels->coast = coast;
    kernels->digest = pl_digest_elements;
    kernels->accumulate = accumulate;
    kernels->gather = gather;
    kernels->classify = classify;
    kernels->extract = extract;
    kernels->deposit = deposit;
    kernels->write_gaps = write_gaps;
    kernels->read_gaps = read_gaps;
    kernels->read_places = read_places;
}
