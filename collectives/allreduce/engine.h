/* A round's work on elements, in host memory: all that happens between its messages.
 *
 * Packets are decoded as they arrive, and only masks and sums are kept. So what is held does not
 * grow with the number of ranks, and commit has nothing left that could fail. */
#ifndef PL_ENGINE_H
#define PL_ENGINE_H

#include "allreduce/call.h"
#include "allreduce/plan.h"
#include "base/pool.h"
#include "codec/codec.h"

enum {
    PL_KEPT_WINDOWS = 4 /* a window is added up at most three stages after it was selected */
};

/* One step of the pipeline. A window number that does not exist means no such work. */
typedef struct pl_stage {
    size_t select;  /* gate this window, and encode its entries */
    size_t add_up;  /* add up this rank's share of this window; an owner encodes the sums */
    size_t collect; /* decode the other owners' sums of this window */
} pl_stage;

/* The packets that go into and come out of a stage. Each array starts at its range's first chunk.
 */
typedef struct pl_packets {
    pl_span *entries_in;  /* to add up: each chunk of the share has one for each rank */
    pl_span *sums_in;     /* to collect: one for each chunk of the window */
    pl_span *entries_out; /* selected: one for each chunk of the window */
    pl_span *sums_out;    /* added up: one for each chunk of the share */
    uint64_t fingerprint; /* of theta in the window selected */
    uint64_t selected;    /* entries in the window selected */
    uint64_t in_union;    /* entries that any rank has in the share added up */
} pl_packets;

typedef enum pl_phase {
    PL_SELECT,
    PL_ENCODE,
    PL_DECODE,
    PL_TRANSPORT,
    PL_PHASES
} pl_phase;

/* What commit needs of a chunk. */
typedef struct pl_outcome {
    uint64_t *own;
    pl_sparse sums;
    double squares;
} pl_outcome;

/* One thread's scratch, and its part of a stage's results. */
typedef struct pl_worker {
    _Alignas(64) pl_codec codec;
    pl_buffer sparse; /* a chunk's worth of values, and two masks */
    pl_buffer dense;
    pl_buffer runs;
    pl_error error;
    size_t failed_job;
    uint64_t fingerprint;
    uint64_t selected;
    uint64_t in_union;
    double clock;
    double seconds[PL_PHASES];
} pl_worker;

typedef struct pl_engine {
    const pl_kernels *kernels;
    pl_workspace *workspace;
    pl_pool *pool;
    pl_worker *workers;

    /* The round. */
    const pl_tensors *tensors;
    pl_plan plan;
    pl_rule rule;
    pulse_codec level;
    pl_packets packets;
    pl_outcome *outcomes; /* for each chunk */

    /* Memory that rounds reuse. */
    pl_arena arena;   /* what outcomes point to */
    pl_buffer tables; /* outcomes, and the arrays of packets */
    pl_buffer slots;  /* pl_buffers: the packets of one stage, and own values until added up */
    size_t slot_count;
} pl_engine;

void pl_engine_init(pl_engine *engine, const pl_kernels *kernels, pl_workspace *workspace);
/* On failure, which is lack of memory, the old threads stay. */
bool pl_engine_set_threads(pl_engine *engine, int threads);
/* Frees what rounds reuse. */
void pl_engine_release(pl_engine *engine);
void pl_engine_destroy(pl_engine *engine);

bool pl_engine_begin(pl_engine *engine, const pl_tensors *tensors, const pl_plan *plan,
                     const pl_rule *rule, pulse_codec level, pl_error *error);

/* Runs a stage on engine->packets, and only reads the caller's buffers. The calling thread runs
 * `between` between its chunks. The time taken is added to `seconds`, by phase. */
bool pl_engine_run(pl_engine *engine, pl_stage stage, void (*between)(void *), void *context,
                   double *seconds, pl_error *error);

/* Writes the results, and returns the norm of the new residual. */
double pl_engine_commit(pl_engine *engine);

#endif
