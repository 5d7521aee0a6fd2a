/* Computes XXH3 of a tile, and the checksums and fingerprints. Between two scrambles XXH3 only adds
 * up its stripes, so lanes take them in parallel, and one warp runs the short chain of
 * scrambles. */
#ifndef PL_CUDA_HASH_CUH
#define PL_CUDA_HASH_CUH

#include "kernels/dense.cuh"
#include "kernels/sampling.h"

enum {
    STRIPE = 16,      /* floats: four lanes' worth */
    RUN_STRIPES = 16, /* a run is the stripes between two scrambles, which is two rows */
    TILE_RUNS = PL_TILE / STRIPE / RUN_STRIPES
};

/* What each run of a tile adds to XXH3's eight accumulators. It lies in shared memory. */
typedef struct run_sums {
    unsigned long long words[TILE_RUNS][8];
} run_sums;

PL_DEVICE uint64_t join_floats(float low, float high) {
    return __float_as_uint(low) | (uint64_t)__float_as_uint(high) << 32;
}

PL_DEVICE uint64_t multiply_halves(uint64_t word) {
    return (word & 0xFFFFFFFF) * (word >> 32);
}

PL_DEVICE uint64_t scramble(uint64_t accumulator, uint64_t key) {
    return (accumulator ^ accumulator >> 47 ^ key) * 0x9E3779B1U;
}

/* Adds up the run that is the first or the second half of this warp tile. `held` has a
 * lane's elements of those two rows, and the tile has `size` floats. */
PL_DEVICE void add_run(const pl_hash_keys *keys, const float *held, unsigned half, unsigned size,
                       run_sums *sums) {
    unsigned lane = threadIdx.x % PL_LANES;
    unsigned run = threadIdx.x / PL_LANES * 2 + half;
    unsigned long long even_sum = 0;
    unsigned long long odd_sum = 0;
    PL_UNROLL
    for (unsigned row = 0; row < 2; row++) {
        unsigned in_run = row * (PL_ROW / STRIPE) + lane / 4;
        unsigned end = (run * RUN_STRIPES + in_run + 1) * STRIPE;
        const uint64_t *key = end == size ? keys->last_stripe : keys->stripes + in_run;
        uint64_t even = join_floats(held[4 * row], held[4 * row + 1]);
        uint64_t odd = join_floats(held[4 * row + 2], held[4 * row + 3]);
        uint64_t inside = end <= size ? ~0ULL : 0; /* a mask, since nvcc would branch */
        even_sum += (odd + multiply_halves(even ^ key[lane % 4 * 2])) & inside;
        odd_sum += (even + multiply_halves(odd ^ key[lane % 4 * 2 + 1])) & inside;
    }
    /* Lanes four apart swap one sum each, which halves the shuffles that follow. */
    unsigned keeps_odd = lane / 4 % 2;
    unsigned long long given = keeps_odd ? even_sum : odd_sum;
    unsigned long long sum = keeps_odd ? odd_sum : even_sum;
    sum += __shfl_xor_sync(PL_ALL_LANES, given, 4);
    sum += __shfl_xor_sync(PL_ALL_LANES, sum, 8);
    sum += __shfl_xor_sync(PL_ALL_LANES, sum, 16);
    if (lane < 8)
        sums->words[run][lane % 4 * 2 + keeps_odd] = sum;
}

/* The hash of a tile's `size` floats, a multiple of 64 and not 0. One warp calls this, after a
 * barrier that follows every add_run. */
PL_DEVICE uint64_t finish_hash(const pl_hash_keys *keys, const run_sums *sums, unsigned size) {
    unsigned at = threadIdx.x % 8;
    uint64_t key = keys->stripes[RUN_STRIPES + at];
    unsigned long long state = keys->start[at] + sums->words[0][at];
    PL_UNROLL
    for (unsigned run = 1; run < TILE_RUNS; run++)
        if (run * RUN_STRIPES * STRIPE < size)
            state = scramble(state, key) + sums->words[run][at];
    state ^= keys->merge[at];
    unsigned long long other = __shfl_xor_sync(PL_ALL_LANES, state, 1);
    unsigned long long hash = state * other ^ __umul64hi(state, other);
    hash += __shfl_xor_sync(PL_ALL_LANES, hash, 2);
    hash += __shfl_xor_sync(PL_ALL_LANES, hash, 4);
    hash += size * sizeof(float) * 0x9E3779B185EBCA87U;
    hash = (hash ^ hash >> 37) * 0x165667919E3779F9U;
    return hash ^ hash >> 32;
}

/* Hashes a tile that is in the block's registers. Every thread of the block must call this, and
 * only the first warp gets the result. */
PL_DEVICE uint64_t hash_tile(const pl_hash_keys *keys, const float *held, unsigned size) {
    __shared__ run_sums sums;
    add_run(keys, held, 0, size, &sums);
    add_run(keys, held + PL_HELD / 2, 1, size, &sums);
    __syncthreads();
    return threadIdx.x < PL_LANES ? finish_hash(keys, &sums, size) : 0;
}

/* XXH3 of two 64-bit words. */
PL_DEVICE uint64_t hash_pair(const pl_hash_keys *keys, uint64_t first, uint64_t second) {
    uint64_t low = first ^ keys->stripes[3] ^ keys->stripes[4];
    uint64_t high = second ^ keys->stripes[5] ^ keys->stripes[6];
    uint64_t reversed = 0;
    PL_UNROLL
    for (unsigned byte = 0; byte < 8; byte++)
        reversed = reversed << 8 | (low >> 8 * byte & 255);
    uint64_t hash = 16 + reversed + high + (low * high ^ __umul64hi(low, high));
    hash = (hash ^ hash >> 37) * 0x165667919E3779F9U;
    return hash ^ hash >> 32;
}

/* Adds a checksum of each item's bytes to its digest. Each tile's hash is multiplied by an odd
 * weight that depends on its position, so that order matters. */
PL_KERNEL(4) digest_kernel(const pl_digest_args args) {
    const pl_item *item = args.items + launch_index(args.tiles);
    unsigned tile = blockIdx.x % args.tiles;
    unsigned floats = item->size / sizeof(float);
    if (tile * PL_TILE >= floats)
        return;
    unsigned before = min(tile * PL_TILE + threadIdx.x / PL_LANES * PL_WARP_TILE, floats);
    warp_tile own = {threadIdx.x % PL_LANES, 0, floats - before, 0, 0, 0, 0};
    float held[PL_HELD];
    load_rows((const float *)item->packet + before, own, held);
    uint64_t hash = hash_tile(args.keys, held, PL_TILE);
    if (threadIdx.x == 0)
        atomicAdd(item->digest, hash * (2 * tile + 1));
}

/* Adds the momentum's fingerprint to *args.fingerprint. Each tensor has `tiles` blocks, whose
 * warps take its runs in turn. */
PL_KERNEL(4) sample_kernel(const pl_sample_args args) {
    const pl_gpu_tensor *tensor = args.tensors + launch_index(args.tiles);
    uint64_t count = tensor->arrays[PL_GPU_OUTPUT] ? tensor->end - tensor->first : 0;
    uint64_t stride = pl_sample_stride(count);
    unsigned warp = blockIdx.x % args.tiles * PL_WARPS + threadIdx.x / PL_LANES;
    unsigned long long sum = 0;
    for (uint64_t i = warp * stride + threadIdx.x % PL_LANES; i < count;
         i += stride * args.tiles * PL_WARPS)
        sum += pl_sample_hash(tensor->first + i, __float_as_uint(tensor->arrays[PL_GPU_OUTPUT][i]));
    sum = warp_sum_wide(sum);
    if (threadIdx.x % PL_LANES == 0 && sum != 0)
        atomicAdd(args.fingerprint, sum);
}

#endif
