#include "support/definition.h"

#include <math.h>
#include <stdint.h>

/* Rounds to a multiple of the last place of a float with this many mantissa bits. */
static double quantise(float x, int mantissa_bits, double (*to_integer)(double)) {
    if (x == 0 || isinf(x))
        return x;
    int exponent = ilogbf(x) < -126 ? -126 : ilogbf(x);
    return ldexp(to_integer(ldexp(x, mantissa_bits - exponent)), exponent - mantissa_bits);
}

float define_sent(float s, float theta, int mantissa_bits, float gate_scale) {
    float scaled = gate_scale * s;
    if (quantise(theta - scaled, 7, nearbyint) == quantise(theta, 7, nearbyint))
        return 0;
    return (float)quantise(s, mantissa_bits, round);
}

void define_quanta(const float *theta, size_t count, float dither, float *quanta) {
    for (size_t first = 0; first < count; first += 64) {
        size_t end = count - first < 64 ? count : first + 64;
        float quarters[4] = {0};
        for (size_t i = first; i < end; i++)
            quarters[i % 64 / 16] = fmaxf(quarters[i % 64 / 16], fabsf(theta[i]));
        float largest = fmaxf(fmaxf(quarters[0], quarters[1]), fmaxf(quarters[2], quarters[3]));
        float least = fminf(fminf(quarters[0], quarters[1]), fminf(quarters[2], quarters[3]));
        float size = fmaxf(fminf(2 * least, largest), fmaxf(largest / 64, 0x1p-100F));
        float spacing = ldexpf(1, ilogbf(size) - 7);
        for (size_t i = first; i < end; i++)
            quanta[i] = dither * spacing;
    }
}

static uint32_t mix(uint32_t x) {
    x ^= x >> 16;
    x *= 0x85EBCA6BU;
    x ^= x >> 13;
    x *= 0xC2B2AE35U;
    return x ^ x >> 16;
}

float define_dithered(float s, float quantum, int rank, size_t index) {
    uint32_t hashed = mix((uint32_t)index + mix((uint32_t)rank + 1));
    float phase = (float)(hashed >> 8 | 1) / 0x1p24F;
    float x = s / quantum;
    return fabsf(x) < 0x1p23F ? floorf(x + phase) * quantum : s;
}

void define_nesterov(float *theta, float *momentum, float g, float lr, float mu) {
    float decayed = mu * *momentum;
    *momentum = decayed + g;
    *theta = fmaf(-lr, fmaf(mu, *momentum, g), *theta);
    if (fabsf(*momentum) < 0x1p-120F)
        *momentum = 0;
}
