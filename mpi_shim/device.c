#include "device.h"

#include <dlfcn.h>
#include <stdio.h>

#include "private.h"

#define LIBRARY "libpulseloco_cuda.so." SOVERSION

/* From CUDA's headers, which the shim is built without. */
enum {
    POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    MEMORY_TYPE_DEVICE = 2,
    MEMCPY_DEFAULT = 4
};

typedef int (*attribute_fn)(void *value, int attribute, unsigned long long pointer);

static struct {
    pulse_status (*allreduce)(const float *, float *, const float *, float *, size_t, pulse_op,
                              pulse_comm *, void *stream);
    int (*copy)(void *to, const void *from, size_t size, int kind);
    int (*copy_rows)(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width,
                     size_t height, int kind);
    int (*synchronize)(void *stream);
    char error[200];
} cuda;

bool shim_on_device(const void *buffer) {
    static _Atomic attribute_fn get_attribute;
    void *driver = get_attribute ? NULL : dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (driver)
        get_attribute = (attribute_fn)dlsym(driver, "cuPointerGetAttribute");
    attribute_fn ask = get_attribute;
    unsigned type = 0;
    return ask && ask(&type, POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)buffer) == 0 &&
           type == MEMORY_TYPE_DEVICE;
}

/* Looks beside the shim first, since some versions of dlopen, such as AddressSanitizer's, do not
 * search their caller's run path. */
static void *open_library(void) {
    Dl_info shim;
    const char *slash = dladdr(&cuda, &shim) ? strrchr(shim.dli_fname, '/') : NULL;
    char beside[4096];
    void *library = NULL;
    if (slash && snprintf(beside, sizeof beside, "%.*s/" LIBRARY, (int)(slash - shim.dli_fname),
                          shim.dli_fname) < (int)sizeof beside)
        library = dlopen(beside, RTLD_NOW);
    return library ? library : dlopen(LIBRARY, RTLD_NOW);
}

static void load_once(void) {
    void *library = open_library();
    if (library && (cuda.allreduce = dlsym(library, "pulse_cuda_allreduce")) &&
        (cuda.copy = dlsym(library, "cudaMemcpy")) &&
        (cuda.copy_rows = dlsym(library, "cudaMemcpy2D")) &&
        (cuda.synchronize = dlsym(library, "cudaStreamSynchronize")))
        return;
    const char *reason = dlerror();
    snprintf(cuda.error, sizeof cuda.error, "%s", reason ? reason : "a function is missing");
}

static bool load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return cuda.error[0] == 0;
}

pulse_status shim_device_allreduce(const pulse_allreduce_tensor *tensor, pulse_comm *comm) {
    if (load())
        return cuda.allreduce(tensor->grad, tensor->out, tensor->theta, tensor->residual,
                              tensor->count, PULSE_SUM, comm, NULL);
    char message[PL_ERROR_TEXT];
    snprintf(message, sizeof message,
             "the buffer is in GPU memory, and pulseloco's CUDA library cannot be loaded: %s",
             cuda.error);
    const pl_private *core = pulse_private_table(PL_VERSION);
    return core ? core->fail_on_all_ranks(comm, PULSE_ERROR_DEVICE, message) : PULSE_ERROR_MISMATCH;
}

bool shim_device_copy(float *to, const float *from, size_t count) {
    return load() && cuda.copy(to, from, count * sizeof *to, MEMCPY_DEFAULT) == 0 &&
           cuda.synchronize(NULL) == 0;
}

bool shim_device_sample(float *to, const float *from, size_t count, size_t stride) {
    return load() && cuda.copy_rows(to, sizeof *to, from, stride * sizeof *to, sizeof *to, count,
                                    MEMCPY_DEFAULT) == 0;
}
