/* The kernels that select the entries that this rank sends: by the gate, or by the dithered rule.
 */
#ifndef PL_CUDA_GATE_CUH
#define PL_CUDA_GATE_CUH

#ifdef __CUDACC__
#include <cuda_bf16.h>
#endif

#include "kernels/arithmetic.cuh"
#include "kernels/dither.cuh"
#include "kernels/hash.cuh"

enum {
    GATE_ROWS =
        2, /* of each array, that a warp loads before it uses any; more would spill registers */
    GATE_BLOCKS = 4 /* that must fit on a multiprocessor, which allows 64 registers */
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

/* Does the same by the dithered rule, for the rows from `first` on, and stores their quanta. */
PL_DEVICE unsigned dither_rows(const dense_tile *dense, const pl_arithmetic *rule, warp_tile own,
                               unsigned first, const float *theta, float *s) {
    PL_UNROLL
    for (unsigned r = 0; r < GATE_ROWS; r++) {
        unsigned quantum = find_quantum(theta + 4 * r, rule->dither);
        if (own.lane % WORD_LANES == 0 && has_row(own, first + r))
            rule->quanta[word_of_row(own, first + r)] = (uint8_t)quantum;
        unsigned counter = counter_of_row(dense, rule, own, first + r);
        PL_UNROLL
        for (unsigned k = 0; k < 4; k++)
            s[4 * r + k] = whole_quanta(s[4 * r + k], quantum, counter + k);
    }
    return non_zeros(s, 4 * GATE_ROWS);
}

/* Selects a warp tile's entries, packs them into the warp's staging area, and adds theta to the
 * hash in `sums`. */
PL_DEVICE selection select_warp_tile(dense_tile dense, bool dithered, const pl_arithmetic *rule,
                                     const pl_hash_keys *keys, warp_tile own, run_sums *sums) {
    enum {
        COUNT = 4 * GATE_ROWS
    };
    bool gated = dithered || rule->form != PL_GPU_LOSSLESS;
    selection found = {0, 0, 0};
    PL_NO_UNROLL
    for (unsigned row = 0; row < PL_ROWS; row += GATE_ROWS) {
        float s[COUNT];
        float theta[COUNT];
        float residual[COUNT];
        load_if(true, &dense, PL_GPU_INPUT, own, row, GATE_ROWS, s);
        load_if(gated, &dense, PL_GPU_THETA, own, row, GATE_ROWS, theta);
        load_if(gated, &dense, PL_GPU_RESIDUAL, own, row, GATE_ROWS, residual);
        PL_UNROLL
        for (unsigned i = 0; i < COUNT; i++)
            s[i] = form_s(rule, s[i], theta[i], residual[i]);
        found.out_of_range |= out_of_range(s, theta, COUNT) << 4 * row;

        unsigned sent =
            dithered ? dither_rows(&dense, rule, own, row, theta, s) : gate_rows(rule, theta, s);
        ranking set = rank_members(sent, own);
        compress(&set, GATE_ROWS, s, own_staging() + found.count);
        found.sent |= sent << 4 * row;
        found.count += set.count;
        PL_UNROLL
        for (unsigned half = 0; half < GATE_ROWS / 2; half++)
            add_run(keys, theta + 8 * half, row / 2 + half, hashed_size(rule, own), sums);
    }
    return found;
}

/* Does error feedback, the range check, selection, compaction and theta's hash, in one pass over
 * memory. */
PL_DEVICE void select_tile(const pl_gate_args args, bool dithered) {
    __shared__ run_sums sums;
    warp_tile own =
        own_warp_tile(&args.geometry, args.first_chunk + launch_index(args.geometry.tiles));
    dense_tile dense = find_dense(&args.geometry, own);
    selection found = WITH_CONSTANT_ACCESS(select_warp_tile, dense, dithered, &args.arithmetic,
                                           args.keys, own, &sums);
    store_entries(&args.selected, own, found.sent, found.count);
    if (found.out_of_range)
        atomicMin(args.first_bad, own.first + offset_of(own, __ffs((int)found.out_of_range) - 1));
    bool any_bad = __ballot_sync(PL_ALL_LANES, found.out_of_range != 0) != 0;

    pl_tally tally = add_tallies(found.count, any_bad);
    if (threadIdx.x < PL_LANES && hashed_size(&args.arithmetic, own) > 0)
        tally.hash = finish_hash(args.keys, &sums, hashed_size(&args.arithmetic, own));
    if (threadIdx.x == 0)
        args.tallies[blockIdx.x] = tally;
}

/* Each rule has a kernel of its own, so that neither needs registers for the other. */
PL_KERNEL(GATE_BLOCKS) gate_kernel(const pl_gate_args args) {
    select_tile(args, false);
}

PL_KERNEL(GATE_BLOCKS) dither_kernel(const pl_gate_args args) {
    select_tile(args, true);
}

#endif
