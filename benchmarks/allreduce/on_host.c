#include <math.h>
#include <string.h>

#include "contenders.h"
#include "world.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx512f", "fma", "default")))
#else
#define VECTORISED
#endif

VECTORISED static void subtract(float *restrict grad, const float *restrict theta,
                                const float *restrict local, size_t count) {
    for (size_t i = 0; i < count; i++)
        grad[i] = theta[i] - local[i];
}

VECTORISED static void nesterov(float *restrict theta, float *restrict local,
                                float *restrict momentum, const float *restrict sum, size_t count,
                                float scale) {
    for (size_t i = 0; i < count; i++) {
        float g = sum[i] * scale;
        momentum[i] = MU * momentum[i] + g;
        local[i] = theta[i] = fmaf(-LR, fmaf(MU, momentum[i], g), theta[i]);
    }
}

static void run_dense(const arena *self) {
    const buffers *b = &self->work;
    if (!self->settings->fused) {
        world_sum(b->data.grad, b->out, self->count);
        return;
    }
    subtract(self->scratch, b->theta, b->local, self->count);
    world_sum(self->scratch, self->scratch, self->count);
    nesterov(b->theta, b->local, b->out, self->scratch, self->count, 1.0F / (float)world_size());
}

static pulse_status call_flat(const arena *self) {
    const buffers *b = &self->work;
    return self->settings->fused
               ? pulse_outer_step(b->theta, b->local, b->out, residual_at(self, 0), self->count, LR,
                                  MU, self->comm)
               : pulse_allreduce(b->data.grad, b->out, b->data.theta, b->residual, self->count,
                                 PULSE_SUM, self->comm);
}

static pulse_status call_list(const arena *self) {
    size_t tensors = self->settings->tensors;
    return self->settings->fused
               ? pulse_outer_step_list(self->step_list, tensors, LR, MU, self->comm)
               : pulse_allreduce_list(self->reduce_list, tensors, PULSE_SUM, self->comm);
}

static float *adopt(float *host, size_t count) {
    (void)count;
    return host;
}

static void disown(float *work) {
    (void)work;
}

static void copy(float *to, const float *from, size_t count) {
    if (!from)
        memset(to, 0, count * sizeof *to);
    else if (to != from)
        memcpy(to, from, count * sizeof *to);
}

const place on_host = {.baseline = "MPI_Allreduce",
                       .fused_baseline = "subtract + MPI_Allreduce + Nesterov",
                       .connect = world_connect,
                       .disconnect = pulse_comm_destroy,
                       .adopt = adopt,
                       .disown = disown,
                       .copy = copy,
                       .run_dense = run_dense,
                       .run_flat = call_flat,
                       .run_list = call_list};
