/* The arithmetic of a round. Every operation is an intrinsic that rounds once and is never fused,
 * so the bits are those of collectives/kernels/scalar.c. */
#ifndef PL_CUDA_ROUND_CUH
#define PL_CUDA_ROUND_CUH

#include "kernels/hash.cuh"
#include "kernels/packets.cuh"

/* The larger one's bits, shifted to drop the sign. */
PL_DEVICE unsigned magnitude(float a, float b) {
    return max(__float_as_uint(a) << 1, __float_as_uint(b) << 1);
}

/* A bit for each element with s or theta not below 2^100. */
PL_DEVICE unsigned out_of_range(const float *s, const float *theta) {
    const unsigned limit = (127U + 100) << 24;
    unsigned largest = 0;
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++)
        largest = max(largest, magnitude(s[i], theta[i]));
    if (largest < limit)
        return 0;
    unsigned bits = 0;
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++)
        bits |= (unsigned)(magnitude(s[i], theta[i]) >= limit) << i;
    return bits;
}

/* To nearest, ties to even, keeping subnormals. */
PL_DEVICE float bf16(float x) {
    unsigned bits = __float_as_uint(x);
    return __uint_as_float((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000U);
}

/* To nearest, ties away from zero. */
PL_DEVICE float shorten(float x, unsigned unit) {
    return __uint_as_float((__float_as_uint(x) + unit / 2) & ~(unit - 1));
}

/* Reads theta only if the form needs it here, or it is wanted. */
PL_DEVICE void form_s(const pl_launch *launch, const pl_gpu_tensor *tensor, strip own,
                      bool wants_theta, float *s, float *theta) {
    bool step = launch->form == PL_GPU_STEP;
    float residual[PL_HELD];
    clear(theta);
    load(tensor, PL_GPU_INPUT, own, s);
    if (launch->form == PL_GPU_LOSSLESS)
        return;
    load(tensor, PL_GPU_RESIDUAL, own, residual);
    if (step || wants_theta)
        load(tensor, PL_GPU_THETA, own, theta);
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++)
        s[i] = __fadd_rn(step ? __fsub_rn(theta[i], s[i]) : s[i], residual[i]);
}

/* Packs the non-zero elements into the strip's slot, and returns how many. */
PL_DEVICE unsigned keep_entries(const pl_launch *launch, strip own, const float *held) {
    ranking set = rank_members(non_zeros(held), own);
    compress(&set, held, launch->values + own.slot * PL_STRIP);
    keep_positions(launch, own, set.bits, set.count);
    return set.count;
}

/* The whole block calls this, each warp with its own two numbers. */
PL_DEVICE void write_tally(const pl_launch *launch, uint64_t hash, unsigned count, unsigned other) {
    __shared__ unsigned numbers[PL_WARPS][2];
    if (threadIdx.x % PL_LANES == 0) {
        numbers[threadIdx.x / PL_LANES][0] = count;
        numbers[threadIdx.x / PL_LANES][1] = other;
    }
    __syncthreads();
    if (threadIdx.x > 0)
        return;
    pl_tally tally = {hash, 0, 0};
    for (unsigned warp = 0; warp < PL_WARPS; warp++) {
        tally.count += numbers[warp][0];
        tally.other += numbers[warp][1];
    }
    launch->tallies[blockIdx.x] = tally;
}

/* Error feedback, the range check, the gate, compaction and theta's hash, in one reading. */
PL_KERNEL gate_kernel(const pl_launch launch) {
    strip own = own_strip(&launch, launch.first_chunk + own_place(&launch));
    float s[PL_HELD];
    float theta[PL_HELD];
    form_s(&launch, find_tensor(&launch, own), own, true, s, theta);
    unsigned bad = out_of_range(s, theta);
    unsigned ungated = launch.form == PL_GPU_LOSSLESS;
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++) { /* by masks, since nvcc would branch on each */
        float moved = __fsub_rn(theta[i], __fmul_rn(launch.gate_scale, s[i]));
        unsigned visible = ungated | (unsigned)(bf16(moved) != bf16(theta[i]));
        s[i] = __uint_as_float(__float_as_uint(shorten(s[i], launch.unit)) & -visible);
    }
    if (bad)
        atomicMin(launch.first_bad, own.first + offset_of(own, __ffs((int)bad) - 1));
    bool any_bad = __ballot_sync(PL_ALL_LANES, bad != 0) != 0;
    unsigned count = keep_entries(&launch, own, s);

    unsigned before = own.index / PL_WARPS * PL_TILE;
    uint64_t hash = 0;
    if (launch.keys && before < 64 * own.chunk_words)
        hash = hash_tile(launch.keys, theta, min(64 * own.chunk_words - before, (unsigned)PL_TILE));
    write_tally(&launch, hash, count, any_bad);
}

/* Each chunk has a view for each rank. One lane adds up an element, in rank order. */
PL_KERNEL add_up_kernel(const pl_launch launch) {
    strip own = own_strip(&launch, launch.first_chunk + own_place(&launch));
    const pl_view *views = launch.views + (size_t)own_place(&launch) * launch.ranks;
    float sums[PL_HELD];
    clear(sums);
    unsigned any = 0;
    for (unsigned rank = 0; rank < launch.ranks; rank++) {
        float sent[PL_HELD];
        any |= read_strip(views + rank, own, sent);
        PL_UNROLL
        for (unsigned i = 0; i < PL_HELD; i++)
            sums[i] = __fadd_rn(sums[i], sent[i]);
    }
    unsigned count = keep_entries(&launch, own, sums);
    write_tally(&launch, 0, count, warp_sum(__popc(any)));
}

/* In a fixed order, so that the norm is the same from run to run. */
PL_DEVICE void write_squares(const pl_launch *launch, double squares) {
    __shared__ double sums[PL_WARPS];
    PL_UNROLL
    for (int step = 1; step < PL_LANES; step *= 2)
        squares += __shfl_xor_sync(PL_ALL_LANES, squares, step);
    if (threadIdx.x % PL_LANES == 0)
        sums[threadIdx.x / PL_LANES] = squares;
    __syncthreads();
    if (threadIdx.x > 0)
        return;
    for (unsigned warp = 1; warp < PL_WARPS; warp++)
        squares += sums[warp];
    launch->squares[blockIdx.x] = squares;
}

/* Most GPUs are slow at doubles. Scaling by a power of two keeps the floats' squares in range. */
PL_DEVICE double sum_squares(const float *held) {
    unsigned largest = 0;
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++)
        largest = max(largest, __float_as_uint(held[i]) & 0x7F800000);
    largest = max(largest, 1U << 23);
    float down = __uint_as_float((254U << 23) - largest);
    float sum = 0;
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++)
        sum = __fmaf_rn(held[i] * down, held[i] * down, sum);
    double up = __uint_as_float(largest);
    return sum * up * up;
}

/* The residual, the mean, and Nesterov's step. `bits` has the gate's for all chunks, and each chunk
 * has a view of its sums. */
PL_LARGE_KERNEL commit_kernel(const pl_launch launch) {
    strip own = own_strip(&launch, own_place(&launch));
    const pl_gpu_tensor *tensor = find_tensor(&launch, own);
    float momentum[PL_HELD];
    float theta[PL_HELD];
    float held[PL_HELD];
    double squares = 0;
    clear(momentum);
    clear(theta);
    if (launch.form == PL_GPU_STEP)
        load(tensor, PL_GPU_OUTPUT, own, momentum);
    if (launch.form != PL_GPU_LOSSLESS) {
        unsigned sent = launch.bits[own.slot * PL_LANES + own.lane];
        form_s(&launch, tensor, own, false, held, theta);
        PL_UNROLL
        for (unsigned i = 0; i < PL_HELD; i++)
            held[i] = __fsub_rn(held[i], has(sent, i) ? shorten(held[i], launch.unit) : 0);
        store(tensor, PL_GPU_RESIDUAL, own, held);
        squares = sum_squares(held);
    }

    read_strip(launch.views + own.chunk, own, held);
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++) /* most are zero, and division is slow */
        held[i] = held[i] != 0 ? __fdiv_rn(held[i], launch.divisor) : 0;
    if (launch.form == PL_GPU_STEP) {
        PL_UNROLL
        for (unsigned i = 0; i < PL_HELD; i++) {
            float g = held[i];
            held[i] = __fadd_rn(__fmul_rn(launch.mu, momentum[i]), g);
            theta[i] = __fmaf_rn(-launch.lr, __fmaf_rn(launch.mu, held[i], g), theta[i]);
        }
        store(tensor, PL_GPU_THETA, own, theta);
        store(tensor, PL_GPU_INPUT, own, theta);
    }
    store(tensor, PL_GPU_OUTPUT, own, held);
    write_squares(&launch, squares);
}

#endif
