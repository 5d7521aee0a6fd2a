/* Hashes, reads and writes chunks of weights, and the segments of a worker's slices, which may be
 * strided. See collectives/sync/segment.h. */
#ifndef PL_CUDA_SEGMENTS_CUH
#define PL_CUDA_SEGMENTS_CUH

#include "kernels/elements.cuh"

/* Gives each entry's pl_chunk_digest. */
PL_KERNEL(4) hash_elements_kernel(const pl_hash_args args) {
    __shared__ run_sums sums;
    const pl_gpu_elements *all = args.entries + launch_index(args.tiles);
    unsigned tile = blockIdx.x % args.tiles;
    unsigned size = tile_size(*all, tile);
    if (size == 0)
        return;
    float held[PL_HELD];
    load_elements(*all, tile, held);
    add_runs(args.keys, held, size, &sums);
    __syncthreads();
    if (threadIdx.x < PL_LANES)
        add_to_digest(args.keys, &sums, *all, tile, args.digests + launch_index(args.tiles));
}

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
#define READING_BLOCKS 3 /* with four, sm_120 spills registers */
#else
#define READING_BLOCKS 4
#endif

/* Copies each entry's elements to its list's values, cast, and padded as for a digest. */
PL_KERNEL(READING_BLOCKS) read_elements_kernel(const pl_copy_args args) {
    const pl_gpu_copy *copy = args.entries + launch_index(args.tiles);
    unsigned tile = blockIdx.x % args.tiles;
    unsigned size = tile_size(copy->elements, tile);
    if (size == 0)
        return;
    float4 *out = (float4 *)copy->list.values + tile * TILE_VECTORS;
    float held[PL_HELD];
    load_elements(copy->elements, tile, held);
    PL_UNROLL
    for (unsigned row = 0; row < PL_ROWS; row++)
        if (own_vector(row) * VECTOR_BYTES < size)
            __stwb(out + own_vector(row), held_vector(held, row));
}

/* Writes each entry's list into its elements. */
PL_KERNEL(4) write_elements_kernel(const pl_copy_args args) {
    const pl_gpu_copy copy = args.entries[launch_index(args.tiles)];
    if (copy.count == 0)
        return;
    unsigned width = copy.elements.width;
    unsigned length = copy.list.indices ? 1 : VECTOR_BYTES / width; /* of a thread's turn */
    for (unsigned first = (blockIdx.x % args.tiles * PL_THREADS + threadIdx.x) * length;
         first < copy.count; first += args.tiles * PL_THREADS * length) {
        float4 *whole = copy.list.indices ? NULL : find_vector(copy.elements, first);
        if (whole)
            __stwb(whole, __ldcs((const float4 *)(copy.list.values + first * width)));
        PL_NO_UNROLL
        for (unsigned i = first; !whole && i < min(first + length, copy.count); i++)
            set_element(address_of(copy.elements, copy.list.indices ? copy.list.indices[i] : i), 0,
                        width, get_element(copy.list.values, i, width));
    }
}

#endif
