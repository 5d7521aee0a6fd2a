/* A round on one element, from the definition in docs/algorithm.md. It shares no code with the
 * library, and rounds by arithmetic where the library works on bits. */
#ifndef DEFINITION_H
#define DEFINITION_H

#include <stddef.h>

/* What a rank sends of s under the gate. */
float define_sent(float s, float theta, int mantissa_bits, float gate_scale);

/* Writes the quantum of each element of a tensor. */
void define_quanta(const float *theta, size_t count, float dither, float *quanta);

/* What a rank sends of s under the dithered rule, at this index in its tensor. */
float define_dithered(float s, float quantum, int rank, size_t index);

void define_nesterov(float *theta, float *momentum, float g, float lr, float mu);

#endif
