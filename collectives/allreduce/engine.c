/* Owns the engine's memory and threads, and spreads chunks over them. */
#include <math.h>
#include <stdlib.h>

#include "allreduce/chunk.h"
#include "base/clock.h"

enum {
    MIN_SLAB = 4096,
    MAX_SLAB = 2 << 20
};

static int thread_count(const pl_engine *engine) {
    return engine->pool ? pl_pool_threads(engine->pool) : 0;
}

void pl_engine_init(pl_engine *engine, const pl_kernels *kernels, pl_workspace *workspace) {
    *engine = (pl_engine){.kernels = kernels, .workspace = workspace};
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

static void release_slots(pl_engine *engine) {
    for (size_t i = 0; i < engine->slot_count; i++)
        pl_buffer_release((pl_buffer *)engine->slots.data + i, engine->workspace);
    pl_buffer_release(&engine->slots, engine->workspace);
    engine->slot_count = 0;
}

void pl_engine_release(pl_engine *engine) {
    release_workers(engine);
    release_slots(engine);
    pl_buffer_release(&engine->tables, engine->workspace);
    pl_arena_release(&engine->arena, engine->workspace);
}

void pl_engine_destroy(pl_engine *engine) {
    pl_engine_release(engine);
    replace_threads(engine, NULL, NULL);
    pl_arena_destroy(&engine->arena, engine->workspace);
}

static bool make_slots(pl_engine *engine, pl_error *error) {
    size_t count = engine->plan.window_chunks * PL_CHUNK_SLOTS;
    if (count <= engine->slot_count)
        return true;
    release_slots(engine);
    if (!pl_buffer_reserve(&engine->slots, count * sizeof(pl_buffer), engine->workspace, error))
        return false;
    memset(engine->slots.data, 0, count * sizeof(pl_buffer));
    engine->slot_count = count;
    return true;
}

static bool make_tables(pl_engine *engine, pl_error *error) {
    const pl_plan *plan = &engine->plan;
    size_t window = plan->window_chunks;
    size_t spans = 3 * window + pl_share(plan, 0, plan->rank).count * (size_t)plan->ranks;
    size_t size = plan->chunks * sizeof(pl_outcome) + spans * sizeof(pl_span);
    engine->outcomes = pl_buffer_reserve(&engine->tables, size, engine->workspace, error);
    if (!engine->outcomes)
        return false;
    memset(engine->outcomes, 0, size);
    pl_span *next = (pl_span *)(engine->outcomes + plan->chunks);
    engine->packets = (pl_packets){.entries_out = next,
                                   .sums_out = next + window,
                                   .sums_in = next + 2 * window,
                                   .entries_in = next + 3 * window};
    return true;
}

bool pl_engine_begin(pl_engine *engine, const pl_tensors *tensors, const pl_plan *plan,
                     const pl_rule *rule, pulse_codec level, pl_error *error) {
    engine->tensors = tensors;
    engine->plan = *plan;
    engine->rule = *rule;
    engine->rule.add_own = plan->ranks <= 2 && !plan->algorithm->has_owners;
    engine->level = level;
    pl_arena_reset(&engine->arena, PL_MAX(PL_MIN(tensors->elements, MAX_SLAB), MIN_SLAB));
    return make_slots(engine, error) && make_tables(engine, error);
}

/* A stage's jobs are numbered through these lists in turn: the longest jobs come first. */
typedef struct batch {
    pl_engine *engine;
    pl_range chunks[3];
    void (*between)(void *);
    void *context;
} batch;

static void run_job(void *context, size_t job, int thread) {
    static bool (*const tasks[])(pl_engine *, pl_worker *,
                                 size_t) = {pl_add_up_chunk, pl_select_chunk, pl_collect_chunk};
    const batch *work = context;
    pl_worker *worker = &work->engine->workers[thread];
    if (worker->error.status != PULSE_OK)
        return;
    size_t list = 0;
    size_t place = job;
    while (list < 2 && place >= work->chunks[list].count)
        place -= work->chunks[list++].count;
    worker->clock = pl_now();
    if (!tasks[list](work->engine, worker, work->chunks[list].first + place))
        worker->failed_job = job;
    if (thread == 0) {
        work->between(work->context);
        pl_lap(worker, PL_TRANSPORT);
    }
}

/* The earliest job's failure is told, so that the sentence does not depend on the threads. */
static bool gather_results(pl_engine *engine, double elapsed, double *seconds, pl_error *error) {
    pl_packets *packets = &engine->packets;
    packets->fingerprint = packets->selected = packets->in_union = 0;
    const pl_worker *failed = NULL;
    double phases[PL_PHASES] = {0};
    double busy = 0;
    for (int i = 0; i < thread_count(engine); i++) {
        const pl_worker *worker = &engine->workers[i];
        if (worker->error.status != PULSE_OK &&
            (!failed || worker->failed_job < failed->failed_job))
            failed = worker;
        packets->fingerprint += worker->fingerprint;
        packets->selected += worker->selected;
        packets->in_union += worker->in_union;
        for (int phase = 0; phase < PL_PHASES; phase++) {
            phases[phase] += worker->seconds[phase];
            busy += worker->seconds[phase];
        }
    }
    for (int phase = 0; phase < PL_PHASES && busy > 0; phase++)
        seconds[phase] += elapsed * phases[phase] / busy;
    return !failed || pl_fail(error, failed->error.status, "%s", failed->error.text);
}

bool pl_engine_run(pl_engine *engine, pl_stage stage, void (*between)(void *), void *context,
                   double *seconds, pl_error *error) {
    const pl_plan *plan = &engine->plan;
    batch work = {engine,
                  {pl_share(plan, stage.add_up, plan->rank), pl_window_chunks(plan, stage.select),
                   pl_window_chunks(plan, stage.collect)},
                  between,
                  context};
    for (int i = 0; i < thread_count(engine); i++) {
        pl_worker *worker = &engine->workers[i];
        worker->error.status = PULSE_OK;
        worker->fingerprint = worker->selected = worker->in_union = 0;
        memset(worker->seconds, 0, sizeof worker->seconds);
    }
    double start = pl_now();
    pl_pool_run(engine->pool, work.chunks[0].count + work.chunks[1].count + work.chunks[2].count,
                run_job, &work);
    return gather_results(engine, pl_now() - start, seconds, error);
}

static void commit_job(void *context, size_t job, int thread) {
    (void)thread;
    pl_commit_chunk(context, job);
}

double pl_engine_commit(pl_engine *engine) {
    pl_pool_run(engine->pool, engine->plan.chunks, commit_job, engine);
    double squares = 0;
    for (size_t chunk = 0; chunk < engine->plan.chunks; chunk++)
        squares += engine->outcomes[chunk].squares;
    return sqrt(squares);
}
