#include "contenders.h"

#include <math.h>
#include <stdlib.h>

#include "base/bytes.h"
#include "support/data.h"
#include "support/definition.h"
#include "world.h"

arena make_arena(const options *settings, const place *where, pulse_comm *comm) {
    size_t most = settings->max_size / sizeof(float);
    size_t fused = settings->fused ? most : 0;
    const buffers host = {.data = make_workload(most, world_rank(), settings->density),
                          .out = allocate_touched(most, sizeof(float)),
                          .residual = allocate_touched(most, sizeof(float)),
                          .theta = allocate_touched(fused, sizeof(float)),
                          .local = allocate_touched(fused, sizeof(float))};
    return (arena){
        .settings = settings,
        .place = where,
        .comm = comm,
        .host = host,
        .work = {.data = {.theta = where->adopt(host.data.theta, most),
                          .local = where->adopt(host.data.local, fused),
                          .grad = where->adopt(host.data.grad, most)},
                 .out = where->adopt(host.out, most),
                 .residual = where->adopt(host.residual, most),
                 .theta = where->adopt(host.theta, fused),
                 .local = where->adopt(host.local, fused)},
        .scratch = allocate_touched(settings->validate ? most : fused, sizeof(float)),
        .reduce_list = allocate_touched(settings->tensors, sizeof(pulse_allreduce_tensor)),
        .step_list = allocate_touched(settings->tensors, sizeof(pulse_outer_step_tensor))};
}

void free_arena(arena *self) {
    const buffers *b = &self->work;
    float *const all[] = {b->data.theta, b->data.local, b->data.grad, b->out,
                          b->residual,   b->theta,      b->local};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        self->place->disown(all[i]);
    free_workload(&self->host.data);
    free(self->host.out);
    free(self->host.residual);
    free(self->host.theta);
    free(self->host.local);
    free(self->scratch);
    free(self->reduce_list);
    free(self->step_list);
}

/* A model's own size, or one spread evenly over 16 octaves, as from a bias to an embedding. */
static double tensor_weight(const options *settings, size_t tensor, rng *random) {
    return settings->is_model ? (double)model_tensor_count(tensor)
                              : exp2((double)random_below(random, 16000) / 1000);
}

void set_call(arena *self, size_t count, bool lean) {
    size_t tensors = self->settings->tensors;
    const buffers *b = &self->work;
    self->count = count;
    self->lean = lean;
    rng random = {0};
    double total = 0;
    for (size_t t = 0; t < tensors; t++)
        total += tensor_weight(self->settings, t, &random);
    random = (rng){0};
    double so_far = 0;
    for (size_t t = 0, at = 0; t < tensors; t++) {
        so_far += tensor_weight(self->settings, t, &random);
        size_t size = (size_t)llround(so_far / total * (double)count) - at;
        if (self->settings->fused)
            self->step_list[t] = (pulse_outer_step_tensor){
                b->theta + at, b->local + at, b->out + at, residual_at(self, at), size};
        else
            self->reduce_list[t] = (pulse_allreduce_tensor){
                b->data.grad + at, b->out + at, b->data.theta + at, b->residual + at, size};
        at += size;
    }
}

void reset(const arena *self) {
    const buffers *b = &self->work;
    self->place->copy(b->residual, NULL, self->count);
    if (self->settings->fused) {
        self->place->copy(b->theta, b->data.theta, self->count);
        self->place->copy(b->local, b->data.local, self->count);
        self->place->copy(b->out, NULL, self->count);
    }
}

void run_flat(const arena *self) {
    if (self->place->run_flat(self) != PULSE_OK)
        world_abort(pulse_last_error());
}

void run_list(const arena *self) {
    if (self->place->run_list(self) != PULSE_OK)
        world_abort(pulse_last_error());
}

static bool same(float a, float b) {
    return pl_bits(a) == pl_bits(b);
}

static const buffers *fetch_results(const arena *self) {
    self->place->copy(self->host.out, self->work.out, self->count);
    self->place->copy(self->host.residual, self->work.residual, self->count);
    if (self->settings->fused) {
        self->place->copy(self->host.theta, self->work.theta, self->count);
        self->place->copy(self->host.local, self->work.local, self->count);
    }
    return &self->host;
}

static size_t tensor_size(const arena *self, size_t t) {
    if (self->settings->tensors == 0)
        return self->count;
    return self->settings->fused ? self->step_list[t].count : self->reduce_list[t].count;
}

/* Writes what this rank should have sent. */
static void define_all_sent(const arena *self, float *sent) {
    const pulse_config *config = &self->settings->config;
    const float *theta = self->host.data.theta;
    const float *s = self->host.data.grad;
    for (size_t t = 0, first = 0; t < PL_MAX(self->settings->tensors, 1); t++) {
        size_t end = first + tensor_size(self, t);
        define_quanta(theta + first, end - first, config->dither, sent + first);
        for (size_t i = first; i < end; i++)
            sent[i] = config->dither != 0
                          ? define_dithered(s[i], sent[i], world_rank(), i - first)
                          : define_sent(s[i], theta[i], config->mantissa_bits, config->gate_scale);
        first = end;
    }
}

bool results_are_exact(const arena *self) {
    const buffers *b = fetch_results(self);
    float *sums = self->scratch;
    float *own = b->residual; /* what this rank sent, once the residual has been compared */
    bool exact = true;
    define_all_sent(self, sums);
    for (size_t i = 0; i < self->count; i++) {
        exact &= self->lean || same(b->residual[i], b->data.grad[i] - sums[i]);
        own[i] = sums[i] = 0 + sums[i];
    }
    world_sum_in_order(sums, self->count);

    for (size_t i = 0; i < self->count; i++) {
        float out = sums[i];
        if (self->settings->fused) {
            float theta = b->data.theta[i];
            float progress = self->lean ? (theta - own[i]) - b->data.local[i] : 0;
            out = 0;
            define_nesterov(&theta, &out, sums[i] / (float)world_size(), LR, MU);
            exact &= same(b->theta[i], theta) && same(b->local[i], theta - progress);
        }
        exact &= same(b->out[i], out);
    }
    return over_ranks(exact, WORLD_MIN) > 0;
}
