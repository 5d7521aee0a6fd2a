/* The calls that are timed, and the buffers that they share. */
#ifndef BENCH_CONTENDERS_H
#define BENCH_CONTENDERS_H

#include "options.h"
#include "pulseloco_mpi.h"
#include "workload.h"

typedef struct arena {
    const options *settings;
    pulse_comm *comm;
    size_t count; /* of the size being timed */
    workload data;
    float *out; /* or momentum */
    float *residual;
    float *theta; /* the fused step's own copies, and the dense step's gradient */
    float *local;
    float *scratch;
    pulse_allreduce_tensor *reduce_list;
    pulse_outer_step_tensor *step_list;
} arena;

arena make_arena(const options *settings, pulse_comm *comm);
void free_arena(arena *self);
void set_count(arena *self, size_t count);

/* Puts back the inputs and zeroes the residual, so that every call does the same work. */
void reset(const arena *self);

/* Collective. The library's errors end the job. */
void run_dense(const arena *self);
void run_flat(const arena *self);
void run_list(const arena *self);

/* Collective. Whether the last call of ours left the definition's bits on every rank. */
bool results_are_exact(const arena *self);

#endif
