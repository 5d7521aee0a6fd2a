/* The integer arithmetic of the dithered rule, which docs/algorithm.md defines. Device code
 * includes this too.
 *
 * A quantum is a normal power of two, so it is kept as a float's exponent field, in one byte. */
#ifndef PL_QUANTUM_H
#define PL_QUANTUM_H

#include <stdint.h>

#include "base/host_device.h"

enum {
    PL_DITHER_CODES = 17,            /* 1 stands for a dither of 1/256, and 17 for 256 */
    PL_LEAST_EXPONENT = 127 - 100,   /* smaller weights, and zeros, count as 2^-100 */
    PL_WHOLE_BITS = (127 + 23) << 23 /* a float of 2^23 or more has no fraction */
};

/* Returns a block's quantum, given the exponent field of its largest weight. BF16's spacing is 2^-7
 * of that weight's power of two, and `dither` is 2^(code - 9). */
PL_HOST_DEVICE uint32_t pl_quantum_exponent(uint32_t largest, uint32_t dither_code) {
    return (largest > PL_LEAST_EXPONENT ? largest : (uint32_t)PL_LEAST_EXPONENT) + dither_code - 16;
}

/* Returns the bits of 1 / quantum. Multiplying by that is the same as dividing. */
PL_HOST_DEVICE uint32_t pl_inverse_bits(uint32_t quantum_exponent) {
    return (254 - quantum_exponent) << 23;
}

/* Applies MurmurHash3's finaliser to a 32-bit variable, or to a vector of them. */
#define PL_MIX(x)                                                                                  \
    ((x) = ((x) ^ (x) >> 16) * 0x85EBCA6BU, (x) = ((x) ^ (x) >> 13) * 0xC2B2AE35U, (x) ^= (x) >> 16)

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
