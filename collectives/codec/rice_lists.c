#include "codec/rice_lists.h"

#include "codec/rice.h"

enum {
    STEP = 56 /* bits that are written or read at once */
};

void pl_put_numbers(pl_bit_writer *writer, const uint32_t *numbers, size_t count,
                    unsigned parameter) {
    pl_bit_writer own = *writer; /* a copy can stay in registers */
    for (size_t i = 0; parameter > 0 && i < count; i++)
        pl_put_bits(&own, numbers[i] & ((1U << parameter) - 1), parameter);
    for (size_t i = 0; i < count; i++) {
        uint32_t zeros = numbers[i] >> parameter;
        for (; zeros >= STEP; zeros -= STEP)
            pl_put_bits(&own, 0, STEP);
        pl_put_bits(&own, UINT64_C(1) << zeros, zeros + 1);
    }
    *writer = own;
}

bool pl_take_numbers(pl_bit_reader *reader, uint32_t *numbers, size_t count, unsigned parameter,
                     uint32_t limit) {
    pl_bit_reader lows = *reader;
    size_t next = lows.at + count * parameter; /* where the next unary part starts */
    size_t found = 0;
    for (size_t at = next; found < count; at += STEP) {
        if (at >= 8 * lows.bytes.size)
            return false;
        uint64_t ones = pl_peek_bits(lows.bytes, at) & ((UINT64_C(1) << STEP) - 1);
        for (; ones && found < count; ones &= ones - 1) {
            size_t one = at + (size_t)__builtin_ctzll(ones);
            uint64_t number = (uint64_t)(one - next) << parameter | pl_take_bits(&lows, parameter);
            if (number >= limit)
                return false;
            numbers[found++] = (uint32_t)number;
            next = one + 1;
        }
    }
    reader->at = next;
    return true;
}

/* Lists the items below `size` that are not among the rising `items`. */
static void complement(const uint32_t *items, size_t count, size_t size, uint32_t *others) {
    uint32_t item = 0;
    for (size_t i = 0; i <= count; i++, item++)
        for (size_t end = i < count ? items[i] : size; item < end; item++)
            *others++ = item;
}

void pl_put_subset(pl_bit_writer *writer, const uint32_t *members, size_t count, size_t size,
                   uint32_t *scratch) {
    size_t listed = PL_MIN(count, size - count);
    if (listed < count)
        complement(members, count, size, scratch);
    const uint32_t *items = listed < count ? scratch : members;
    uint32_t next = 0;
    for (size_t i = 0; i < listed; i++) {
        uint32_t item = items[i];
        scratch[i] = item - next;
        next = item + 1;
    }
    pl_put_numbers(writer, scratch, listed, pl_rice_parameter(listed, size));
}

bool pl_take_subset(pl_bit_reader *reader, uint32_t *members, size_t count, size_t size,
                    uint32_t *scratch) {
    size_t listed = PL_MIN(count, size - count);
    uint32_t *items = listed < count ? scratch : members;
    if (!pl_take_numbers(reader, items, listed, pl_rice_parameter(listed, size), (uint32_t)size))
        return false;
    uint64_t next = 0;
    for (size_t i = 0; i < listed; i++) {
        next += items[i];
        items[i] = (uint32_t)next++;
    }
    if (next > size)
        return false;
    if (listed < count)
        complement(items, listed, size, members);
    return true;
}
