/* The kernels for Rice-coded gaps, for all SIMD instruction sets. scalar.c takes one member of a
 * set at a time. These first list a block of positions, so that the arithmetic on them vectorises
 * and no branch depends on where the members are. */
#ifndef PL_GAPS_H
#define PL_GAPS_H

#include "kernels/fields.h"
#include "kernels/set_bits.h"

typedef uint16_t wide_shorts __attribute__((vector_size(sizeof(wide_words))));

/* Lists the positions of a set's members, a block at a time. */
typedef struct lister {
    const uint64_t *set;
    size_t words;
    bool sparse;
    size_t word;   /* the next to be listed */
    size_t listed; /* positions held, which may be more than a block */
    /* The position before the block, the block, and room for a surplus. */
    uint16_t places[1 + FIELD_BLOCK + VECTOR_WORDS * PL_WORD + PLACES_SLACK];
} lister;

INLINE void start_listing(lister *self, const uint64_t *set, size_t words, size_t count) {
    *self = (lister){.set = set, .words = words, .sparse = is_sparse(count, words)};
    self->places[0] = UINT16_MAX; /* the first gap starts after position -1 */
}

/* Sets `gaps` to those before the next `block` members, and clears their padding. Only the last
 * block may be shorter than FIELD_BLOCK. */
INLINE void list_gaps(lister *self, size_t block, uint16_t *restrict gaps) {
    uint16_t *places = self->places;
    uint16_t *next = places + 1 + self->listed;
    size_t word = self->word;
    for (; next <= places + block && word < self->words; word += VECTOR_WORDS)
        next = list_vector(self->set, word, self->words, self->sparse, next);
    for (size_t i = 0; i < padded_count(block); i++)
        gaps[i] = (uint16_t)(places[i + 1] - places[i] - 1);
    memset(gaps + block, 0, (padded_count(block) - block) * sizeof *gaps);
    self->word = word;
    self->listed = (size_t)(next - places) - 1 - block;
    memmove(places, places + block, (1 + self->listed) * sizeof *places);
}

/* Appends, for each count, that many zeros and then a one. */
INLINE void put_unary(pl_bit_writer *writer, const uint16_t *zeros, size_t count) {
    for (size_t i = 0; i < count; i++) {
        unsigned left = zeros[i];
        for (; left >= WIDEST_PUT; left -= WIDEST_PUT)
            pl_put_bits(writer, 0, WIDEST_PUT);
        pl_put_bits(writer, UINT64_C(1) << left, left + 1);
    }
}

/* Like put_unary, for a padded block. Eight codes nearly always fit one write together. */
INLINE void put_unary_block(pl_bit_writer *writer, const uint16_t *zeros, size_t count) {
    uint64_t bits[FIELD_BLOCK / 4];
    uint64_t widths[FIELD_BLOCK / 4];
    const wide_words one = (wide_words){0} + 1;
    for (size_t i = 0; i < padded_count(count) / 4; i += WIDE) {
        /* Where each of four ones lies, as running sums in 16 bits each. */
        wide_words ones = load_wide(zeros + 4 * i) + 0x0001000100010000U;
        ones += ones << 16;
        ones += ones << 32;
        store_wide(bits + i, one << (ones & 63) | one << (ones >> 16 & 63) |
                                 one << (ones >> 32 & 63) | one << (ones >> 48 & 63));
        store_wide(widths + i, (ones >> 48) + 1);
    }
    for (size_t i = 0; i < count / 8; i++) {
        uint64_t width = widths[2 * i] + widths[2 * i + 1];
        if (__builtin_expect(width <= WIDEST_PUT, 1))
            pl_put_bits(writer, bits[2 * i] | bits[2 * i + 1] << widths[2 * i], (unsigned)width);
        else
            put_unary(writer, zeros + 8 * i, 8);
    }
    put_unary(writer, zeros + count / 8 * 8, count % 8);
}

static size_t write_gaps(const uint64_t *set, size_t words, size_t count, unsigned parameter,
                         uint8_t *low_bits, uint64_t *unary) {
    lister members;
    start_listing(&members, set, words, count);
    pl_bit_writer writer = {.next = (uint8_t *)unary};
    for (size_t first = 0; first < count; first += FIELD_BLOCK) {
        size_t block = PL_MIN(count - first, FIELD_BLOCK);
        uint16_t gaps[FIELD_BLOCK];
        uint16_t highs[FIELD_BLOCK];
        list_gaps(&members, block, gaps);
        for (size_t i = 0; i < padded_count(block); i += 4 * WIDE)
            store_wide(highs + i, (wide_words)((wide_shorts)load_wide(gaps + i) >> parameter));
        write_fixed(gaps, block, parameter, low_bits + first / 8 * parameter);
        put_unary_block(&writer, highs, block);
    }
    return (size_t)(pl_bits_end(&writer) - (uint8_t *)unary);
}

/* Writes `places` if it `lists`, and otherwise `set`. */
INLINE bool read_gaps_as(bool lists, const uint64_t *unary, size_t words, size_t count,
                         unsigned parameter, pl_span low_bits, uint64_t *set, uint16_t *places,
                         size_t size) {
    lister ones;
    start_listing(&ones, unary, words, count);
    size_t at = SIZE_MAX; /* the last member's position, which starts at -1 */
    for (size_t first = 0; first < count; first += FIELD_BLOCK) {
        size_t block = PL_MIN(count - first, FIELD_BLOCK);
        uint16_t highs[FIELD_BLOCK];
        uint16_t lows[FIELD_BLOCK];
        uint32_t steps[FIELD_BLOCK];
        list_gaps(&ones, block, highs);
        read_fixed(low_bits, first, block, parameter, lows);
        uint32_t all_highs = 0;
        uint32_t all_lows = 0;
        for (size_t i = 0; i < block; i++) {
            steps[i] = ((uint32_t)highs[i] << parameter) + lows[i] + 1;
            all_highs += highs[i];
            all_lows += lows[i];
        }
        if (at + ((size_t)all_highs << parameter) + all_lows + block >= size)
            return false;
#pragma GCC unroll 4
        for (size_t i = 0; i < block; i++) {
            at += steps[i];
            if (lists)
                places[first + i] = (uint16_t)at;
            else
                ((uint8_t *)set)[at / 8] |= (uint8_t)(1U << at % 8);
        }
    }
    return true;
}

static bool read_gaps(const uint64_t *unary, size_t words, size_t count, unsigned parameter,
                      pl_span low_bits, uint64_t *set, size_t size) {
    return read_gaps_as(false, unary, words, count, parameter, low_bits, set, NULL, size);
}

static bool read_places(const uint64_t *unary, size_t words, size_t count, unsigned parameter,
                        pl_span low_bits, uint16_t *places, size_t size) {
    return read_gaps_as(true, unary, words, count, parameter, low_bits, NULL, places, size);
}

static void install_gaps(pl_kernels *kernels) {
    kernels->write_gaps = write_gaps;
    kernels->read_gaps = read_gaps;
    kernels->read_places = read_places;
}

#endif
