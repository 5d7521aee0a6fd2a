/* Rice-coded lists of numbers, and subsets, within a bit string. Unlike rice.h's subsets they have
 * no header and no padding, which matters in a packet of a few dozen bytes. A list has all its low
 * bits and then all its unary parts, so that neither loop waits on the other. */
#ifndef PL_RICE_LISTS_H
#define PL_RICE_LISTS_H

#include "base/bitstream.h"

/* Reads zeros past the end of its bytes, so compare `at` with their size after the last read. */
typedef struct pl_bit_reader {
    pl_span bytes;
    size_t at;
} pl_bit_reader;

/* Consumes at most 32 bits. */
static inline uint32_t pl_take_bits(pl_bit_reader *reader, unsigned width) {
    uint64_t bits = pl_peek_bits(reader->bytes, reader->at);
    reader->at += width;
    return (uint32_t)(bits & ((UINT64_C(1) << width) - 1));
}

void pl_put_numbers(pl_bit_writer *writer, const uint32_t *numbers, size_t count,
                    unsigned parameter);
/* Returns false if the bits run out, or a number is not below `limit`. */
bool pl_take_numbers(pl_bit_reader *reader, uint32_t *numbers, size_t count, unsigned parameter,
                     uint32_t limit);

/* A subset is `count` rising `members` below `size`, and the reader must know both numbers. It
 * takes at most 20 bits for each member. `scratch` has room for `count` items. */
void pl_put_subset(pl_bit_writer *writer, const uint32_t *members, size_t count, size_t size,
                   uint32_t *scratch);
/* Returns false if the bits are malformed. */
bool pl_take_subset(pl_bit_reader *reader, uint32_t *members, size_t count, size_t size,
                    uint32_t *scratch);

#endif
