#include "contenders.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/bytes.h"
#include "support/data.h"
#include "support/definition.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx512f", "fma", "default")))
#else
#define VECTORISED
#endif

static const float LR = 0.7F;
static const float MU = 0.9F;

arena make_arena(const options *settings, pulse_comm *comm) {
    size_t most = settings->max_size / sizeof(float);
    size_t fused = settings->fused ? most : 0;
    return (arena){
        .settings = settings,
        .comm = comm,
        .data = make_workload(most, pulse_comm_rank(comm), settings->density),
        .out = allocate_touched(most, sizeof(float)),
        .residual = allocate_touched(most, sizeof(float)),
        .theta = allocate_touched(fused, sizeof(float)),
        .local = allocate_touched(fused, sizeof(float)),
        .scratch = allocate_touched(settings->validate ? most : fused, sizeof(float)),
        .reduce_list = allocate_touched(settings->tensors, sizeof(pulse_allreduce_tensor)),
        .step_list = allocate_touched(settings->tensors, sizeof(pulse_outer_step_tensor))};
}

void free_arena(arena *self) {
    free_workload(&self->data);
    free(self->out);
    free(self->residual);
    free(self->theta);
    free(self->local);
    free(self->scratch);
    free(self->reduce_list);
    free(self->step_list);
}

/* Spread evenly over 16 octaves, as from a bias to an embedding. */
static double tensor_weight(rng *random) {
    return exp2((double)random_below(random, 16000) / 1000);
}

void set_count(arena *self, size_t count) {
    size_t tensors = self->settings->tensors;
    self->count = count;
    rng random = {0};
    double total = 0;
    for (size_t t = 0; t < tensors; t++)
        total += tensor_weight(&random);
    random = (rng){0};
    double so_far = 0;
    for (size_t t = 0, at = 0; t < tensors; t++) {
        so_far += tensor_weight(&random);
        size_t size = (size_t)(so_far / total * (double)count) - at;
        if (self->settings->fused)
            self->step_list[t] = (pulse_outer_step_tensor){
                self->theta + at, self->local + at, self->out + at, self->residual + at, size};
        else
            self->reduce_list[t] =
                (pulse_allreduce_tensor){self->data.grad + at, self->out + at,
                                         self->data.theta + at, self->residual + at, size};
        at += size;
    }
}

void reset(const arena *self) {
    size_t bytes = self->count * sizeof(float);
    memset(self->residual, 0, bytes);
    if (self->settings->fused) {
        memcpy(self->theta, self->data.theta, bytes);
        memcpy(self->local, self->data.local, bytes);
        memset(self->out, 0, bytes);
    }
}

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

void run_dense(const arena *self) {
    int count = (int)self->count;
    if (!self->settings->fused) {
        MPI_Allreduce(self->data.grad, self->out, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        return;
    }
    subtract(self->scratch, self->theta, self->local, self->count);
    MPI_Allreduce(MPI_IN_PLACE, self->scratch, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    nesterov(self->theta, self->local, self->out, self->scratch, self->count,
             1.0F / (float)pulse_comm_size(self->comm));
}

static void check(pulse_status status) {
    if (status == PULSE_OK)
        return;
    fprintf(stderr, "pulseloco-bench: %s\n", pulse_last_error());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

void run_flat(const arena *self) {
    check(self->settings->fused
              ? pulse_outer_step(self->theta, self->local, self->out, self->residual, self->count,
                                 LR, MU, self->comm)
              : pulse_allreduce(self->data.grad, self->out, self->data.theta, self->residual,
                                self->count, PULSE_SUM, self->comm));
}

void run_list(const arena *self) {
    size_t tensors = self->settings->tensors;
    check(self->settings->fused
              ? pulse_outer_step_list(self->step_list, tensors, LR, MU, self->comm)
              : pulse_allreduce_list(self->reduce_list, tensors, PULSE_SUM, self->comm));
}

static bool same(float a, float b) {
    return pl_bits(a) == pl_bits(b);
}

/* The sums pass from rank to rank, since MPI_Allreduce adds in an order of its own. */
bool results_are_exact(const arena *self) {
    const pulse_config *config = &self->settings->config;
    int rank = pulse_comm_rank(self->comm);
    int ranks = pulse_comm_size(self->comm);
    int count = (int)self->count;
    float *sums = memset(self->scratch, 0, self->count * sizeof *sums);
    int exact = 1;
    if (rank > 0)
        MPI_Recv(sums, count, MPI_FLOAT, rank - 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    for (int i = 0; i < count; i++) {
        float s = self->data.grad[i];
        float sent = define_sent(s, self->data.theta[i], config->mantissa_bits, config->gate_scale);
        exact &= same(self->residual[i], s - sent);
        sums[i] += sent;
    }
    if (rank + 1 < ranks)
        MPI_Send(sums, count, MPI_FLOAT, rank + 1, 0, MPI_COMM_WORLD);
    MPI_Bcast(sums, count, MPI_FLOAT, ranks - 1, MPI_COMM_WORLD);

    for (int i = 0; i < count; i++) {
        float out = sums[i];
        if (self->settings->fused) {
            float theta = self->data.theta[i];
            out = 0;
            define_nesterov(&theta, &out, sums[i] / (float)ranks, LR, MU);
            exact &= same(self->theta[i], theta) && same(self->local[i], theta);
        }
        exact &= same(self->out[i], out);
    }
    MPI_Allreduce(MPI_IN_PLACE, &exact, 1, MPI_INT, MPI_LAND, MPI_COMM_WORLD);
    return exact;
}
