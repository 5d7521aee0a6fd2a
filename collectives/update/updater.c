#include "update/updater.h"

#include <stdlib.h>

#include "kernels/local_settings.h"

static bool start_workers(pulse_updater *updater, int threads) {
    if (!(updater->pool = pl_pool_create(threads)))
        return false;
    size_t count = (size_t)pl_pool_threads(updater->pool);
    updater->workers = aligned_alloc(_Alignof(pl_update_worker), count * sizeof(pl_update_worker));
    for (size_t i = 0; updater->workers && i < count; i++) {
        updater->workers[i].codec = (pl_codec){updater->kernels, &updater->workspace};
        updater->workers[i].packet = (pl_buffer){0};
    }
    return updater->workers != NULL;
}

pulse_updater *pl_make_updater(int threads, const pl_update_backend *backend, pl_error *error) {
    const pl_kernels *kernels = pl_local_settings(&threads, error);
    if (!kernels)
        return NULL;
    pulse_updater *updater = calloc(1, sizeof *updater);
    if (updater) {
        updater->backend = backend;
        updater->kernels = kernels;
        pl_arena_init(&updater->arena);
        if (start_workers(updater, threads))
            return updater;
    }
    pulse_updater_destroy(updater);
    pl_lacks_memory(error);
    return NULL;
}

void pulse_updater_destroy(pulse_updater *updater) {
    if (!updater)
        return;
    if (updater->device)
        updater->backend->destroy(updater);
    for (int i = 0; updater->workers && i < pl_pool_threads(updater->pool); i++) {
        pl_codec_release(&updater->workers[i].codec);
        pl_buffer_release(&updater->workers[i].packet, &updater->workspace);
    }
    pl_pool_destroy(updater->pool);
    pl_arena_destroy(&updater->arena, &updater->workspace);
    pl_buffer_release(&updater->update, &updater->workspace);
    free(updater->workers);
    free(updater);
}

typedef struct batch {
    pl_update_worker *workers;
    pl_update_job job;
    void *context;
} batch;

static void run_job(void *context, size_t job, int thread) {
    const batch *work = context;
    pl_update_worker *worker = &work->workers[thread];
    if (worker->error.status == PULSE_OK && !work->job(work->context, worker, job))
        worker->failed_job = job;
}

bool pl_run_update_jobs(pulse_updater *updater, size_t count, pl_update_job job, void *context,
                        pl_error *error) {
    pl_update_worker *end = updater->workers + pl_pool_threads(updater->pool);
    for (pl_update_worker *worker = updater->workers; worker < end; worker++)
        worker->error.status = PULSE_OK;
    pl_pool_run(updater->pool, count, run_job, &(batch){updater->workers, job, context});
    const pl_update_worker *failed = NULL;
    for (const pl_update_worker *worker = updater->workers; worker < end; worker++)
        if (worker->error.status != PULSE_OK &&
            (!failed || worker->failed_job < failed->failed_job))
            failed = worker;
    return !failed || pl_fail(error, failed->error.status, "%s", failed->error.text);
}
