/* The dithered rule's arithmetic. Each of its blocks is a word, which sixteen lanes of a row hold.
 */
#ifndef PL_CUDA_DITHER_CUH
#define PL_CUDA_DITHER_CUH

#include "kernels/dense.cuh"
#include "kernels/quantum.h"

enum {
    QUARTER_LANES = PL_QUARTER / 4,
    WORD_LANES = 16
};

/* The word that has a lane's four elements of a row, numbered across all tensors. */
PL_DEVICE uint64_t word_of_row(warp_tile own, unsigned row) {
    return own.first / 64 + offset_of(own, 4 * row) / 64;
}

/* Returns the exponent field of that word's quantum. All lanes must call this. */
PL_DEVICE unsigned find_quantum(const float *four_weights, unsigned dither) {
    unsigned largest = 0;
    PL_UNROLL
    for (unsigned k = 0; k < 4; k++)
        largest = max(largest, __float_as_uint(four_weights[k]) << 1);
    PL_UNROLL
    for (int distance = 1; distance < QUARTER_LANES; distance *= 2) {
        unsigned other = __shfl_xor_sync(PL_ALL_LANES, largest, distance);
        largest = max(largest, other);
    }
    unsigned least = largest;
    PL_UNROLL
    for (int distance = QUARTER_LANES; distance < WORD_LANES; distance *= 2) {
        unsigned other_least = __shfl_xor_sync(PL_ALL_LANES, least, distance);
        unsigned other_largest = __shfl_xor_sync(PL_ALL_LANES, largest, distance);
        least = min(least, other_least);
        largest = max(largest, other_largest);
    }
    return pl_quantum_exponent(pl_size_exponent(least >> 24, largest >> 24), dither);
}

/* The counter of a lane's first element in a row. Padding may get any, since its s is zero. */
PL_DEVICE unsigned counter_of_row(const dense_tile *dense, const pl_arithmetic *rule, warp_tile own,
                                  unsigned row) {
    uint64_t element = own.first + offset_of(own, 4 * row);
    const pl_gpu_tensor *tensor = tensor_of_row(dense, own, row);
    return rule->first_counter + ((unsigned)element - (unsigned)tensor->first);
}

/* Returns what is sent of s, given the quantum's exponent field. */
PL_DEVICE float whole_quanta(float s, unsigned quantum, unsigned counter) {
    float x = __fmul_rn(s, __uint_as_float(pl_inverse_bits(quantum)));
    float quanta = floorf(__fadd_rn(x, pl_dither_phase(counter)));
    return fabsf(x) < 0x1p23F ? __fmul_rn(quanta, __uint_as_float(quantum << 23)) : s;
}

#endif
