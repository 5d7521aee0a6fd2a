/* How many times data must cross the network, one crossing after another, on a simulated clock. A
 * round trip is two crossings. */
#include <criterion/criterion.h>

#include "allreduce/state.h"
#include "support/gathering.h"
#include "support/team.h"
#include "support/trainer.h"
#include "support/weights.h"

typedef struct journey {
    size_t count;
    pulse_algorithm algorithm; /* PULSE_ALGORITHM_AUTO for a broadcast */
    bool is_stale;             /* in a broadcast, rank 1 needs an anchor */
    size_t crossings;
    double reported_trips;
} journey;

static size_t start_clock(member *self) {
    team_barrier(self);
    size_t ticks = simulated_ticks(self->network);
    use_simulated_clock(self->network, self->rank, self->comm);
    team_barrier(self);
    return ticks;
}

static void stop_clock(member *self, size_t start) {
    use_simulated_clock(self->network, self->rank, NULL);
    team_barrier(self);
    if (self->rank == 0)
        ((journey *)self->context)->crossings = simulated_ticks(self->network) - start;
}

static void time_round(member *self) {
    journey *plan = self->context;
    pulse_config config = PULSE_CONFIG_INIT;
    config.algorithm = plan->algorithm;
    config.threads = 1;
    EXPECT_OK(pulse_comm_set_config(self->comm, &config));
    /* The smaller round then has 5 windows, and the larger one 49. */
    self->comm->allreduce->pipeline.limits = (pl_limits){16, 4, 4, 4, 32, 1 << 22};
    trainer t = make_trainer(self->rank, plan->count, DATA_TRAINING);
    size_t start = start_clock(self);
    EXPECT_OK(trainer_step(&t, self->comm));
    stop_clock(self, start);
    if (self->rank == 0)
        plan->reported_trips = stats_of(self->comm).round_trips;
    free_trainer(&t);
}

static void time_broadcast(member *self) {
    const journey *plan = self->context;
    pulse_sync *sync;
    EXPECT_OK(pulse_sync_create(1, &sync));
    weights base = model_weights((size_t[]){plan->count, 0});
    weights next = copy_weights(&base);
    train_weights(&next, 1, 0.2);
    pulse_patch *patch = diff_weights(sync, &base, &next);
    ((uint8_t *)base.tensors->data)[0] ^= plan->is_stale && self->rank == 1;
    const weights *own = self->rank == 0 ? &next : &base;
    size_t start = start_clock(self);
    EXPECT_OK(pulse_sync_broadcast(sync, patch, own->tensors, own->count, 0, self->comm, NULL));
    stop_clock(self, start);
    EXPECT(same_weights(own, &next));
    pulse_patch_destroy(patch);
    pulse_sync_destroy(sync);
    free_weights(&base);
    free_weights(&next);
}

static void time_bytes(member *self) {
    journey *plan = self->context;
    size_t start = start_clock(self);
    EXPECT_OK(gather_and_check(self->comm, 3, plan->count));
    stop_clock(self, start);
    if (self->rank == 1)
        plan->reported_trips = stats_of(self->comm).round_trips;
}

/* Checks two sizes ten times apart, on streams and on both kinds of exchange. */
static void expect_crossings(int ranks, journey plan, size_t on_streams, size_t on_exchanges) {
    bool is_round = plan.algorithm != PULSE_ALGORITHM_AUTO;
    for (int size = 0; size < 2; size++, plan.count *= 10) {
        for (transport_kind kind = 0; kind <= STREAMS; kind++) {
            cr_assert(run_team((team){.ranks = ranks,
                                      .body = is_round ? time_round : time_broadcast,
                                      .context = &plan,
                                      .transport = kind}));
            /* On a machine that stalls for seconds, a rank may start an exchange early. */
            cr_assert(kind == STREAMS ? plan.crossings == on_streams
                                      : plan.crossings - on_exchanges <= 2,
                      "%zu crossings for %zu elements, on transport kind %d", plan.crossings,
                      plan.count, kind);
            cr_assert(!is_round || 2 * plan.reported_trips == (double)plan.crossings);
        }
    }
}

Test(trips, all_gather_takes_one) {
    expect_crossings(2, (journey){20000, PULSE_ALGORITHM_ALLGATHER}, 2, 3);
    expect_crossings(4, (journey){20000, PULSE_ALGORITHM_ALLGATHER}, 2, 3);
}

/* The larger size is past a pair's share of the budget of bytes in flight. */
Test(trips, gathering_bytes_takes_one_whatever_their_size) {
    for (size_t size = 140 << 10; size <= 140 << 20; size <<= 10) {
        journey plan = {size};
        cr_assert(run_team(
            (team){.ranks = 2, .body = time_bytes, .context = &plan, .transport = STREAMS}));
        cr_assert(plan.crossings == 2 && plan.reported_trips == 1, "%zu crossings", plan.crossings);
    }
}

Test(trips, split_takes_one_and_a_half) {
    expect_crossings(4, (journey){20000, PULSE_ALGORITHM_SPLIT}, 3, 5);
}

Test(trips, a_broadcast_takes_one_and_a_half_and_an_anchor_one_more) {
    expect_crossings(4, (journey){400000}, 3, 5);
    expect_crossings(4, (journey){100000, .is_stale = true}, 5, 8);
}
