/* Creates a pulse_updater for device memory, and has its add_residual. */
#include <stdlib.h>

#include "private.h"
#include "update_call.h"
#include "update_select.h"
#include "update_steps.h"
#include "update_upkeep.h"

enum {
    WINDOW_CHUNKS = 512, /* as in a round, since each window costs some launches and a wait */
    WINDOW_BYTES = 64 << 20
};

static void launch_addition(pl_gpu *gpu, pl_geometry geometry, pl_range chunks,
                            const void *first_bad) {
    pl_enqueue(&gpu->queue, PL_ADD_RESIDUAL_KERNEL, chunks.count * geometry.tiles,
               &(pl_check_args){geometry, (unsigned long long *)first_bad});
}

static void add_departed(pl_update_gpu *self, const pl_shards *departed, const char *what) {
    pl_gpu *gpu = &self->gpu;
    for (size_t i = 0; i < departed->tensors.count; i++) {
        pl_arrays *arrays = &self->spec.tensors.items[i].arrays;
        const pl_arrays theirs = departed->tensors.items[i].arrays;
        *arrays = (pl_arrays){{theirs.input, theirs.residual, theirs.theta, arrays->residual}};
    }
    pl_align_to_chunks(self);
    if (!pl_plan_update(self, self->window_chunks))
        return;
    const pl_range all = {0, self->spec.plan.windows};
    pl_enqueue_pass(gpu, all, 0, 0, launch_addition, gpu->first_bad);
    pl_bad_element bad;
    if (pl_find_bad_element(gpu, &bad)) {
        float unsent = (bad.values[PL_THETA] - bad.values[PL_INPUT]) + bad.values[PL_OUTPUT];
        pl_blame_bad_element(self, bad, what, bad.values[PL_RESIDUAL] + unsent);
    }
    pl_enqueue_writes(self, all, 0, PL_USES_RESIDUAL, launch_addition, NULL);
}

static bool add_residual(pulse_updater *updater, const pl_shards *shards, const pl_shards *departed,
                         const char *what, pl_error *error) {
    pl_update_gpu *self = updater->device;
    if (pl_begin_update(self, shards) && pl_add_sources(self, departed, "the departed "))
        add_departed(self, departed, what);
    return pl_end_update(self, error);
}

static void destroy(pulse_updater *updater) {
    pl_update_gpu *self = updater->device;
    pl_gpu_close(&self->gpu);
    pl_buffer_release(&self->spec.tensors.memory, &updater->workspace);
    free(self);
}

static const pl_update_backend backend = {
    pl_select_on_gpu,       pl_apply_steps_on_gpu, pl_rebase_on_gpu, add_residual,
    pl_digest_theta_on_gpu, pl_copy_on_gpu,        destroy};

/* Makes no CUDA call, since the first call's buffers decide which GPU to open. */
static bool attach_gpu(pulse_updater *updater, pulse_cuda_allocator allocator,
                       cudaStream_t stream) {
    pl_update_gpu *self = updater->device = malloc(sizeof *self);
    if (!self)
        return false;
    *self = (pl_update_gpu){.window_chunks = WINDOW_CHUNKS, .window_bytes = WINDOW_BYTES};
    pl_gpu_init(&self->gpu, &updater->workspace);
    self->gpu.source.allocator = allocator;
    self->gpu.callers_stream = stream;
    self->gpu.round = &self->spec;
    return true;
}

pulse_status pulse_cuda_updater_create(int threads, const pulse_cuda_allocator *allocator,
                                       cudaStream_t stream, pulse_updater **updater) {
    const pl_private *core = pulse_private_table(PL_VERSION);
    if (updater)
        *updater = NULL;
    if (!core || !updater)
        return core ? core->refuse(PULSE_ERROR_ARGUMENT, "updater is NULL") : PULSE_ERROR_MISMATCH;
    pl_error error = {0};
    pulse_cuda_allocator chosen;
    int device;
    pulse_updater *made =
        pl_read_allocator(allocator, "", &chosen, &error) && pl_find_gpu("", &device, &error)
            ? core->make_updater(threads, &backend, &error)
            : NULL;
    if (made && (attach_gpu(made, chosen, stream) || pl_lacks_memory(&error)))
        *updater = made;
    else
        pulse_updater_destroy(made);
    return core->report(&error);
}
