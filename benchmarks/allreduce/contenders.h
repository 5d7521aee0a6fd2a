/* The calls that are timed, and the buffers that they share. */
#ifndef BENCH_CONTENDERS_H
#define BENCH_CONTENDERS_H

#include "options.h"
#include "workload.h"

#define LR 0.7F
#define MU 0.9F

typedef struct buffers {
    workload data;
    float *out; /* or momentum */
    float *residual;
    float *theta; /* the fused step's own copies */
    float *local;
} buffers;

typedef struct arena {
    const options *settings;
    const struct place *place;
    pulse_comm *comm;
    size_t count; /* of the size being timed */
    bool lean;    /* the calls are given no residual */
    buffers host;
    buffers work;   /* what the calls are given: the same, or copies on a GPU */
    float *scratch; /* the dense step's gradient */
    pulse_allreduce_tensor *reduce_list;
    pulse_outer_step_tensor *step_list;
} arena;

/* Where the buffers lie: on the host, or on a GPU. A failure in these functions ends the job. */
typedef struct place {
    const char *baseline; /* the dense call, and what the fused step is set against */
    const char *fused_baseline;
    pulse_status (*connect)(const pulse_config *config, pulse_comm **comm);
    void (*disconnect)(pulse_comm *comm);
    /* Gives a buffer with the same floats. */
    float *(*adopt)(float *host, size_t count);
    void (*disown)(float *work);
    /* From NULL, it writes zeros. */
    void (*copy)(float *to, const float *from, size_t count);
    void (*run_dense)(const arena *self);
    pulse_status (*run_flat)(const arena *self);
    pulse_status (*run_list)(const arena *self);
    /* Collective, or NULL. Times each kernel of a round, and prints that if `speaks`. */
    void (*time_kernels)(const arena *self, bool speaks);
} place;

extern const place on_host;
extern const place *const on_gpu; /* NULL in a build without CUDA */

arena make_arena(const options *settings, const place *where, pulse_comm *comm);
void free_arena(arena *self);
/* Sets what the next calls are given. */
void set_call(arena *self, size_t count, bool lean);

static inline float *residual_at(const arena *self, size_t element) {
    return self->lean ? NULL : self->work.residual + element;
}

/* Puts back the inputs and zeroes the residual, so that every call does the same work. */
void reset(const arena *self);

/* Collective. The library's errors end the job. */
void run_flat(const arena *self);
void run_list(const arena *self);

/* Collective. Whether the last call of ours left the definition's bits on every rank. */
bool results_are_exact(const arena *self);

#endif
