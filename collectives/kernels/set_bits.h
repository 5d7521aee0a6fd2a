/* Lists the positions of a mask's set bits, in 16 bits each, for all SIMD instruction sets. Taking
 * one bit at a time would mispredict a branch in most words. */
#ifndef PL_SET_BITS_H
#define PL_SET_BITS_H

#include "kernels/lanes.h"

enum {
    VECTOR_WORDS = LANES / 2, /* the words of a mask that fill one vector */
    FEW_MEMBERS = 6,          /* the most set bits in a lane that list_sparse can take */
    SPARSE_MEMBERS = 6,       /* a sparse mask has fewer set bits than this for each word */
    PLACES_SLACK = 8          /* the positions that may be overwritten past the end of a list */
};

typedef uint16_t eight_places __attribute__((vector_size(16)));

/* For each byte, the positions of its set bits. */
static eight_places places_table[256];

static void fill_places_table(void) {
    for (unsigned byte = 0; byte < 256; byte++)
        for (unsigned bits = byte, found = 0; bits; bits &= bits - 1)
            places_table[byte][found++] = (uint16_t)__builtin_ctz(bits);
}

/* Whether a mask has so few set bits that list_sparse seldom gives up. */
INLINE bool is_sparse(size_t count, size_t words) {
    return count < SPARSE_MEMBERS * words;
}

/* Lists a word's members a byte at a time, and returns their end. */
INLINE uint16_t *list_word(uint64_t bits, size_t word, uint16_t *next) {
    eight_places base = (eight_places){0} + (uint16_t)(word * 64);
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++, bits >>= 8) {
        eight_places found = places_table[bits & 0xFF] + (base | (uint16_t)(8 * i));
        memcpy(next, &found, sizeof found);
        next += __builtin_popcountll(bits & 0xFF);
    }
    return next;
}

/* Clears each lane's lowest set bit, and returns that bit as a float, whose exponent tells where it
 * was. */
INLINE uints take_lowest(uints *bits) {
    uints before = *bits;
    *bits &= before - 1;
    return (uints) __builtin_convertvector((ints)(before ^ *bits), floats);
}

/* Lists the members of one vector of a set, all lanes at once, and returns their end. Returns NULL
 * if a lane has more than FEW_MEMBERS. */
INLINE uint16_t *list_sparse(const uint64_t *set, size_t word, uint16_t *next) {
    uints bits = (uints)load((const float *)(set + word));
    uints base;
    for (uint32_t lane = 0; lane < LANES; lane++)
        base[lane] = 32 * lane - 127;
    base += (uint32_t)word * 64;
    base = (base & 0xFFFF) | base << 16;
    uints pairs[FEW_MEMBERS / 2];
    for (size_t i = 0; i < FEW_MEMBERS / 2; i++) {
        uints first = take_lowest(&bits);
        uints exponents = (first >> 23 | take_lowest(&bits) >> 7) & 0x00FF00FF;
        pairs[i] = (uints)((shorts)exponents + (shorts)base);
    }
    if (any(bits))
        return NULL;
    /* Transposing brings each lane's positions together in 16 bytes. */
    const uints even[] = {zip_low(pairs[0], pairs[2]), zip_high(pairs[0], pairs[2])};
    const uints odd[] = {zip_low(pairs[1], pairs[1]), zip_high(pairs[1], pairs[1])};
    const uints lists[] = {zip_low(even[0], odd[0]), zip_high(even[0], odd[0]),
                           zip_low(even[1], odd[1]), zip_high(even[1], odd[1])};
    size_t counts[LANES];
#pragma GCC unroll 16
    for (size_t lane = 0; lane < LANES; lane++)
        counts[lane] = (size_t)__builtin_popcount(pl_load32((const char *)(set + word) + 4 * lane));
#pragma GCC unroll 16
    for (size_t lane = 0; lane < LANES; lane++) {
        memcpy(next, (const char *)&lists[lane % 4] + lane / 4 * 16, 16);
        next += counts[lane];
    }
    return next;
}

/* Lists the members of VECTOR_WORDS words from `word` on, or of those that are left. Returns their
 * end. */
INLINE uint16_t *list_vector(const uint64_t *set, size_t word, size_t words, bool sparse,
                             uint16_t *next) {
    uint16_t *end = sparse && word + VECTOR_WORDS <= words ? list_sparse(set, word, next) : NULL;
    if (end)
        return end;
    for (size_t last = PL_MIN(word + VECTOR_WORDS, words); word < last; word++)
        next = list_word(set[word], word, next);
    return next;
}

#endif
