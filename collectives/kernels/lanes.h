/* Vectors of LANES elements, and the operations on them that C has no operator for. An
 * instruction set's file defines LANES, includes this, and defines the functions declared here.
 * A `lanes` has bit i for lane i. */
#ifndef PL_LANES_H
#define PL_LANES_H

#include "kernels/kernels.h"

#define INLINE static inline __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t uints __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint64_t longs __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef unsigned lanes;

/* Returns the lanes where a != b as floats, so that +0 and -0 are equal. */
INLINE lanes differ(floats a, floats b);
/* Returns the lanes where a < b. Both must be below 2^31. */
INLINE lanes below(uints a, uints b);
INLINE uints maximum(uints a, uints b);
INLINE uints minimum(uints a, uints b);
/* Lane i gets lane i ^ distance. The distance is a constant power of two, below LANES. */
INLINE uints swap_lanes(uints x, unsigned distance);
/* The low half of each long, times `factor`, in 64 bits. */
INLINE longs multiply_low(longs x, uint32_t factor);
INLINE floats round_down(floats x);
/* Whether any bit is set. */
INLINE bool any(uints x);
/* Packs four vectors of values below 256 into one vector of bytes, in order. */
INLINE bytes narrow(const uints *four);
/* Within each group of four lanes, zip_low gives a0 b0 a1 b1, and zip_high gives a2 b2 a3 b3. */
INLINE uints zip_low(uints a, uints b);
INLINE uints zip_high(uints a, uints b);
/* A bit for each byte where a < b. */
INLINE uint64_t bytes_below(bytes a, bytes b);
/* a * b + c, rounded once. */
INLINE floats fused(floats a, floats b, floats c);
/* x in the chosen lanes, and +0 in the others. */
INLINE floats keep(floats x, lanes chosen);
/* The chosen lanes moved to the front; the rest is unspecified. */
INLINE floats compress(floats x, lanes chosen);
/* The front lanes moved to the chosen ones, and +0 in the others. */
INLINE floats expand(floats x, lanes chosen);
/* A non-temporal store to an address that is a multiple of 16, and the fence that must follow a
 * series of them. */
INLINE void stream(float *to, floats x);
INLINE void end_streams(void);

INLINE floats load(const float *from) {
    floats x;
    memcpy(&x, (const char *)from, sizeof x);
    return x;
}

INLINE void store(float *to, floats x) {
    memcpy((char *)to, &x, sizeof x);
}

INLINE uints splat_bits(uint32_t bits) {
    return (uints){0} + bits;
}

INLINE floats splat(float x) {
    return (floats)splat_bits(pl_bits(x));
}

INLINE lanes lanes_at(uint64_t word, unsigned first) {
    return (lanes)(word >> first) & ((1U << LANES) - 1);
}

/* get_lanes and set_lanes access a mask word in memory, which saves shifts if LANES is a whole
 * number of bytes. Set a word's lanes in ascending order. */
INLINE lanes get_lanes(const uint64_t *word, unsigned first) {
    if (LANES < 8)
        return lanes_at(*word, first);
    lanes chosen = 0;
    memcpy(&chosen, (const char *)word + first / 8, LANES / 8);
    return chosen;
}

INLINE void set_lanes(uint64_t *word, unsigned first, lanes chosen) {
    if (LANES < 8)
        *word = (first ? *word : 0) | (uint64_t)chosen << first;
    else
        memcpy((char *)word + first / 8, &chosen, LANES / 8);
}

#endif
