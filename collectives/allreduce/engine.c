/* Owns the engine's threads, and the memory that all back ends use. */
#include "allreduce/engine.h"

#include <stdlib.h>

static int thread_count(const pl_engine *engine) {
    return engine->pool ? pl_pool_threads(engine->pool) : 0;
}

void pl_engine_init(pl_engine *engine, const pl_kernels *kernels, pl_workspace *workspace) {
    *engine = (pl_engine){.kernels = kernels, .workspace = workspace, .backend = &pl_host_backend};
    pl_arena_init(&engine->arena);
}

static void release_workers(pl_engine *engine) {
    for (int i = 0; i < thread_count(engine); i++) {
        pl_worker *worker = &engine->workers[i];
        pl_codec_release(&worker->codec);
        pl_buffer_release(&worker->sparse, engine->workspace);
        pl_buffer_release(&worker->dense, engine->workspace);
        pl_buffer_release(&worker->runs, engine->workspace);
    }
}

static void replace_threads(pl_engine *engine, pl_pool *pool, pl_worker *workers) {
    release_workers(engine);
    pl_pool_destroy(engine->pool);
    free(engine->workers);
    engine->pool = pool;
    engine->workers = workers;
    for (int i = 0; i < thread_count(engine); i++)
        workers[i] = (pl_worker){.codec = {engine->kernels, engine->workspace}};
}

bool pl_engine_set_threads(pl_engine *engine, int threads) {
    if (threads == thread_count(engine))
        return true;
    pl_worker *workers = aligned_alloc(_Alignof(pl_worker), (size_t)threads * sizeof *workers);
    pl_pool *pool = workers ? pl_pool_create(threads) : NULL;
    if (!pool) {
        free(workers);
        return false;
    }
    replace_threads(engine, pool, workers);
    return true;
}

void pl_engine_release(pl_engine *engine) {
    release_workers(engine);
    pl_buffer_release(&engine->spans, engine->workspace);
    pl_host_release(engine);
    if (engine->device)
        engine->device->release(engine->device);
}

void pl_engine_destroy(pl_engine *engine) {
    pl_engine_release(engine);
    if (engine->device)
        engine->device->destroy(engine->device);
    replace_threads(engine, NULL, NULL);
    pl_arena_destroy(&engine->arena, engine->workspace);
}

bool pl_engine_begin(pl_engine *engine, pl_error *error) {
    const pl_plan *plan = &engine->plan;
    size_t window = plan->window_chunks;
    size_t count = 3 * window + pl_share(plan, 0, plan->rank).count * (size_t)plan->ranks;
    pl_span *spans =
        pl_buffer_reserve(&engine->spans, count * sizeof *spans, engine->workspace, error);
    if (!spans)
        return false;
    memset(spans, 0, count * sizeof *spans);
    engine->packets = (pl_packets){.entries_out = spans,
                                   .sums_out = spans + window,
                                   .sums_in = spans + 2 * window,
                                   .entries_in = spans + 3 * window};
    return engine->backend->begin(engine, error);
}
