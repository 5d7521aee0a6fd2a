#include "support/overlap.h"

#include <math.h>
#include <stdlib.h>

enum {
    BUFFERS = 4, /* theta, local, momentum and residual, which are adjacent in a trainer */
    CUT = 1001   /* the length of the first tensor */
};

typedef struct fixture {
    pulse_comm *comm;
    overlap_place place;
    trainer blocking; /* takes the same steps with nothing overlapped */
    trainer seen;     /* a copy on the host of the buffers under test */
} fixture;

static void send_all(fixture *self) {
    size_t size = BUFFERS * self->seen.count * sizeof(float);
    self->place.copy(self->place.memory, self->seen.theta, size);
}

static void fetch_all(fixture *self) {
    size_t size = BUFFERS * self->seen.count * sizeof(float);
    self->place.copy(self->seen.theta, self->place.memory, size);
}

/* Lists the buffers as three tensors, of which the second is empty. */
static void list_tensors(float *all, size_t count, bool has_local, pulse_outer_step_tensor *list) {
    for (size_t i = 0, first = 0; i < 3; first += list[i++].count)
        list[i] = (pulse_outer_step_tensor){all + first, has_local ? all + count + first : NULL,
                                            all + 2 * count + first, all + 3 * count + first,
                                            i == 0   ? CUT
                                            : i == 1 ? 0
                                                     : count - CUT};
}

static pulse_round *begin(fixture *self, bool has_local) {
    pulse_outer_step_tensor list[3];
    pulse_round *round = NULL;
    list_tensors(self->place.memory, self->seen.count, has_local, list);
    EXPECT_OK(self->place.begin(list, 3, self->comm, &round));
    return round;
}

static void step_blocking(fixture *self) {
    pulse_outer_step_tensor list[3];
    list_tensors(self->blocking.theta, self->blocking.count, true, list);
    EXPECT_OK(pulse_outer_step_list(list, 3, 0.7F, 0.9F, self->comm));
}

/* Moves the local weights of both trainers, which must be equal. */
static void train(fixture *self) {
    for (size_t i = 0; i < self->seen.count; i++) {
        self->seen.local[i] += 3e-6F * (float)((i + (size_t)pulse_comm_rank(self->comm)) % 7);
        self->blocking.local[i] = self->seen.local[i];
    }
    send_all(self);
}

/* Moves the local weights while a round is open, and leaves how far in seen.grad. */
static void train_meanwhile(fixture *self) {
    trainer *seen = &self->seen;
    size_t size = seen->count * sizeof(float);
    self->place.copy(seen->local, self->place.memory + seen->count, size);
    for (size_t i = 0; i < seen->count; i++) {
        float before = seen->local[i];
        seen->local[i] -= 1e-5F * (float)(i % 5);
        seen->grad[i] = before - seen->local[i];
    }
    self->place.copy(self->place.memory + seen->count, seen->local, size);
}

static bool same_bits(const float *a, const float *b, size_t count) {
    return memcmp((const void *)a, (const void *)b, count * sizeof(float)) == 0;
}

static void expect_blocking_state(fixture *self) {
    fetch_all(self);
    EXPECT(same_bits(self->seen.theta, self->blocking.theta, self->seen.count));
    EXPECT(same_bits(self->seen.momentum, self->blocking.momentum, 2 * self->seen.count));
}

static void expect_progress_kept(fixture *self) {
    train(self);
    pulse_round *round = begin(self, true);
    train_meanwhile(self);
    EXPECT_OK(pulse_round_commit(round));
    step_blocking(self);
    expect_blocking_state(self);
    for (size_t i = 0; i < self->seen.count; i++)
        EXPECT(self->seen.local[i] == self->seen.theta[i] - self->seen.grad[i]);
}

static void expect_local_left_alone(fixture *self) {
    trainer *seen = &self->seen;
    train(self);
    for (size_t i = 0; i < seen->count; i++)
        seen->residual[i] += seen->theta[i] - seen->local[i];
    send_all(self);
    memcpy(seen->grad, seen->local, seen->count * sizeof(float));
    EXPECT_OK(pulse_round_commit(begin(self, false)));
    step_blocking(self);
    expect_blocking_state(self);
    EXPECT(same_bits(seen->local, seen->grad, seen->count));
}

static double unsent(const trainer *t, size_t i) {
    return (double)t->theta[i] - t->local[i] + t->residual[i];
}

/* The round ends with an abort, or because rank 1 has a NaN. */
static void expect_nothing_lost(fixture *self, bool aborts) {
    trainer *seen = &self->seen;
    const trainer *before = &self->blocking;
    bool is_spoilt = !aborts && pulse_comm_rank(self->comm) == 1;
    train(self);
    if (is_spoilt) {
        seen->local[CUT + 5] = NAN;
        send_all(self);
        save_trainer(seen);
    }
    pulse_round *round = begin(self, true);
    if (!is_spoilt)
        train_meanwhile(self);
    if (aborts)
        EXPECT_OK(pulse_round_wait(round));
    else
        EXPECT_STATUS(pulse_round_wait(round), PULSE_ERROR_RANGE, "rank 1: tensors[2].local[5]");
    EXPECT_OK(pulse_round_abort(round));
    fetch_all(self);
    EXPECT(!is_spoilt || is_unchanged(seen));
    EXPECT(same_bits(seen->theta, before->theta, seen->count));
    EXPECT(same_bits(seen->momentum, before->momentum, seen->count));
    for (size_t i = 0; i < seen->count && !is_spoilt; i++) {
        double rounding =
            0x1p-22 * (fabs(unsent(before, i)) + fabsf(before->residual[i]) + fabsf(seen->grad[i]));
        EXPECT(fabs(unsent(seen, i) - (unsent(before, i) + seen->grad[i])) <= rounding);
    }
    memcpy(seen->theta, before->theta, BUFFERS * seen->count * sizeof(float));
}

void expect_overlap_works(pulse_comm *comm, const overlap_place *place, size_t count) {
    int rank = pulse_comm_rank(comm);
    fixture self = {comm, *place, make_trainer(rank, count, DATA_TRAINING),
                    make_trainer(rank, count, DATA_TRAINING)};
    float *own_memory = place->memory ? NULL : allocate(BUFFERS * count, sizeof(float));
    self.place.memory = own_memory ? own_memory : place->memory;
    pulse_config config = PULSE_CONFIG_INIT;
    EXPECT_OK(pulse_comm_get_config(comm, &config));
    for (int dither = 0; dither < 2; dither++) {
        config.dither = (float)dither;
        EXPECT_OK(pulse_comm_set_config(comm, &config));
        expect_progress_kept(&self);
        expect_nothing_lost(&self, true);
        expect_nothing_lost(&self, false);
        expect_local_left_alone(&self);
    }
    free(own_memory);
    free_trainer(&self.blocking);
    free_trainer(&self.seen);
}
