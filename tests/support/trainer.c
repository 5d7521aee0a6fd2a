#include "support/trainer.h"

#include <stdlib.h>
#include <string.h>

#include "support/trial.h"

enum {
    ARRAYS = 6
};

static size_t all_bytes(const trainer *self) {
    return ARRAYS * self->count * sizeof(float);
}

trainer make_trainer(int rank, size_t count, data_kind kind) {
    float *all = allocate(ARRAYS * count, sizeof *all);
    trainer self = {count,           all,
                    all + count,     all + 2 * count,
                    all + 3 * count, all + 4 * count,
                    all + 5 * count, allocate(ARRAYS * count, sizeof *all)};
    rng shared = {7};
    rng own = {1000 + (uint64_t)rank};
    for (size_t i = 0; i < count; i++) {
        self.theta[i] = random_weight(&shared, kind);
        self.local[i] = random_local(&own, kind, self.theta[i]);
        self.grad[i] = self.theta[i] - self.local[i];
        self.out[i] = 42;
    }
    save_trainer(&self);
    return self;
}

void free_trainer(trainer *self) {
    free(self->theta);
    free(self->saved);
}

void save_trainer(trainer *self) {
    memcpy(self->saved, self->theta, all_bytes(self));
}

bool is_unchanged(const trainer *self) {
    return memcmp((const void *)self->saved, (const void *)self->theta, all_bytes(self)) == 0;
}

bool trainers_equal(const trainer *a, const trainer *b) {
    return memcmp((const void *)a->theta, (const void *)b->theta, all_bytes(a)) == 0;
}

pulse_status trainer_allreduce(trainer *self, pulse_comm *comm) {
    return pulse_allreduce(self->grad, self->out, self->theta, self->residual, self->count,
                           PULSE_MEAN, comm);
}

pulse_status trainer_step(trainer *self, pulse_comm *comm) {
    return pulse_outer_step(self->theta, self->local, self->momentum, self->residual, self->count,
                            0.7F, 0.9F, comm);
}

pulse_status trainer_begin(trainer *self, pulse_comm *comm, pulse_round **round) {
    const pulse_outer_step_tensor tensor = {self->theta, self->local, self->momentum,
                                            self->residual, self->count};
    return pulse_outer_step_begin(&tensor, 1, 0.7F, 0.9F, comm, round);
}

void expect_next_round_works(pulse_comm *comm) {
    pulse_config config = PULSE_CONFIG_INIT;
    EXPECT_OK(pulse_comm_get_config(comm, &config));
    trial plan = plain_trial(1000);
    plan.rounds = 1;
    run_trial(comm, &plan);
    EXPECT_OK(pulse_comm_set_config(comm, &config));
}

pulse_stats stats_of(const pulse_comm *comm) {
    pulse_stats stats = PULSE_STATS_INIT;
    EXPECT_OK(pulse_comm_get_stats(comm, &stats));
    return stats;
}
