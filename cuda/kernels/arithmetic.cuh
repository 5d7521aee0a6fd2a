/* What the kernels that compute share. Every operation on a round's values is an
 * intrinsic that rounds once and is never fused, so the bits are those of
 * collectives/kernels/scalar.c. */
#ifndef PL_CUDA_ARITHMETIC_CUH
#define PL_CUDA_ARITHMETIC_CUH

#include "kernels/momentum.h"
#include "kernels/packets.cuh"

/* Rounds off the mantissa bits below `unit`, to nearest with ties away from zero. */
PL_DEVICE float shorten(float x, unsigned unit) {
    return __uint_as_float((__float_as_uint(x) + unit / 2) & ~(unit - 1));
}

/* Reads `rows` rows of an array from row `first` on, or gives zeros if it is not wanted. */
PL_DEVICE void load_if(bool wanted, const dense_tile *dense, unsigned array, warp_tile own,
                       unsigned first, unsigned rows, float *held) {
    own.size = wanted ? own.size : 0;
    PL_UNROLL
    for (unsigned row = 0; row < rows; row++)
        load_row(dense, array, own, first + row, held + 4 * row);
}

/* Computes s, the pseudo-gradient plus the residual. In a lossless round this turns -0 into +0,
 * which is harmless because neither is sent. */
PL_DEVICE float form_s(const pl_arithmetic *rule, float input, float theta, float residual) {
    return __fadd_rn(rule->form == PL_GPU_STEP ? __fsub_rn(theta, input) : input, residual);
}

/* Most sums are zero, and division is slow. */
PL_DEVICE float mean_of(float sum, float divisor) {
    return sum != 0 ? __fdiv_rn(sum, divisor) : 0;
}

PL_DEVICE void take_nesterov_step(float lr, float mu, float g, float *theta, float *momentum) {
    float moved = __fadd_rn(__fmul_rn(mu, *momentum), g);
    *theta = __fmaf_rn(-lr, __fmaf_rn(mu, moved, g), *theta);
    *momentum = pl_stored_momentum(moved);
}

/* Sums two per-warp numbers over the block. Every thread must call this, and only the first warp
 * gets the sums. */
PL_DEVICE pl_tally add_tallies(unsigned count, unsigned other) {
    __shared__ unsigned numbers[PL_WARPS][2];
    if (threadIdx.x % PL_LANES == 0) {
        numbers[threadIdx.x / PL_LANES][0] = count;
        numbers[threadIdx.x / PL_LANES][1] = other;
    }
    __syncthreads();
    pl_tally tally = {0, 0, 0};
    for (unsigned warp = 0; warp < PL_WARPS && threadIdx.x < PL_LANES; warp++) {
        tally.count += numbers[warp][0];
        tally.other += numbers[warp][1];
    }
    return tally;
}

#endif
