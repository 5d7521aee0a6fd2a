/* The kernels of scalar.c, written once on the operations of lanes.h. */
#ifndef PL_VECTOR_H
#define PL_VECTOR_H

#include "kernels/coast.h"
#include "kernels/commit.h"
#include "kernels/gaps.h"
#include "kernels/portable.h"
#include "kernels/select.h"
#include "kernels/set_bits.h"
#include "kernels/update.h"
#include "kernels/word_stream.h"

enum {
    PACK_WORDS = 128 /* words whose positions pack_words lists at once */
};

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
                fetch_line_ahead(theta, i);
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
    kernels->dither = dither;
    kernels->commit = commit;
    kernels->all_in_range = all_in_range;
    kernels->withdraw = withdraw;
    kernels->list_places = list_places;
    kernels->take_step = take_step;
    kernels->coast = coast;
    kernels->digest = digest;
    kernels->accumulate = accumulate;
    kernels->gather = gather;
    kernels->classify = classify;
    kernels->extract = extract;
    kernels->deposit = deposit;
}

#endif
