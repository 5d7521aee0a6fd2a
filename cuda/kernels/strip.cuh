/* Where a warp's strip lies, and how its lanes read, write and pack it. */
#ifndef PL_CUDA_STRIP_CUH
#define PL_CUDA_STRIP_CUH

#include "kernels/launch.h"

#define PL_DEVICE static __device__ __forceinline__
/* The most blocks on a multiprocessor that leave enough registers, so that none is spilled. */
#define PL_KERNEL static __global__ __launch_bounds__(PL_THREADS, 3) void
#define PL_LARGE_KERNEL static __global__ __launch_bounds__(PL_THREADS, 2) void
#define PL_UNROLL _Pragma("unroll")
#define PL_ALL_LANES 0xFFFFFFFFU

typedef struct strip {
    unsigned lane;
    unsigned index; /* in its chunk */
    unsigned size;  /* elements, in whole words; 0 past the end of the chunk */
    unsigned chunk_words;
    uint64_t chunk;
    uint64_t first; /* among the elements of all tensors */
    size_t slot;
} strip;

/* Which of the launch's chunks or items this block has. */
PL_DEVICE unsigned own_place(const pl_launch *launch) {
    return blockIdx.x / launch->tiles;
}

PL_DEVICE unsigned words_of(const pl_launch *launch, uint64_t chunk) {
    uint64_t words = launch->words + (chunk < launch->longer);
    return words < launch->most ? (unsigned)words : launch->most;
}

PL_DEVICE strip own_strip(const pl_launch *launch, uint64_t chunk) {
    strip own;
    own.lane = threadIdx.x % PL_LANES;
    own.index = blockIdx.x % launch->tiles * PL_WARPS + threadIdx.x / PL_LANES;
    own.chunk_words = words_of(launch, chunk);
    own.chunk = chunk;
    unsigned before = min(own.index * PL_STRIP, 64 * own.chunk_words);
    own.size = min(64 * own.chunk_words - before, (unsigned)PL_STRIP);
    uint64_t first_word = chunk * launch->words + (chunk < launch->longer ? chunk : launch->longer);
    own.first = 64 * first_word + before;
    own.slot = (size_t)blockIdx.x * PL_WARPS + threadIdx.x / PL_LANES;
    return own;
}

/* The slot of the same strip in an earlier launch, where its chunk had this place. */
PL_DEVICE size_t slot_at(const pl_launch *launch, strip own, unsigned place) {
    return (size_t)place * launch->tiles * PL_WARPS + own.index;
}

/* Where in the strip a lane's element i lies. */
PL_DEVICE unsigned offset_of(strip own, unsigned i) {
    return i / 4 * PL_ROW + 4 * own.lane + i % 4;
}

/* The tensor of the strip's first element. */
PL_DEVICE const pl_gpu_tensor *find_tensor(const pl_launch *launch, strip own) {
    unsigned low = launch->first_tensors[own.chunk];
    unsigned high = launch->first_tensors[own.chunk + 1];
    while (low < high) {
        unsigned middle = low + (high - low) / 2;
        if (launch->tensors[middle].end <= own.first)
            low = middle + 1;
        else
            high = middle;
    }
    return launch->tensors + low;
}

/* Where the strip starts in an array, if it lies in one tensor and allows 16-byte accesses. */
PL_DEVICE float *aligned_start(const pl_gpu_tensor *tensor, unsigned array, strip own) {
    if (own.first + own.size > tensor->end || !tensor->arrays[array])
        return NULL;
    float *start = tensor->arrays[array] + (own.first - tensor->first);
    return (uintptr_t)start % sizeof(float4) == 0 ? start : NULL;
}

/* Moves on to the tensor of a lane's element i. Returns NULL for padding. */
PL_DEVICE float *find_element(const pl_gpu_tensor **tensor, unsigned array, strip own, unsigned i) {
    if (offset_of(own, i) >= own.size)
        return NULL;
    uint64_t element = own.first + offset_of(own, i);
    while (element >= (*tensor)->end)
        ++*tensor;
    float *start = (*tensor)->arrays[array];
    return start ? start + (element - (*tensor)->first) : NULL;
}

PL_DEVICE void clear(float *held) {
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++)
        held[i] = 0;
}

PL_DEVICE void load_rows(const float *start, strip own, float *held) {
    clear(held);
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i += 4) {
        if (offset_of(own, i) >= own.size)
            continue;
        float4 four = *(const float4 *)(start + offset_of(own, i));
        held[i] = four.x;
        held[i + 1] = four.y;
        held[i + 2] = four.z;
        held[i + 3] = four.w;
    }
}

PL_DEVICE void store_rows(float *start, strip own, const float *held) {
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i += 4)
        if (offset_of(own, i) < own.size)
            *(float4 *)(start + offset_of(own, i)) =
                make_float4(held[i], held[i + 1], held[i + 2], held[i + 3]);
}

/* Padding, and an array that the tensors do not have, read as zeros. */
PL_DEVICE void load(const pl_gpu_tensor *tensor, unsigned array, strip own, float *held) {
    const float *start = aligned_start(tensor, array, own);
    if (start) {
        load_rows(start, own, held);
        return;
    }
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++) {
        const float *element = find_element(&tensor, array, own, i);
        held[i] = element ? *element : 0;
    }
}

PL_DEVICE void store(const pl_gpu_tensor *tensor, unsigned array, strip own, const float *held) {
    float *start = aligned_start(tensor, array, own);
    if (start) {
        store_rows(start, own, held);
        return;
    }
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++) {
        float *element = find_element(&tensor, array, own, i);
        if (element)
            *element = held[i];
    }
}

PL_DEVICE unsigned warp_sum(unsigned value) {
    PL_UNROLL
    for (int step = 1; step < PL_LANES; step *= 2)
        value += __shfl_xor_sync(PL_ALL_LANES, value, step);
    return value;
}

/* The sum of a number that each strip has, over the chunk's earlier strips. `own_number` points to
 * this strip's. */
PL_DEVICE unsigned sum_before(const uint16_t *own_number, size_t stride, strip own) {
    const uint16_t *numbers = own_number - own.index * stride;
    unsigned sum = 0;
    for (unsigned earlier = own.lane; earlier < own.index; earlier += PL_LANES)
        sum += numbers[earlier * stride];
    return warp_sum(sum);
}

/* A set of a strip's elements, numbered in order. */
typedef struct ranking {
    unsigned bits;
    unsigned before[PL_ROWS]; /* members before this lane's four */
    unsigned count;
} ranking;

PL_DEVICE ranking rank_members(unsigned bits, strip own) {
    ranking set;
    set.bits = bits;
    set.count = 0;
    unsigned lower_lanes = (1U << own.lane) - 1;
    PL_UNROLL
    for (unsigned row = 0; row < PL_ROWS; row++) {
        set.before[row] = set.count;
        PL_UNROLL
        for (unsigned k = 0; k < 4; k++) {
            unsigned lanes = __ballot_sync(PL_ALL_LANES, (int)(bits >> (4 * row + k) & 1));
            set.before[row] += __popc(lanes & lower_lanes);
            set.count += __popc(lanes);
        }
    }
    return set;
}

PL_DEVICE bool has(unsigned bits, unsigned i) {
    return bits >> i & 1;
}

/* How many members come before a lane's element i. */
PL_DEVICE unsigned rank_of(const ranking *set, unsigned i) {
    return set->before[i / 4] + __popc(set->bits >> i / 4 * 4 & ((1U << i % 4) - 1));
}

PL_DEVICE unsigned non_zeros(const float *held) {
    unsigned bits = 0;
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++)
        bits |= (unsigned)(held[i] != 0) << i;
    return bits;
}

PL_DEVICE void compress(const ranking *set, const float *held, float *packed) {
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++)
        if (has(set->bits, i))
            packed[rank_of(set, i)] = held[i];
}

PL_DEVICE void expand(const ranking *set, const float *packed, float *held) {
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++)
        held[i] = has(set->bits, i) ? packed[rank_of(set, i)] : 0;
}

PL_DEVICE void keep_positions(const pl_launch *launch, strip own, unsigned bits, unsigned count) {
    launch->bits[own.slot * PL_LANES + own.lane] = (uint16_t)bits;
    if (own.lane == 0)
        launch->counts[own.slot] = (uint16_t)count;
}

/* An item's entries in this strip, from its source's slot. */
typedef struct kept {
    ranking set;
    unsigned start; /* the chunk's entries before them */
    size_t slot;
} kept;

PL_DEVICE kept find_kept(const pl_launch *launch, const pl_item *item, strip own) {
    kept found;
    found.slot = slot_at(launch, own, item->source);
    found.set = rank_members(launch->bits[found.slot * PL_LANES + own.lane], own);
    found.start = sum_before(launch->counts + found.slot, 1, own);
    return found;
}

PL_DEVICE void copy_packed(float *to, const float *from, unsigned count, strip own) {
    for (unsigned i = own.lane; i < count; i += PL_LANES)
        to[i] = from[i];
}

#endif
