/* Compiles all kernels as one unit. They use only what C and CUDA C++ share, and the part of CUDA's
 * execution model that tests/cuda/emulator has, so that the tests can run this same source on a
 * CPU. */
#include "kernels/add_up.cuh"
#include "kernels/commit.cuh"
#include "kernels/decode.cuh"
#include "kernels/encode.cuh"
#include "kernels/gate.cuh"
#include "kernels/modelled.cuh"
#include "kernels/patching.cuh"
#include "kernels/segments.cuh"
#include "kernels/updating.cuh"

#define FUNCTION_OF(number, function, args) (const void *)(function),

const void *pl_kernel_function(pl_kernel kernel) {
    static const void *const functions[PL_KERNEL_COUNT] = {PL_FOR_KERNELS(FUNCTION_OF)};
    return functions[kernel];
}
