/* The passes of an overlapped outer step. A launch covers one tensor, with a block for each tile.
 */
#ifndef PL_CUDA_OVERLAP_CUH
#define PL_CUDA_OVERLAP_CUH

#include "kernels/overlap.h"
#include "kernels/warp_tile.cuh"

/* Whether |x| is 2^100 or more, or x is NaN. */
PL_DEVICE bool is_out_of_range(float x) {
    return (__float_as_uint(x) & 0x7FFFFFFF) >= (127U + 100) << 23;
}

PL_KERNEL(4) overlap_kernel(const pl_overlap_args args) {
    pl_overlap_pass pass = (pl_overlap_pass)args.pass;
    uint64_t first = (uint64_t)blockIdx.x * PL_TILE;
    for (uint64_t i = first + threadIdx.x; i < first + PL_TILE && i < args.count; i += PL_THREADS) {
        float theta = args.theta[i];
        float local = pass == PL_RETURN_GRADIENT ? 0 : args.local[i];
        float residual = args.residual[i];
        if (pass == PL_CHECK_RANGE) {
            float s = pl_overlap_residual(PL_TAKE_GRADIENT, theta, local, residual);
            if (is_out_of_range(s) || is_out_of_range(theta))
                atomicMin(args.first_bad, args.first + i);
            continue;
        }
        if (pass != PL_RETURN_GRADIENT)
            args.local[i] = pl_overlap_local(pass, theta, local, residual);
        if (pass == PL_TAKE_GRADIENT || pass == PL_RETURN_GRADIENT)
            args.residual[i] = pl_overlap_residual(pass, theta, local, residual);
    }
}

#endif
