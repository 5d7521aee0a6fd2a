/* The commit kernels, the only ones of a round that write to the caller's arrays. */
#ifndef PL_CUDA_COMMIT_CUH
#define PL_CUDA_COMMIT_CUH

#include "kernels/arithmetic.cuh"
#include "kernels/dither.cuh"
#include "kernels/squares.cuh"

enum {
    COMMIT_ROWS =
        1, /* of each array, that a warp loads before it uses any; more would spill registers */
    COMMIT_BLOCKS = 4 /* that must fit on a multiprocessor, which allows 64 registers */
};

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

/* Returns the sum of the squares of what this lane did not send. */
PL_DEVICE double commit_warp_tile(dense_tile dense, bool dithered, bool lean,
                                  const pl_arithmetic *rule, warp_tile own, unsigned sent,
                                  const packet_tile *packet) {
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
        load_if(gated && !lean, &dense, PL_GPU_RESIDUAL, own, row, COMMIT_ROWS, residual);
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
            float g = mean_of(out[i], rule->divisor);
            float progress = __fsub_rn(__fsub_rn(theta[i], mine[i]), input[i]);
            take_nesterov_step(rule->lr, rule->mu, g, &theta[i], &momentum[i]);
            input[i] = lean ? __fsub_rn(theta[i], progress) : theta[i];
            out[i] = step ? momentum[i] : g;
        }
        squares += sum_squares(residual, COUNT);
        PL_UNROLL
        for (unsigned r = 0; r < COMMIT_ROWS; r++) {
            store_row(&dense, PL_GPU_OUTPUT, own, row + r, out + 4 * r);
            if (gated && !lean)
                store_row(&dense, PL_GPU_RESIDUAL, own, row + r, residual + 4 * r);
            if (step) {
                store_row(&dense, PL_GPU_THETA, own, row + r, theta + 4 * r);
                store_row(&dense, PL_GPU_INPUT, own, row + r, input + 4 * r);
            }
        }
    }
    return squares;
}

/* Writes the round's results: the new residual, and either the reduced values or the Nesterov
 * step. */
PL_DEVICE void commit_tile(const pl_commit_args args, bool dithered, bool lean) {
    warp_tile own =
        own_warp_tile(&args.geometry, args.first_chunk + launch_index(args.geometry.tiles));
    unsigned sent =
        args.arithmetic.form != PL_GPU_LOSSLESS ? args.sent[own.slot * PL_LANES + own.lane] : 0;
    packet_tile packet = find_entries(args.sums + own.chunk, own);
    dense_tile dense = find_dense(&args.geometry, own);
    write_squares(args.squares, WITH_CONSTANT_ACCESS(commit_warp_tile, dense, dithered, lean,
                                                     &args.arithmetic, own, sent, &packet));
}

PL_KERNEL(COMMIT_BLOCKS) commit_kernel(const pl_commit_args args) {
    commit_tile(args, false, args.arithmetic.is_lean);
}

PL_KERNEL(COMMIT_BLOCKS) dither_commit_kernel(const pl_commit_args args) {
    commit_tile(args, true, false);
}

PL_KERNEL(COMMIT_BLOCKS) lean_dither_commit_kernel(const pl_commit_args args) {
    commit_tile(args, true, true);
}

#endif
