/* The kernels that select the entries that this rank sends: by the gate, or by the dithered rule.
 * A round's only read the caller's arrays. An updater's also *withdraw* the entries from them. */
#ifndef PL_CUDA_GATE_CUH
#define PL_CUDA_GATE_CUH

#ifdef __CUDACC__
#include <cuda_bf16.h>
#endif

#include "kernels/arithmetic.cuh"
#include "kernels/dither.cuh"
#include "kernels/hash.cuh"
#include "kernels/squares.cuh"

enum {
    GATE_ROWS =
        2, /* of each array, that a warp loads before it uses any; more would spill registers */
    GATE_BLOCKS = 4,  /* that must fit on a multiprocessor, which allows 64 registers */
    SELECT_BLOCKS = 3 /* withdrawing needs a few more */
};

/* Checks that |s| and |theta| are below 2^100, which NaN fails too. The conditions are joined with
 * &, since nvcc would branch on each && or ||. */
PL_DEVICE bool in_range(float s, float theta) {
    return (fabsf(s) < 0x1p100F) & (fabsf(theta) < 0x1p100F);
}

/* A bit for each element with s or theta not below 2^100. */
PL_DEVICE unsigned out_of_range(const float *s, const float *theta, unsigned count) {
    bool all_in_range = true;
    PL_UNROLL
    for (unsigned i = 0; i < count; i++)
        all_in_range &= in_range(s[i], theta[i]);
    if (__ballot_sync(PL_ALL_LANES, !all_in_range) == 0)
        return 0;
    unsigned bits = 0;
    PL_UNROLL
    for (unsigned i = 0; i < count; i++)
        bits |= (unsigned)!in_range(s[i], theta[i]) << i;
    return bits;
}

/* One instruction rounds both values to BF16, to nearest with ties to even. Unlike x86's, it keeps
 * subnormals. */
PL_DEVICE bool differ_in_bf16(float a, float b) {
    __nv_bfloat162 both = __floats2bfloat162_rn(a, b);
    return __low2float(both) != __high2float(both);
}

/* How many of theta's floats the block's tile adds to the fingerprint. */
PL_DEVICE unsigned hashed_size(const pl_arithmetic *rule, warp_tile own) {
    unsigned before = min(own.index / PL_WARPS * PL_TILE, 64 * own.chunk_words);
    unsigned size = min(64 * own.chunk_words - before, (unsigned)PL_TILE);
    return rule->form == PL_GPU_LOSSLESS ? 0 : size;
}

/* What the gate finds in a warp tile. The two masks have a bit for each of a lane's elements, and
 * share a register. */
typedef struct selection {
    unsigned sent : PL_HELD;
    unsigned out_of_range : PL_HELD;
    unsigned count; /* entries that the whole warp sends */
    double squares; /* of this lane's new residuals, if the entries are withdrawn */
} selection;

/* Replaces s by what the gate would send, and returns a bit for each element that it does send. */
PL_DEVICE unsigned gate_rows(const pl_arithmetic *rule, const float *theta, float *s) {
    unsigned sent = 0;
    PL_UNROLL
    for (unsigned i = 0; i < 4 * GATE_ROWS; i++) {
        float moved = __fsub_rn(theta[i], __fmul_rn(rule->gate_scale, s[i]));
        s[i] = shorten(s[i], rule->unit);
        bool visible = (rule->form == PL_GPU_LOSSLESS) | differ_in_bf16(moved, theta[i]);
        sent |= (unsigned)(visible & (s[i] != 0)) << i;
    }
    return sent;
}

/* Does the same by the dithered rule, for the rows from `first` on, and stores their quanta for a
 * round's commit. */
PL_DEVICE unsigned dither_rows(const dense_tile *dense, bool withdraws, const pl_arithmetic *rule,
                               warp_tile own, unsigned first, const float *theta, float *s) {
    PL_UNROLL
    for (unsigned r = 0; r < GATE_ROWS; r++) {
        unsigned quantum = find_quantum(theta + 4 * r, rule->dither);
        if (!withdraws && own.lane % WORD_LANES == 0 && has_row(own, first + r))
            rule->quanta[word_of_row(own, first + r)] = (uint8_t)quantum;
        unsigned counter = counter_of_row(dense, rule, own, first + r);
        PL_UNROLL
        for (unsigned k = 0; k < 4; k++)
            s[4 * r + k] = whole_quanta(s[4 * r + k], quantum, counter + k);
    }
    return non_zeros(s, 4 * GATE_ROWS);
}

/* Takes what is sent of a row out of its local weights and its residual, unless its tensor has no
 * residual. Returns the sum of the new residuals' squares. */
PL_DEVICE double withdraw_row(const dense_tile *dense, bool writes, warp_tile own, unsigned row,
                              unsigned sent, const float *theta, const float *s,
                              const float *values) {
    float local[4];
    float residual[4];
    PL_UNROLL
    for (unsigned k = 0; k < 4; k++) {
        float value = has(sent, k) ? values[k] : 0;
        local[k] = __fsub_rn(theta[k], value);
        residual[k] = __fsub_rn(s[k], value);
    }
    if (writes && has_row(own, row) && tensor_of_row(dense, own, row)->arrays[PL_GPU_RESIDUAL]) {
        store_row(dense, PL_GPU_INPUT, own, row, local);
        store_row(dense, PL_GPU_RESIDUAL, own, row, residual);
    }
    return sum_squares(residual, 4);
}

/* Selects a warp tile's entries, packs them into the warp's staging area, and adds theta to the
 * hash in `sums`. */
PL_DEVICE selection select_warp_tile(dense_tile dense, bool dithered, bool withdraws, bool lean,
                                     const pl_gate_args *args, warp_tile own, run_sums *sums) {
    enum {
        COUNT = 4 * GATE_ROWS
    };
    const pl_arithmetic *rule = &args->arithmetic;
    bool gated = dithered || withdraws || rule->form != PL_GPU_LOSSLESS;
    /* A search gives zeros for an array that a tensor lacks. */
    bool has_residual = withdraws
                            ? dense.access == BY_SEARCH || dense.tensor->arrays[PL_GPU_RESIDUAL]
                            : gated && !lean;
    selection found = {0, 0, 0, 0};
    PL_NO_UNROLL
    for (unsigned row = 0; row < PL_ROWS; row += GATE_ROWS) {
        float s[COUNT];
        float theta[COUNT];
        float values[COUNT];
        load_if(true, &dense, PL_GPU_INPUT, own, row, GATE_ROWS, values);
        load_if(gated, &dense, PL_GPU_THETA, own, row, GATE_ROWS, theta);
        load_if(has_residual, &dense, PL_GPU_RESIDUAL, own, row, GATE_ROWS, s);
        PL_UNROLL
        for (unsigned i = 0; i < COUNT; i++)
            values[i] = s[i] = form_s(rule, values[i], theta[i], s[i]);
        found.out_of_range |= out_of_range(s, theta, COUNT) << 4 * row;
        /* A value that is out of range would spoil its block's quantum, and must stay to be named.
         */
        bool writes =
            withdraws && args->writes && !__ballot_sync(PL_ALL_LANES, found.out_of_range != 0);

        unsigned sent = dithered ? dither_rows(&dense, withdraws, rule, own, row, theta, values)
                                 : gate_rows(rule, theta, values);
        PL_UNROLL
        for (unsigned r = 0; withdraws && r < GATE_ROWS; r++)
            found.squares += withdraw_row(&dense, writes, own, row + r, sent >> 4 * r,
                                          theta + 4 * r, s + 4 * r, values + 4 * r);
        ranking set = rank_members(sent, own);
        compress(&set, GATE_ROWS, values, own_staging() + found.count);
        found.sent |= sent << 4 * row;
        found.count += set.count;
        PL_UNROLL
        for (unsigned half = 0; half < GATE_ROWS / 2; half++)
            add_run(args->keys, theta + 8 * half, row / 2 + half, hashed_size(rule, own), sums);
    }
    return found;
}

/* Does error feedback, the range check, selection, compaction and theta's hash, in one pass over
 * memory. */
PL_DEVICE void select_tile(const pl_gate_args args, bool dithered, bool withdraws, bool lean) {
    __shared__ run_sums sums;
    warp_tile own =
        own_warp_tile(&args.geometry, args.first_chunk + launch_index(args.geometry.tiles));
    dense_tile dense = find_dense(&args.geometry, own);
    selection found =
        WITH_CONSTANT_ACCESS(select_warp_tile, dense, dithered, withdraws, lean, &args, own, &sums);
    store_entries(&args.selected, own, found.sent, found.count);
    if (found.out_of_range)
        atomicMin(args.first_bad, own.first + offset_of(own, __ffs((int)found.out_of_range) - 1));
    bool any_bad = __ballot_sync(PL_ALL_LANES, found.out_of_range != 0) != 0;

    pl_tally tally = add_tallies(found.count, any_bad);
    if (threadIdx.x < PL_LANES && hashed_size(&args.arithmetic, own) > 0)
        tally.hash = finish_hash(args.keys, &sums, hashed_size(&args.arithmetic, own));
    if (threadIdx.x == 0)
        args.tallies[blockIdx.x] = tally;
    if (withdraws)
        write_squares(args.squares, found.squares);
}

/* Each rule has a kernel of its own, so that neither needs registers for the other. The dithered
 * rule has none to spare, so its lean steps have their own too. */
PL_KERNEL(GATE_BLOCKS) gate_kernel(const pl_gate_args args) {
    select_tile(args, false, false, args.arithmetic.is_lean);
}

PL_KERNEL(GATE_BLOCKS) dither_kernel(const pl_gate_args args) {
    select_tile(args, true, false, false);
}

PL_KERNEL(GATE_BLOCKS) lean_dither_kernel(const pl_gate_args args) {
    select_tile(args, true, false, true);
}

PL_KERNEL(SELECT_BLOCKS) select_kernel(const pl_gate_args args) {
    select_tile(args, false, true, false);
}

PL_KERNEL(SELECT_BLOCKS) dither_select_kernel(const pl_gate_args args) {
    select_tile(args, true, true, false);
}

#endif
