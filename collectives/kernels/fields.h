/* Writes and reads a block of bit fields at a time, low bits first. Like portable.h, it is plain C
 * that each instruction set compiles for itself.
 *
 * Each write to a bit stream waits for the one before. So neighbouring fields are first merged into
 * 64-bit words, in loops that vectorise, which leaves the serial loop fewer and wider fields. */
#ifndef PL_FIELDS_H
#define PL_FIELDS_H

#include "base/bitstream.h"

enum {
    FIELD_BLOCK = 256, /* the most fields in a call */
    FIELD_GROUP = 32,  /* arrays are padded to a multiple of this, so that loops need no tail */
    WIDEST_PUT = 56    /* the most bits that pl_put_bits takes */
};

/* Compilers vectorise a 64-bit shift by a varying amount badly or not at all, so loops that need
 * one use this vector of the instruction set's own width. */
#if defined(__AVX512F__)
typedef uint64_t wide_words __attribute__((vector_size(64)));
#elif defined(__AVX2__)
typedef uint64_t wide_words __attribute__((vector_size(32)));
#else
typedef uint64_t wide_words __attribute__((vector_size(16)));
#endif

enum {
    WIDE = sizeof(wide_words) / sizeof(uint64_t)
};

static inline wide_words load_wide(const void *from) {
    wide_words x;
    memcpy(&x, from, sizeof x);
    return x;
}

static inline void store_wide(void *to, wide_words x) {
    memcpy(to, &x, sizeof x);
}

static inline size_t padded_count(size_t count) {
    return (count + FIELD_GROUP - 1) & ~(size_t)(FIELD_GROUP - 1);
}

/* Returns `size` readable bytes that start at byte `at` of the span. If they reach past its end,
 * they are copied to `spare`, with zeros for those that are missing. */
static inline const uint8_t *readable(pl_span from, size_t at, size_t size, uint8_t *spare) {
    if (at + size <= from.size)
        return from.data + at;
    memset(spare, 0, size);
    return at < from.size ? memcpy(spare, from.data + at, from.size - at) : spare;
}

/* Writes fields that all have `width` bits, at most 8. Their padding must be zero. Up to eight
 * bytes past the last field are overwritten. */
static inline void write_small(const uint8_t *fields, size_t count, unsigned width, uint8_t *out) {
    size_t padded = padded_count(count);
    uint64_t merged[FIELD_BLOCK / 8];
    for (size_t i = 0; i < padded / 8; i++) {
        uint64_t x = pl_load64(fields + 8 * i);
        x = (x & 0x00FF00FF00FF00FFU) | (x & 0xFF00FF00FF00FF00U) >> (8 - width);
        x = (x & 0x0000FFFF0000FFFFU) | (x & 0xFFFF0000FFFF0000U) >> (16 - 2 * width);
        merged[i] = (x & 0x00000000FFFFFFFFU) | (x & 0xFFFFFFFF00000000U) >> (32 - 4 * width);
    }
    /* Eight fields fill `width` whole bytes. */
#pragma GCC unroll 4
    for (size_t i = 0; i < (count + 7) / 8; i++)
        pl_store64(out + i * width, merged[i]);
}

/* Like write_small, for the low `width` bits of each field, up to 16. */
static inline void write_fixed(const uint16_t *fields, size_t count, unsigned width, uint8_t *out) {
    const unsigned mask = (1U << width) - 1;
    if (width > 8) {
        pl_bit_writer writer = {.next = out};
        for (size_t i = 0; i < count; i++)
            pl_put_bits(&writer, fields[i] & mask, width);
        return;
    }
    uint8_t narrowed[FIELD_BLOCK];
    for (size_t i = 0; i < padded_count(count); i++)
        narrowed[i] = (uint8_t)(fields[i] & mask);
    write_small(narrowed, count, width, out);
}

/* The inverse of write_fixed, from field `first` on, which is a multiple of 8. It fills the padding
 * with whatever follows in the span. */
static inline void read_fixed(pl_span from, size_t first, size_t count, unsigned width,
                              uint16_t *fields) {
    size_t padded = padded_count(count);
    if (width > 8) {
        for (size_t i = 0; i < padded; i++)
            fields[i] = (uint16_t)(pl_peek_bits(from, (first + i) * width) & ((1U << width) - 1));
        return;
    }
    uint8_t spare[FIELD_BLOCK + 8];
    const uint8_t *in = readable(from, first / 8 * width, padded / 8 * width + 8, spare);
    uint64_t merged[FIELD_BLOCK / 8];
#pragma GCC unroll 4
    for (size_t i = 0; i < padded / 8; i++)
        merged[i] = pl_load64(in + i * width);
    const uint64_t four = (UINT64_C(1) << 4 * width) - 1;
    const uint64_t two = ((UINT64_C(1) << 2 * width) - 1) * 0x0000000100000001U;
    const uint64_t one = ((UINT64_C(1) << width) - 1) * 0x0001000100010001U;
    for (size_t i = 0; i < padded / 8; i++) {
        uint64_t x = merged[i];
        x = (x & four) | (x >> 4 * width & four) << 32;
        x = (x & two) | (x >> 2 * width & two) << 16;
        merged[i] = (x & one) | (x >> width & one) << 8;
    }
    for (size_t i = 0; i < padded; i++)
        fields[i] = ((const uint8_t *)merged)[i];
}

/* Returns the sum of each two neighbouring widths. */
static inline wide_words pair_widths(wide_words widths) {
    return (widths & UINT32_MAX) + (widths >> 32);
}

static inline uint64_t add_lanes(wide_words x) {
    uint64_t total = 0;
    for (size_t lane = 0; lane < WIDE; lane++)
        total += x[lane];
    return total;
}

/* Returns 1 in the lanes whose width, which is at most 64, is too much for pl_put_bits. */
static inline wide_words too_wide(wide_words widths) {
    return (widths + (63 - WIDEST_PUT)) >> 6;
}

/* Appends fields of up to 32 bits each. It clears the padding of both arrays. */
static inline void write_fields(pl_bit_writer *stream, uint32_t *fields, uint32_t *widths,
                                size_t count) {
    size_t pairs = padded_count(count) / 2;
    for (size_t i = count; i < 2 * pairs; i++)
        fields[i] = widths[i] = 0;
    uint64_t merged[FIELD_BLOCK / 2];
    uint64_t paired[FIELD_BLOCK / 2];
    wide_words totals = {0};
    wide_words misfits = {0};
    for (size_t i = 0; i < pairs; i += WIDE) {
        wide_words both = load_wide(fields + 2 * i);
        wide_words width = load_wide(widths + 2 * i);
        store_wide(merged + i, (both & UINT32_MAX) | both >> 32 << (width & UINT32_MAX));
        store_wide(paired + i, pair_widths(width));
        totals += pair_widths(width);
        misfits |= too_wide(pair_widths(width));
    }
    if (add_lanes(totals) == 0)
        return;
    pl_bit_writer writer = *stream;
    if (add_lanes(misfits) == 0) {
#pragma GCC unroll 4
        for (size_t i = 0; i < pairs; i++)
            pl_put_bits(&writer, merged[i], (unsigned)paired[i]);
    } else {
        for (size_t i = 0; i < count; i++)
            pl_put_bits(&writer, fields[i], widths[i]);
    }
    *stream = writer;
}

/* Reads fields from bit `at` on, and returns the position after the last. A field's bits above its
 * width are not cleared. It clears the padding of `widths`, and fills that of `fields`. */
static inline size_t read_fields(pl_span from, size_t at, uint32_t *widths, size_t count,
                                 uint32_t *fields) {
    size_t pairs = padded_count(count) / 2;
    for (size_t i = count; i < 2 * pairs; i++)
        widths[i] = 0;
    uint64_t paired[FIELD_BLOCK / 2];
    wide_words totals = {0};
    wide_words misfits = {0};
    for (size_t i = 0; i < pairs; i += WIDE) {
        wide_words width = pair_widths(load_wide(widths + 2 * i));
        store_wide(paired + i, width);
        totals += width;
        misfits |= too_wide(width);
    }
    size_t total = add_lanes(totals);
    uint8_t spare[4 * FIELD_BLOCK + 16];
    const uint8_t *in = readable(from, at / 8, total / 8 + 9, spare);
    size_t next = at % 8;
    if (total == 0) {
        memset(fields, 0, 2 * pairs * sizeof *fields);
    } else if (add_lanes(misfits) == 0) {
        uint64_t merged[FIELD_BLOCK / 2];
#pragma GCC unroll 4
        for (size_t i = 0; i < pairs; next += paired[i++])
            merged[i] = pl_load64(in + next / 8) >> next % 8;
        for (size_t i = 0; i < pairs; i += WIDE) {
            wide_words both = load_wide(merged + i);
            wide_words second = both >> (load_wide(widths + 2 * i) & UINT32_MAX);
            store_wide(fields + 2 * i, (both & UINT32_MAX) | second << 32);
        }
    } else {
        for (size_t i = 0; i < 2 * pairs; next += widths[i++])
            fields[i] = (uint32_t)(pl_load64(in + next / 8) >> next % 8);
    }
    return at + total;
}

#endif
