/* An updater's kernels, but for those that select, which are in gate.cuh. */
#ifndef PL_CUDA_UPDATING_CUH
#define PL_CUDA_UPDATING_CUH

#include "kernels/arithmetic.cuh"
#include "kernels/digest.h"

enum {
    STEP_ROWS = 2,  /* of each array, that a warp loads before it uses any */
    STEP_BLOCKS = 3 /* that must fit on a multiprocessor, which allows 80 registers */
};

/* Lowers *first_bad to this lane's first element that is not below 2^100, if it has one. */
PL_DEVICE void check_range(const float *held, unsigned count, unsigned first_row, warp_tile own,
                           unsigned long long *first_bad) {
    unsigned bad = 0;
    PL_UNROLL
    for (unsigned i = 0; i < count; i++)
        bad |= (unsigned)!(fabsf(held[i]) < 0x1p100F) << i;
    if (bad)
        atomicMin(first_bad, own.first + offset_of(own, 4 * first_row + __ffs((int)bad) - 1));
}

PL_DEVICE void load_local(dense_tile dense, warp_tile own, float *held) {
    load_if(true, &dense, PL_GPU_INPUT, own, 0, PL_ROWS, held);
}

PL_KERNEL(4) check_local_kernel(const pl_check_args args) {
    warp_tile own = own_warp_tile(&args.geometry, launch_index(args.geometry.tiles));
    dense_tile dense = find_dense(&args.geometry, own);
    float local[PL_HELD];
    WITH_CONSTANT_ACCESS(load_local, dense, own, local);
    check_range(local, PL_HELD, 0, own, args.first_bad);
}

/* In the kernels below each tensor starts a chunk, so whole warp tiles may follow its end. */
PL_DEVICE bool is_past_tensor(const pl_geometry *geometry, warp_tile own) {
    return own.first >= geometry->tensors[geometry->first_tensors[own.chunk]].end;
}

/* A warp tile of the sum of a step's updates, and of this site's own. It lies in shared memory. */
typedef struct step_sums {
    float4 all[PL_WARP_TILE / 4];
    float4 own[PL_WARP_TILE / 4];
} step_sums;

/* Gives a lane's four sums of a row, and leaves zeros for the next step. */
PL_DEVICE void take_sums(float4 *sums, warp_tile own, unsigned row, float *four) {
    float4 *at = sums + offset_of(own, 4 * row) / 4;
    float4 vector = *at;
    *at = make_float4(0, 0, 0, 0);
    four[0] = vector.x;
    four[1] = vector.y;
    four[2] = vector.z;
    four[3] = vector.w;
}

PL_DEVICE const uint16_t *places_of(const pl_step_list *list) {
    return (const uint16_t *)(list->values + list->count);
}

/* Counts a list's entries that lie before the warp tile. */
PL_DEVICE unsigned entries_before(const pl_step_list *list, warp_tile own) {
    const uint16_t *places = places_of(list);
    unsigned low = 0;
    for (unsigned high = list->count; low < high;) {
        unsigned middle = (low + high) / 2;
        if (places[middle] < own.index * PL_WARP_TILE)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* No two entries of a list have the same place, so the lanes need no atomic operation. */
PL_DEVICE void add_list(pl_step_list list, unsigned start, warp_tile own, step_sums *sums) {
    for (unsigned i = start + own.lane; i < list.count; i += PL_LANES) {
        unsigned offset = places_of(&list)[i] - own.index * PL_WARP_TILE;
        if (offset >= PL_WARP_TILE)
            break;
        float value = __ldca(list.values + i);
        float *all = (float *)sums->all + offset;
        float *mine = (float *)sums->own + offset;
        *all = __fadd_rn(*all, __fmul_rn(list.scale, value));
        if (list.is_own)
            *mine = __fadd_rn(*mine, value);
    }
}

/* Takes Nesterov's step, and moves the local weights' progress onto the new theta. */
PL_DEVICE void step_warp_tile(dense_tile dense, pl_step_list step, warp_tile own, step_sums *sums) {
    enum {
        COUNT = 4 * STEP_ROWS
    };
    bool has_local = dense.tensor->arrays[PL_GPU_INPUT] != NULL;
    /* Two rows that are loaded a float at a time would spill registers on sm_120. */
    const unsigned rows = dense.access == BY_VECTOR ? STEP_ROWS : 1;
    PL_NO_UNROLL
    for (unsigned row = 0; row < PL_ROWS; row += rows) {
        float theta[COUNT];
        float momentum[COUNT];
        float local[COUNT];
        load_if(true, &dense, PL_GPU_THETA, own, row, rows, theta);
        load_if(true, &dense, PL_GPU_OUTPUT, own, row, rows, momentum);
        load_if(has_local, &dense, PL_GPU_INPUT, own, row, rows, local);
        PL_UNROLL
        for (unsigned r = 0; r < rows; r++) {
            float all[4];
            float mine[4];
            take_sums(sums->all, own, row + r, all);
            take_sums(sums->own, own, row + r, mine);
            PL_UNROLL
            for (unsigned k = 0, i = 4 * r; k < 4; k++, i++) {
                float ahead = __fsub_rn(__fsub_rn(theta[i], mine[k]), local[i]);
                take_nesterov_step(step.lr, step.mu, mean_of(all[k], step.divisor), &theta[i],
                                   &momentum[i]);
                local[i] = __fsub_rn(theta[i], ahead);
            }
            store_row(&dense, PL_GPU_THETA, own, row + r, theta + 4 * r);
            store_row(&dense, PL_GPU_OUTPUT, own, row + r, momentum + 4 * r);
            if (has_local)
                store_row(&dense, PL_GPU_INPUT, own, row + r, local + 4 * r);
        }
    }
}

/* The new theta is in the momentum's place. */
PL_DEVICE void rebase_warp_tile(dense_tile dense, float scale, warp_tile own, step_sums *sums) {
    PL_NO_UNROLL
    for (unsigned row = 0; row < PL_ROWS; row++) {
        float theta[4];
        float onto[4];
        float local[4];
        float taken[4];
        load_row(&dense, PL_GPU_THETA, own, row, theta);
        load_row(&dense, PL_GPU_OUTPUT, own, row, onto);
        load_row(&dense, PL_GPU_INPUT, own, row, local);
        take_sums(sums->all, own, row, taken);
        PL_UNROLL
        for (unsigned k = 0; k < 4; k++) {
            float ahead = __fsub_rn(__fsub_rn(theta[k], taken[k]), local[k]);
            local[k] = __fsub_rn(onto[k], __fmul_rn(scale, ahead));
        }
        store_row(&dense, PL_GPU_INPUT, own, row, local);
    }
}

/* Adds up the chunk's lists in order, and writes the warp tile at the end of each step. A further
 * step finds it in the cache. */
PL_DEVICE void take_steps(const pl_step_args args, bool rebases) {
    __shared__ step_sums by_warp[PL_WARPS];
    const unsigned place = launch_index(args.geometry.tiles);
    warp_tile own = own_warp_tile(&args.geometry, args.first_chunk + place);
    if (is_past_tensor(&args.geometry, own))
        return;
    step_sums *sums = &by_warp[threadIdx.x / PL_LANES];
    for (unsigned i = own.lane; i < PL_WARP_TILE / 4; i += PL_LANES)
        sums->all[i] = sums->own[i] = make_float4(0, 0, 0, 0);
    const pl_step_list *lists = args.lists + args.first_lists[place];
    const unsigned count = args.first_lists[place + 1] - args.first_lists[place];
    unsigned start = 0;
    for (unsigned i = 0; i < count; i++) {
        /* A search is a long chain of loads, so each lane makes one for a list of its own. */
        if (i % PL_LANES == 0 && i + own.lane < count)
            start = entries_before(&lists[i + own.lane], own);
        const pl_step_list list = lists[i];
        __syncwarp();
        add_list(list, __shfl_sync(PL_ALL_LANES, start, i % PL_LANES), own, sums);
        if (!list.ends_step)
            continue;
        __syncwarp();
        dense_tile dense = find_dense(&args.geometry, own);
        if (rebases)
            WITH_CONSTANT_ACCESS(rebase_warp_tile, dense, args.progress_scale, own, sums);
        else
            WITH_CONSTANT_ACCESS(step_warp_tile, dense, list, own, sums);
    }
}

PL_KERNEL(STEP_BLOCKS) step_kernel(const pl_step_args args) {
    take_steps(args, false);
}

PL_KERNEL(STEP_BLOCKS) rebase_kernel(const pl_step_args args) {
    take_steps(args, true);
}

/* Theta and the local weights are the departed site's, and its residual is in the momentum's place.
 */
PL_DEVICE void add_residual(dense_tile dense, warp_tile own, unsigned long long *first_bad) {
    bool has_local = dense.tensor->arrays[PL_GPU_INPUT] != NULL;
    bool has_residual = dense.tensor->arrays[PL_GPU_OUTPUT] != NULL;
    PL_NO_UNROLL
    for (unsigned row = 0; row < PL_ROWS; row++) {
        float theta[4];
        float local[4];
        float unsent[4];
        float residual[4];
        load_if(has_local, &dense, PL_GPU_THETA, own, row, 1, theta);
        load_if(has_local, &dense, PL_GPU_INPUT, own, row, 1, local);
        load_if(has_residual, &dense, PL_GPU_OUTPUT, own, row, 1, unsent);
        load_row(&dense, PL_GPU_RESIDUAL, own, row, residual);
        PL_UNROLL
        for (unsigned k = 0; k < 4; k++) {
            unsent[k] = has_local ? __fadd_rn(__fsub_rn(theta[k], local[k]), unsent[k]) : unsent[k];
            residual[k] = __fadd_rn(residual[k], unsent[k]);
        }
        if (first_bad)
            check_range(residual, 4, row, own, first_bad);
        else
            store_row(&dense, PL_GPU_RESIDUAL, own, row, residual);
    }
}

PL_KERNEL(4) add_residual_kernel(const pl_check_args args) {
    warp_tile own = own_warp_tile(&args.geometry, launch_index(args.geometry.tiles));
    if (is_past_tensor(&args.geometry, own))
        return;
    dense_tile dense = find_dense(&args.geometry, own);
    if (dense.tensor->arrays[PL_GPU_RESIDUAL])
        WITH_CONSTANT_ACCESS(add_residual, dense, own, args.first_bad);
}

PL_KERNEL(4) digest_theta_kernel(const pl_digest_theta_args args) {
    warp_tile own =
        own_warp_tile(&args.geometry, args.first_chunk + launch_index(args.geometry.tiles));
    if (is_past_tensor(&args.geometry, own))
        return;
    const unsigned index = args.geometry.first_tensors[own.chunk];
    const pl_gpu_tensor *tensor = args.geometry.tensors + index;
    pl_shard_digest *digest = args.digests + index;
    float theta[PL_HELD];
    load_theta(&args.geometry, own, theta);
    unsigned long long sum = 0;
    PL_UNROLL
    for (unsigned i = 0; i < PL_HELD; i++) {
        uint64_t element = own.first + offset_of(own, i);
        if (element < tensor->end)
            sum += pl_digest_term(digest->first +
                                      pl_strided_offset(&digest->place, element - tensor->first),
                                  __float_as_uint(theta[i]));
    }
    sum = warp_sum_wide(sum);
    if (own.lane == 0)
        atomicAdd(&digest->sum, sum);
}

#endif
