/* The integer arithmetic of the dithered rule, which docs/algorithm.md defines. Device code
 * includes this too.
 *
 * A quantum is a normal power of two, so it is kept as a float's exponent field, in one byte. */
#ifndef PL_QUANTUM_H
#define PL_QUANTUM_H

#include <stdint.h>

#include "base/host_device.h"

enum {
    PL_QUARTER = 16,                 /* elements in a quarter of a block */
    PL_DITHER_CODES = 17,            /* 1 stands for a dither of 1/256, and 17 for 256 */
    PL_LEAST_EXPONENT = 127 - 100,   /* a block's size is at least 2^-100 */
    PL_OUTLIER_BITS = 6,             /* and at least 2^-6 of its largest weight */
    PL_WHOLE_BITS = (127 + 23) << 23 /* a float of 2^23 or more has no fraction */
};

/* Returns a block's size, given the least and the largest of its quarters' largest weights. All
 * three are exponent fields. The size is at most twice `least`, so that an outlier does not make
 * its neighbours coarse. */
PL_HOST_DEVICE uint32_t pl_size_exponent(uint32_t least, uint32_t largest) {
    uint32_t size = least < largest ? least + 1 : largest;
    size = size + PL_OUTLIER_BITS > largest ? size : largest - PL_OUTLIER_BITS;
    return size > PL_LEAST_EXPONENT ? size : (uint32_t)PL_LEAST_EXPONENT;
}

/* Returns a block's quantum, given the exponent field of its size. BF16's spacing is 2^-7 of that
 * power of two, and `dither` is 2^(code - 9). */
PL_HOST_DEVICE uint32_t pl_quantum_exponent(uint32_t size, uint32_t dither_code) {
    return size + dither_code - 16;
}

/* Returns the bits of 1 / quantum. Multiplying by that is the same as dividing. */
PL_HOST_DEVICE uint32_t pl_inverse_bits(uint32_t quantum_exponent) {
    return (254 - quantum_exponent) << 23;
}

/* PL_MIX applies MurmurHash3's finaliser to a 32-bit variable, or to a vector of them. PL_MIX_HIGH
 * gets only the top 16 bits right. */
#define PL_MIX_HIGH(x)                                                                             \
    ((x) = ((x) ^ (x) >> 16) * 0x85EBCA6BU, (x) = ((x) ^ (x) >> 13) * 0xC2B2AE35U)
#define PL_MIX(x) (PL_MIX_HIGH(x), (x) ^= (x) >> 16)

/* An element's *counter* is this plus its index in its tensor, modulo 2^32. */
PL_HOST_DEVICE uint32_t pl_first_counter(int rank) {
    uint32_t x = (uint32_t)rank + 1;
    return PL_MIX(x);
}

/* Returns an element's phase, which lies strictly between 0 and 1. */
PL_HOST_DEVICE float pl_dither_phase(uint32_t counter) {
    PL_MIX(counter);
    return (float)(int32_t)(counter >> 8 | 1) * 0x1p-24F;
}

#endif
