/* Sums the squares of a new residual, for its norm. */
#ifndef PL_CUDA_SQUARES_CUH
#define PL_CUDA_SQUARES_CUH

#include "kernels/warp_tile.cuh"

/* Sums `squares` over the block in a fixed order, so that the norm is the same from run to run. */
PL_DEVICE void write_squares(double *totals, double squares) {
    __shared__ double sums[PL_WARPS];
    PL_UNROLL
    for (int distance = 1; distance < PL_LANES; distance *= 2)
        squares += __shfl_xor_sync(PL_ALL_LANES, squares, distance);
    if (threadIdx.x % PL_LANES == 0)
        sums[threadIdx.x / PL_LANES] = squares;
    __syncthreads();
    if (threadIdx.x > 0)
        return;
    for (unsigned warp = 1; warp < PL_WARPS; warp++)
        squares += sums[warp];
    totals[blockIdx.x] = squares;
}

/* Sums squares in FP32, since most GPUs are slow at doubles. Scaling by a power of two keeps them
 * in range. */
PL_DEVICE double sum_squares(const float *held, unsigned count) {
    unsigned largest = 0;
    PL_UNROLL
    for (unsigned i = 0; i < count; i++)
        largest = max(largest, __float_as_uint(held[i]) & 0x7F800000);
    largest = max(largest, 1U << 23);
    float down = __uint_as_float((254U << 23) - largest);
    float sum = 0;
    PL_UNROLL
    for (unsigned i = 0; i < count; i++)
        sum = __fmaf_rn(held[i] * down, held[i] * down, sum);
    double up = __uint_as_float(largest);
    return sum * up * up;
}

/* Adds up the tiles' squares, PL_TILE of them in each block, so that few cross to the host. */
PL_KERNEL(4) squares_kernel(const pl_sum_args args) {
    double sum = 0;
    for (uint64_t i = (uint64_t)blockIdx.x * PL_TILE + threadIdx.x, end = i + PL_TILE;
         i < end && i < args.count; i += PL_THREADS)
        sum += args.terms[i];
    write_squares(args.sums, sum);
}

#endif
