#include "device.h"

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

/* Driver calls for two queries that the runtime cannot answer without creating a context. They are
 * looked up in the driver that the runtime has loaded, rather than linked, so that this library
 * loads on a machine with no driver. */
static __typeof__(cuDevicePrimaryCtxGetState) *get_context_state;
static __typeof__(cuPointerGetAttribute) *get_pointer_attribute;

static void look_up_driver_calls(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (!driver)
        return;
    get_context_state = (__typeof__(get_context_state))dlsym(driver, "cuDevicePrimaryCtxGetState");
    get_pointer_attribute =
        (__typeof__(get_pointer_attribute))dlsym(driver, "cuPointerGetAttribute");
}

/* Call this only once pl_find_gpu has succeeded. */
static bool has_driver_calls(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, look_up_driver_calls);
    return get_context_state && get_pointer_attribute;
}

pl_label pl_rank_prefix(int rank) {
    pl_label prefix;
    snprintf(prefix.text, sizeof prefix.text, "rank %d: ", rank);
    return prefix;
}

static bool usable(cudaError_t code, const char *prefix, const char *problem, pl_error *error) {
    return pl_cuda_worked(code, "", 0, &(pl_error){0}) ||
           pl_fail(error,
                   code == cudaErrorMemoryAllocation ? PULSE_ERROR_MEMORY : PULSE_ERROR_DEVICE,
                   "%s%s: %s", prefix, problem, cudaGetErrorString(code));
}

bool pl_find_gpu(const char *prefix, int *current, pl_error *error) {
    int count = 0;
    cudaError_t code = cudaGetDeviceCount(&count);
    if (code == cudaSuccess)
        code = cudaGetDevice(current);
    /* Otherwise the first to need them may be a thread that outlives a stuck communicator. A dlopen
     * while the process exits runs every library's constructors again. */
    if (code == cudaSuccess)
        has_driver_calls();
    return usable(code, prefix,
                  code == cudaErrorInsufficientDriver
                      ? "there is no usable GPU, as NVIDIA's driver is missing or too old"
                      : "there is no usable GPU",
                  error);
}

int pl_gpu_holding(const void *address) {
    unsigned type = 0;
    int device = -1;
    CUdeviceptr pointer = (uintptr_t)address;
    bool found = has_driver_calls() &&
                 get_pointer_attribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, pointer) == 0 &&
                 type == CU_MEMORYTYPE_DEVICE &&
                 get_pointer_attribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer) == 0;
    return found ? device : -1;
}

static const char *loading_problem(cudaError_t code) {
    switch (code) {
    case cudaErrorNoKernelImageForDevice:
        return "this GPU is older than any that the kernels were built for, which by default is "
               "compute capability 8.0";
    case cudaErrorInvalidPtx:
    case cudaErrorJitCompilerNotFound:
    case cudaErrorUnsupportedPtxVersion:
    case cudaErrorJitCompilationDisabled:
        return "the kernels were not built for this GPU, and the driver cannot compile their PTX; "
               "update the driver, or add the GPU to the build's gpu_architectures";
    default:
        return "the kernels could not be loaded";
    }
}

bool pl_load_kernels(const char *prefix, pl_error *error) {
    /* Newer runtimes of the same major version may fill a longer struct. */
    struct cudaFuncAttributes attributes[2];
    cudaError_t code = cudaSuccess;
    for (int kernel = 0; kernel < PL_KERNEL_COUNT && code == cudaSuccess; kernel++)
        code = cudaFuncGetAttributes(attributes, pl_kernel_function(kernel));
    return usable(code, prefix, loading_problem(code), error);
}

static bool lacks_context(int device) {
    unsigned flags;
    int active;
    return has_driver_calls() && get_context_state(device, &flags, &active) == 0 && !active;
}

static void swap_capture_mode(enum cudaStreamCaptureMode *mode) {
    pl_cuda_worked(cudaThreadExchangeStreamCaptureMode(mode), "", 0, &(pl_error){0});
}

/* The device is set even if the queue has failed, since its work must still be waited for. */
pl_scope pl_enter(pl_queue *queue, int device) {
    pl_scope previous = {-1, cudaStreamCaptureModeRelaxed};
    int current = device;
    if (pl_cuda_worked(cudaGetDevice(&current), "cudaGetDevice", queue->rank, &queue->error) &&
        current != device &&
        pl_cuda_worked(cudaSetDevice(device), "cudaSetDevice", queue->rank, &queue->error))
        previous.device = current;
    swap_capture_mode(&previous.mode);
    return previous;
}

void pl_leave(pl_scope previous) {
    swap_capture_mode(&previous.mode);
    if (previous.device >= 0 && !lacks_context(previous.device))
        cudaSetDevice(previous.device);
}
