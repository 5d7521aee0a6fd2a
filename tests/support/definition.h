/* A round on one element, from the definition in docs/algorithm.md. It shares no code with the
 * library, and rounds by arithmetic where the library works on bits. */
#ifndef DEFINITION_H
#define DEFINITION_H

/* What a rank sends of s. */
float define_sent(float s, float theta, int mantissa_bits, float gate_scale);

void define_nesterov(float *theta, float *momentum, float g, float lr, float mu);

#endif
