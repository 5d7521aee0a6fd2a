/* Locates a warp tile, the 512 elements that one warp works on. Also has the macros that all
 * kernels use. */
#ifndef PL_CUDA_WARP_TILE_CUH
#define PL_CUDA_WARP_TILE_CUH

#include "kernels/launch.h"

#define PL_DEVICE static __device__ __forceinline__
/* `blocks` is how many are to fit on a multiprocessor, which limits the kernel's registers. */
#define PL_KERNEL(blocks) static __global__ __launch_bounds__(PL_THREADS, blocks) void
#define PL_NO_UNROLL _Pragma("unroll 1")
#define PL_UNROLL _Pragma("unroll")
#define PL_ALL_LANES 0xFFFFFFFFU

typedef struct warp_tile {
    unsigned lane;
    unsigned index; /* among its chunk's warp tiles */
    unsigned size;  /* elements, in whole words; 0 past the end of the chunk */
    unsigned chunk_words;
    uint64_t chunk;
    uint64_t first; /* its first element, numbered across all tensors */
    size_t slot;
} warp_tile;

/* The index, in the launch's list, of the chunk or item that this block works on. */
PL_DEVICE unsigned launch_index(unsigned tiles) {
    return blockIdx.x / tiles;
}

PL_DEVICE unsigned words_of(const pl_geometry *geometry, uint64_t chunk) {
    return chunk == geometry->last ? geometry->last_words
                                   : (unsigned)geometry->words + (chunk < geometry->longer);
}

PL_DEVICE uint64_t first_word_of(const pl_geometry *geometry, uint64_t chunk) {
    return chunk * geometry->words + (chunk < geometry->longer ? chunk : geometry->longer);
}

PL_DEVICE warp_tile own_warp_tile(const pl_geometry *geometry, uint64_t chunk) {
    warp_tile own;
    own.lane = threadIdx.x % PL_LANES;
    own.index = blockIdx.x % geometry->tiles * PL_WARPS + threadIdx.x / PL_LANES;
    own.chunk_words = words_of(geometry, chunk);
    own.chunk = chunk;
    unsigned before = min(own.index * PL_WARP_TILE, 64 * own.chunk_words);
    own.size = min(64 * own.chunk_words - before, (unsigned)PL_WARP_TILE);
    own.first = 64 * first_word_of(geometry, chunk) + before;
    own.slot = (size_t)blockIdx.x * PL_WARPS + threadIdx.x / PL_LANES;
    return own;
}

/* The slot of the same warp tile in an earlier launch, in which its chunk's launch_index was
 * `place`. */
PL_DEVICE size_t slot_at(const pl_geometry *geometry, warp_tile own, unsigned place) {
    return (size_t)place * geometry->tiles * PL_WARPS + own.index;
}

/* Where in the warp tile a lane's element i lies. */
PL_DEVICE unsigned offset_of(warp_tile own, unsigned i) {
    return i / 4 * PL_ROW + 4 * own.lane + i % 4;
}

/* Whether a lane's four elements of a row lie inside the warp tile. */
PL_DEVICE bool has_row(warp_tile own, unsigned row) {
    return offset_of(own, 4 * row) < own.size;
}

PL_DEVICE void clear(float *held, unsigned count) {
    PL_UNROLL
    for (unsigned i = 0; i < count; i++)
        held[i] = 0;
}

PL_DEVICE unsigned warp_sum(unsigned value) {
    PL_UNROLL
    for (int distance = 1; distance < PL_LANES; distance *= 2)
        value += __shfl_xor_sync(PL_ALL_LANES, value, distance);
    return value;
}

PL_DEVICE unsigned long long warp_sum_wide(unsigned long long value) {
    PL_UNROLL
    for (int distance = 1; distance < PL_LANES; distance *= 2)
        value += __shfl_xor_sync(PL_ALL_LANES, value, distance);
    return value;
}

#endif
