/* The commit kernels, the only ones of a round that write to the caller's arrays. */
#ifndef PL_CUDA_COMMIT_CUH
#define PL_CUDA_COMMIT_CUH

#include "kernels/arithmetic.cuh"
#include "kernels/dither.cuh"
#include "kernels/momentum.h"

enum {
    COMMIT_ROWS =
        1, /* of each array, that a warp loads before it uses any; more would spill registers */
    COMMIT_BLOCKS = 4 /* that must fit on a multiprocessor, which allows 64 registers */
};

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

/* Sets what this rank sent of a lane's four s of a row. `sent` has a bit for each. */
PL_DEVICE void find_sent(const dense_tile *dense, bool dithered, const pl_arithmetic *rule,
                         warp_tile own, unsigned row, unsigned sent, const float *s, float *four) {
    PL_UNROLL
    for (unsigned k = 0; k < 4; k++)
        four[k] = !dithered && has(sent, k) ? shorten(s[k], rule->unit) : 0;
    if (!dithered || (sent & 15) == 0)
        return;
    unsigned quantum = __ldca(rule->quanta + word_of_row(own, row));
    unsigned counter = counter_of_row(dense, rule, own, row);
    PL_UNROLL
    for (unsigned k = 0; k < 4; k++)
        four[k] = whole_quanta(s[k], quantum, counter + k);
}

/* Returns the sum of the squares of this lane's new residuals. */
PL_DEVICE double commit_warp_tile(dense_tile dense, bool dithered, const pl_arithmetic *rule,
                                  warp_tile own, unsigned sent, const packet_tile *packet) {
    enum {
        COUNT = 4 * COMMIT_ROWS
    };
    bool gated = dithered || rule->form != PL_GPU_LOSSLESS;
    bool step = rule->form == PL_GPU_STEP;
    double squares = 0;
    PL_NO_UNROLL
    for (unsigned row = 0; row < PL_ROWS; row += COMMIT_ROWS) {
        float input[COUNT];
        float residual[COUNT];
        float theta[COUNT];
        float momentum[COUNT];
        float out[COUNT];
        load_if(gated, &dense, PL_GPU_INPUT, own, row, COMMIT_ROWS, input);
        load_if(gated, &dense, PL_GPU_RESIDUAL, own, row, COMMIT_ROWS, residual);
        load_if(step, &dense, PL_GPU_THETA, own, row, COMMIT_ROWS, theta);
        load_if(step, &dense, PL_GPU_OUTPUT, own, row, COMMIT_ROWS, momentum);
        PL_UNROLL
        for (unsigned r = 0; r < COMMIT_ROWS; r++)
            read_row(packet, own, row + r, out + 4 * r);
        PL_UNROLL
        for (unsigned i = 0; i < COUNT; i++)
            residual[i] = form_s(rule, input[i], theta[i], residual[i]);
        float mine[COUNT];
        PL_UNROLL
        for (unsigned r = 0; r < COMMIT_ROWS; r++)
            find_sent(&dense, dithered, rule, own, row + r, sent >> 4 * (row + r), residual + 4 * r,
                      mine + 4 * r);
        PL_UNROLL
        for (unsigned i = 0; i < COUNT; i++) {
            residual[i] = __fsub_rn(residual[i], mine[i]);
            out[i] = rule->adds_own ? __fadd_rn(out[i], mine[i]) : out[i];
            /* Most sums are zero, and division is slow. */
            float g = out[i] != 0 ? __fdiv_rn(out[i], rule->divisor) : 0;
            momentum[i] = __fadd_rn(__fmul_rn(rule->mu, momentum[i]), g);
            theta[i] = __fmaf_rn(-rule->lr, __fmaf_rn(rule->mu, momentum[i], g), theta[i]);
            out[i] = step ? pl_stored_momentum(momentum[i]) : g;
        }
        squares += sum_squares(residual, COUNT);
        PL_UNROLL
        for (unsigned r = 0; r < COMMIT_ROWS; r++) {
            store_row(&dense, PL_GPU_OUTPUT, own, row + r, out + 4 * r);
            if (gated)
                store_row(&dense, PL_GPU_RESIDUAL, own, row + r, residual + 4 * r);
            if (step) {
                store_row(&dense, PL_GPU_THETA, own, row + r, theta + 4 * r);
                store_row(&dense, PL_GPU_INPUT, own, row + r, theta + 4 * r);
            }
        }
    }
    return squares;
}

/* Writes the round's results: the new residual, and either the reduced values or the Nesterov
 * step. */
PL_DEVICE void commit_tile(const pl_commit_args args, bool dithered) {
    warp_tile own =
        own_warp_tile(&args.geometry, args.first_chunk + launch_index(args.geometry.tiles));
    unsigned sent =
        args.arithmetic.form != PL_GPU_LOSSLESS ? args.sent[own.slot * PL_LANES + own.lane] : 0;
    packet_tile packet = find_entries(args.sums + own.chunk, own);
    dense_tile dense = find_dense(&args.geometry, own);
    write_squares(args.squares, WITH_CONSTANT_ACCESS(commit_warp_tile, dense, dithered,
                                                     &args.arithmetic, own, sent, &packet));
}

PL_KERNEL(COMMIT_BLOCKS) commit_kernel(const pl_commit_args args) {
    commit_tile(args, false);
}

PL_KERNEL(COMMIT_BLOCKS) dither_commit_kernel(const pl_commit_args args) {
    commit_tile(args, true);
}

/* Adds up the commit's squares, PL_TILE of them in each block, so that few cross to the host. */
PL_KERNEL(4) squares_kernel(const pl_sum_args args) {
    double sum = 0;
    for (uint64_t i = (uint64_t)blockIdx.x * PL_TILE + threadIdx.x, end = i + PL_TILE;
         i < end && i < args.count; i += PL_THREADS)
        sum += args.terms[i];
    write_squares(args.sums, sum);
}

#endif
