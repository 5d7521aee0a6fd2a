#include "allreduce/workers.h"

#include "base/clock.h"

typedef struct batch {
    pl_engine *engine;
    pl_task task;
    void *context;
} batch;

void pl_lap(pl_worker *worker, pl_phase phase) {
    double now = pl_now();
    worker->seconds[phase] += now - worker->clock;
    worker->clock = now;
}

static void run_job(void *context, size_t job, int thread) {
    const batch *work = context;
    pl_worker *worker = &work->engine->workers[thread];
    if (worker->error.status != PULSE_OK)
        return;
    worker->clock = pl_now();
    if (!work->task(work->context, worker, job))
        worker->failed_job = job;
    if (thread == 0) {
        work->engine->nudge(work->engine->nudge_context);
        pl_lap(worker, PL_TRANSPORT);
    }
}

bool pl_share_jobs(pl_engine *engine, size_t count, pl_task task, void *context, pl_error *error) {
    pl_worker *end = engine->workers + pl_pool_threads(engine->pool);
    for (pl_worker *worker = engine->workers; worker < end; worker++) {
        worker->error.status = PULSE_OK;
        worker->fingerprint = worker->selected = worker->in_union = 0;
        memset(worker->seconds, 0, sizeof worker->seconds);
    }
    pl_pool_run(engine->pool, count, run_job, &(batch){engine, task, context});
    const pl_worker *failed = NULL;
    for (const pl_worker *worker = engine->workers; worker < end; worker++)
        if (worker->error.status != PULSE_OK &&
            (!failed || worker->failed_job < failed->failed_job))
            failed = worker;
    return !failed || pl_fail(error, failed->error.status, "%s", failed->error.text);
}

bool pl_blame_packet(const pl_engine *engine, int sender, const pl_error *cause, pl_error *error) {
    if (cause->status != PULSE_ERROR_CORRUPT)
        return pl_fail(error, cause->status, "%s", cause->text);
    return pl_fail(error, cause->status, "rank %d: a packet from rank %d is malformed: %s",
                   engine->plan.rank, sender, cause->text);
}
