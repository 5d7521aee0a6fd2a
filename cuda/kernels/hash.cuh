/* XXH3 of a tile that is in a block's registers. Its stripes are only added up between scrambles,
 * so lanes take them in parallel, and one warp runs the short chain of scrambles. */
#ifndef PL_CUDA_HASH_CUH
#define PL_CUDA_HASH_CUH

#include "kernels/strip.cuh"

enum {
    STRIPE = 16,      /* floats: four lanes' worth */
    RUN_STRIPES = 16, /* between scrambles: two rows */
    TILE_RUNS = PL_TILE / STRIPE / RUN_STRIPES
};

/* Two neighbouring accumulators of the eight. */
typedef struct pair {
    unsigned long long even;
    unsigned long long odd;
} pair;

PL_DEVICE uint64_t join_floats(float low, float high) {
    return __float_as_uint(low) | (uint64_t)__float_as_uint(high) << 32;
}

PL_DEVICE uint64_t multiply_halves(uint64_t word) {
    return (word & 0xFFFFFFFF) * (word >> 32);
}

PL_DEVICE uint64_t scramble(uint64_t accumulator, uint64_t key) {
    return (accumulator ^ accumulator >> 47 ^ key) * 0x9E3779B1U;
}

/* What a run's stripes add to this lane's pair. */
PL_DEVICE pair add_run(const pl_hash_keys *keys, const float *held, unsigned run,
                       unsigned stripes) {
    unsigned lane = threadIdx.x % PL_LANES;
    pair sum = {0, 0};
    PL_UNROLL
    for (unsigned row = 0; row < 2; row++) {
        unsigned in_run = row * (PL_ROW / STRIPE) + lane / 4;
        unsigned stripe = run * RUN_STRIPES + in_run;
        if (stripe >= stripes)
            continue;
        const uint64_t *key = stripe + 1 == stripes ? keys->last_stripe : keys->stripes + in_run;
        uint64_t even = join_floats(held[4 * row], held[4 * row + 1]);
        uint64_t odd = join_floats(held[4 * row + 2], held[4 * row + 3]);
        sum.even += odd + multiply_halves(even ^ key[lane % 4 * 2]);
        sum.odd += even + multiply_halves(odd ^ key[lane % 4 * 2 + 1]);
    }
    PL_UNROLL
    for (int step = 4; step < PL_LANES; step *= 2) {
        sum.even += __shfl_xor_sync(PL_ALL_LANES, sum.even, step);
        sum.odd += __shfl_xor_sync(PL_ALL_LANES, sum.odd, step);
    }
    return sum;
}

/* Of the first `size` floats, a multiple of 64 and not 0. The whole block calls this, and its first
 * warp gets the result. */
PL_DEVICE uint64_t hash_tile(const pl_hash_keys *keys, const float *held, unsigned size) {
    __shared__ pair runs[TILE_RUNS][4];
    unsigned stripes = size / STRIPE;
    PL_UNROLL
    for (unsigned half = 0; half < 2; half++) {
        unsigned run = threadIdx.x / PL_LANES * 2 + half;
        pair sum = add_run(keys, held + 8 * half, run, stripes);
        if (threadIdx.x % PL_LANES < 4)
            runs[run][threadIdx.x % 4] = sum;
    }
    __syncthreads();
    if (threadIdx.x >= PL_LANES)
        return 0;

    unsigned at = threadIdx.x % 4 * 2;
    pair state = {keys->start[at], keys->start[at + 1]};
    for (unsigned run = 0; run * RUN_STRIPES < stripes; run++) {
        if (run > 0) {
            state.even = scramble(state.even, keys->stripes[RUN_STRIPES + at]);
            state.odd = scramble(state.odd, keys->stripes[RUN_STRIPES + at + 1]);
        }
        state.even += runs[run][at / 2].even;
        state.odd += runs[run][at / 2].odd;
    }
    unsigned long long even = state.even ^ keys->merge[at];
    unsigned long long odd = state.odd ^ keys->merge[at + 1];
    unsigned long long hash = even * odd ^ __umul64hi(even, odd);
    hash += __shfl_xor_sync(PL_ALL_LANES, hash, 1);
    hash += __shfl_xor_sync(PL_ALL_LANES, hash, 2);
    hash += size * sizeof(float) * 0x9E3779B185EBCA87U;
    hash = (hash ^ hash >> 37) * 0x165667919E3779F9U;
    return hash ^ hash >> 32;
}

/* Adds a checksum of each item's bytes to its digest. A tile's counts with an odd weight that
 * depends on its place and the item's source, so that order matters. */
PL_KERNEL digest_kernel(const pl_launch launch) {
    const pl_item *item = launch.items + own_place(&launch);
    unsigned tile = blockIdx.x % launch.tiles;
    unsigned floats = item->size / sizeof(float);
    if (tile * PL_TILE >= floats)
        return;
    unsigned before = min(tile * PL_TILE + threadIdx.x / PL_LANES * PL_STRIP, floats);
    strip own = {threadIdx.x % PL_LANES, 0, floats - before, 0, 0, 0, 0};
    float held[PL_HELD];
    load_rows((const float *)item->packet + before, own, held);
    uint64_t hash = hash_tile(launch.keys, held, PL_TILE);
    if (threadIdx.x == 0)
        atomicAdd(item->digest, hash * ((uint64_t)item->source << 32 | (2 * tile + 1)));
}

#endif
