/* One rank's flat buffers, for tests that need to spoil them or see that they are untouched. */
#ifndef TRAINER_H
#define TRAINER_H

#include "support/data.h"
#include "support/expect.h"

typedef struct trainer {
    size_t count;
    float *theta; /* the same on all ranks */
    float *local;
    float *momentum;
    float *residual;
    float *grad; /* theta - local */
    float *out;
    float *saved;
} trainer;

trainer make_trainer(int rank, size_t count, data_kind kind);
void free_trainer(trainer *self);

void save_trainer(trainer *self);
/* Whether all buffers have the bits that they had when made, or last saved. */
bool is_unchanged(const trainer *self);
bool trainers_equal(const trainer *a, const trainer *b);

pulse_status trainer_allreduce(trainer *self, pulse_comm *comm);
pulse_status trainer_step(trainer *self, pulse_comm *comm);
pulse_status trainer_begin(trainer *self, pulse_comm *comm, pulse_round **round);

/* Collective: a round must give exact results on this communicator. */
void expect_next_round_works(pulse_comm *comm);

pulse_stats stats_of(const pulse_comm *comm);

#endif
