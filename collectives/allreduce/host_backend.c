/* Divides each stage's chunks among the threads. host_chunk.c has the work on a single chunk. */
#include "allreduce/host_backend.h"

#include <stdlib.h>

#include "allreduce/host_chunk.h"
#include "base/clock.h"
#include "kernels/sampling.h"

enum {
    MIN_SLAB = 4096,
    MAX_SLAB = 2 << 20
};

typedef struct host_backend {
    pl_backend base;
    pl_workers *workers;
    pl_host_round round;
    bool has_begun;

    /* The memory behind `round`. */
    pl_buffer results;
    pl_arena arena;
    pl_buffer slots;
    size_t slot_count;
} host_backend;

static void release_slots(host_backend *self) {
    for (size_t i = 0; i < self->slot_count; i++)
        pl_buffer_release((pl_buffer *)self->slots.data + i, self->round.in_flight);
    pl_buffer_release(&self->slots, self->round.in_flight);
    self->slot_count = 0;
}

static void release(pl_backend *base) {
    host_backend *self = (host_backend *)base;
    pl_buffer_release(&self->results, self->round.workspace);
    pl_arena_release(&self->arena, self->round.workspace);
}

static void destroy(pl_backend *base) {
    host_backend *self = (host_backend *)base;
    release(base);
    pl_arena_destroy(&self->arena, self->round.workspace);
    free(self);
}

static bool make_slots(host_backend *self, pl_error *error) {
    size_t count = self->round.spec->plan.window_chunks * PL_CHUNK_SLOTS;
    if (!pl_buffer_reserve(&self->slots, count * sizeof(pl_buffer), self->round.in_flight, error))
        return false;
    self->round.slots = memset(self->slots.data, 0, count * sizeof(pl_buffer));
    self->slot_count = count;
    return true;
}

static bool accept(pl_backend *base, const pl_round_spec *round, void *stream, pl_error *error) {
    (void)stream;
    (void)error;
    ((host_backend *)base)->round.spec = round;
    return true;
}

static bool sample_momentum(pl_backend *base, uint64_t *fingerprint, pl_error *error) {
    (void)error;
    const pl_tensors *tensors = &((host_backend *)base)->round.spec->tensors;
    uint64_t sum = 0;
    for (const pl_tensor *t = tensors->items; t < tensors->items + tensors->count; t++)
        for (size_t run = 0; run < t->count; run += pl_sample_stride(t->count))
            for (size_t i = run; i < PL_MIN(run + PL_SAMPLE_RUN, t->count); i++)
                sum += pl_sample_hash(t->first + i, pl_bits(pl_element(t->arrays.output, i)));
    *fingerprint = sum;
    return true;
}

static bool begin(pl_backend *base, pl_error *error) {
    host_backend *self = (host_backend *)base;
    const pl_round_spec *spec = self->round.spec;
    pl_arena_reset(&self->arena, PL_MAX(PL_MIN(spec->tensors.elements, MAX_SLAB), MIN_SLAB));
    size_t size = spec->plan.chunks * sizeof(pl_chunk_result);
    if (!pl_buffer_reserve(&self->results, size, self->round.workspace, error))
        return false;
    self->round.results = memset(self->results.data, 0, size);
    self->has_begun = true;
    return make_slots(self, error);
}

/* Frees the packets, and the values of any chunks that a failure kept from being added up. */
static void end(pl_backend *base) {
    host_backend *self = (host_backend *)base;
    for (size_t chunk = 0; self->has_begun && chunk < self->round.spec->plan.chunks; chunk++)
        pl_buffer_release(&self->round.results[chunk].own_values, self->round.in_flight);
    self->has_begun = false;
    release_slots(self);
}

/* A stage's chunks to add up, to select and to collect. Jobs are numbered through them in that
 * order, so that the longest jobs start first. */
typedef struct stage_jobs {
    const pl_host_round *round;
    pl_range chunks[3];
} stage_jobs;

static bool run_chunk(void *context, pl_worker *worker, size_t job) {
    static bool (*const tasks[])(const pl_host_round *, pl_worker *,
                                 size_t) = {pl_add_up_chunk, pl_select_chunk, pl_collect_chunk};
    const stage_jobs *jobs = context;
    size_t list = 0;
    while (list < 2 && job >= jobs->chunks[list].count)
        job -= jobs->chunks[list++].count;
    return tasks[list](jobs->round, worker, jobs->chunks[list].first + job);
}

static void gather_results(const pl_workers *workers, double elapsed, pl_packets *packets,
                           double *seconds) {
    packets->fingerprint = packets->selected = packets->in_union = 0;
    double phases[PL_PHASES] = {0};
    double busy = 0;
    for (int i = 0; i < workers->count; i++) {
        const pl_worker *worker = &workers->all[i];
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
}

static bool run(pl_backend *base, pl_stage stage, pl_packets *packets, double *seconds,
                pl_error *error) {
    host_backend *self = (host_backend *)base;
    const pl_plan *plan = &self->round.spec->plan;
    self->round.packets = packets;
    self->round.effort = stage.effort;
    stage_jobs jobs = {&self->round,
                       {pl_shard(plan, stage.add_up, plan->rank),
                        pl_window_chunks(plan, stage.select),
                        pl_window_chunks(plan, stage.collect)}};
    size_t count = jobs.chunks[0].count + jobs.chunks[1].count + jobs.chunks[2].count;
    double start = pl_now();
    bool done = pl_share_jobs(self->workers, count, run_chunk, &jobs, error);
    gather_results(self->workers, pl_now() - start, packets, seconds);
    return done;
}

static void commit_job(void *context, size_t job, int thread) {
    (void)thread;
    pl_commit_chunk(context, job);
}

static bool commit(pl_backend *base, double *squares, pl_error *error) {
    (void)error;
    host_backend *self = (host_backend *)base;
    size_t chunks = self->round.spec->plan.chunks;
    pl_pool_run(self->workers->comm->pool, chunks, commit_job, &self->round);
    for (size_t chunk = 0; chunk < chunks; chunk++)
        *squares += self->round.results[chunk].squares;
    return true;
}

pl_backend *pl_make_host_backend(pl_workers *workers, pl_workspace *workspace) {
    host_backend *self = malloc(sizeof *self);
    if (!self)
        return NULL;
    *self = (host_backend){.base = {.accept = accept,
                                    .sample_momentum = sample_momentum,
                                    .begin = begin,
                                    .run = run,
                                    .end = end,
                                    .commit = commit,
                                    .release = release,
                                    .destroy = destroy},
                           .workers = workers,
                           .round = {.workspace = workspace,
                                     .in_flight = &workers->comm->in_flight,
                                     .arena = &self->arena}};
    pl_arena_init(&self->arena);
    return &self->base;
}
