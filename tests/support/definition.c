#include "support/definition.h"

#include <math.h>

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

void define_nesterov(float *theta, float *momentum, float g, float lr, float mu) {
    float decayed = mu * *momentum;
    *momentum = decayed + g;
    *theta = fmaf(-lr, fmaf(mu, *momentum, g), *theta);
}
