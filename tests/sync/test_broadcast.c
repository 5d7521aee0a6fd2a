#include <criterion/criterion.h>
#include <stdatomic.h>
#include <string.h>

#include "support/team.h"
#include "support/trainer.h"
#include "support/weights.h"

typedef struct scene {
    size_t count;
    const char *roles; /* for each rank: b has the base, s is stale, n is up to date */
    int root;
    bool no_patch;
    bool damaged;
    size_t damaged_message; /* from rank 1 to rank 2 */
    atomic_int failures;
} scene;

typedef struct player {
    pulse_sync *sync;
    weights base;
    weights next;
    weights own;
    pulse_patch *patch;
    pulse_sync_report report;
} player;

static player make_player(const member *self) {
    const scene *plan = self->context;
    player p = {.base = model_weights((size_t[]){plan->count, 100, 0}),
                .report = PULSE_SYNC_REPORT_INIT};
    EXPECT_OK(pulse_sync_create(1, &p.sync));
    p.next = copy_weights(&p.base);
    train_weights(&p.next, 1, 0.02);
    char role = plan->roles[self->rank];
    p.own = copy_weights(role == 'n' ? &p.next : &p.base);
    ((uint8_t *)p.own.tensors->data)[0] ^= (uint8_t)(role == 's');
    if (self->rank == plan->root && !plan->no_patch)
        p.patch = diff_weights(p.sync, &p.base, &p.next);
    return p;
}

static void free_player(player *p) {
    pulse_patch_destroy(p->patch);
    pulse_sync_destroy(p->sync);
    free_weights(&p->base);
    free_weights(&p->next);
    free_weights(&p->own);
}

static pulse_status play(player *p, const member *self, int root) {
    return pulse_sync_broadcast(p->sync, p->patch, p->own.tensors, p->own.count, root, self->comm,
                                &p->report);
}

static void catch_up(member *self) {
    const scene *plan = self->context;
    player p = make_player(self);
    size_t sent = *self->bytes_sent;
    size_t received = *self->bytes_received;
    EXPECT_OK(play(&p, self, plan->root));
    EXPECT(same_weights(&p.own, &p.next));
    EXPECT(p.report.step == (plan->no_patch ? PULSE_ANY_STEP : 101));
    char role = plan->roles[self->rank];
    bool needs_anchor = role == 's' || (role == 'b' && plan->no_patch);
    size_t framing = 2000 * (size_t)self->ranks;
    if (self->rank == plan->root) {
        EXPECT(*self->bytes_sent - sent < p.report.bytes + framing);
    } else {
        EXPECT(p.report.anchors == needs_anchor &&
               p.report.patches == (role == 'b' && !needs_anchor));
        EXPECT(needs_anchor || *self->bytes_received - received < plan->count / 20 + framing);
    }
    free_player(&p);
    expect_next_round_works(self->comm);
}

Test(broadcast, each_rank_gets_what_it_needs) {
    scene scenes[] = {{50000, "n", 0},     {50000, "bn", 1},        {50000, "nbbb", 0},
                      {50000, "sbnsn", 2}, {50000, "nbn", 0, true}, {50000, "nn", 1, true},
                      {7000000, "nsbs", 0}};
    for (size_t i = 0; i < sizeof scenes / sizeof *scenes; i++)
        cr_assert(run_on_each_transport((team){.ranks = (int)strlen(scenes[i].roles),
                                               .body = catch_up,
                                               .context = &scenes[i],
                                               .small_windows = i % 2}));
}

static void go_wrong(member *self) {
    player p = make_player(self);
    weights before = copy_weights(&p.own);
    EXPECT_STATUS(play(&p, self, self->rank == 2 ? 1 : 0), PULSE_ERROR_MISMATCH,
                  "the root differs");
    EXPECT_STATUS(play(&p, self, self->rank == 2 ? 3 : 0), PULSE_ERROR_ARGUMENT,
                  "rank 2: root is 3");
    trainer t = make_trainer(self->rank, 100, DATA_TRAINING);
    EXPECT_STATUS(self->rank == 1 ? trainer_step(&t, self->comm) : play(&p, self, 0),
                  PULSE_ERROR_MISMATCH, "rank 1 has a round, and rank 0 has a broadcast");
    free_trainer(&t);

    p.own.tensors[1].count -= self->rank == 2;
    EXPECT_STATUS(play(&p, self, 0), PULSE_ERROR_MISMATCH,
                  "rank 2: tensor \"0.q\" has 100 elements");
    p.own.tensors[1].count += self->rank == 2;
    ((uint8_t *)p.own.tensors->data)[9] ^= (uint8_t)(self->rank == 0);
    EXPECT_STATUS(play(&p, self, 0), PULSE_ERROR_MISMATCH, "not its patch's result");
    ((uint8_t *)p.own.tensors->data)[9] ^= (uint8_t)(self->rank == 0);
    EXPECT(same_weights(&p.own, &before));
    EXPECT_OK(play(&p, self, 0));
    EXPECT(same_weights(&p.own, &p.next));
    free_weights(&before);
    free_player(&p);
}

Test(broadcast, one_ranks_failure_stops_all_with_nothing_written) {
    cr_assert(run_on_each_transport(
        (team){.ranks = 3, .body = go_wrong, .context = &(scene){5000, "nbs", 0}}));
}

static bool flip_last_byte(void *context, transit *passing) {
    scene *plan = context;
    if (passing->from == 1 && passing->to == 2 && passing->number == plan->damaged_message) {
        passing->data[passing->size - 1] ^= 1;
        plan->damaged = true;
    }
    return true;
}

static void retry(member *self) {
    scene *plan = self->context;
    player p = make_player(self);
    weights before = copy_weights(&p.own);
    pulse_status status = play(&p, self, 0);
    if (status != PULSE_OK) {
        plan->failures++;
        EXPECT_STATUS(status, PULSE_ERROR_CORRUPT, "damaged");
        EXPECT(same_weights(&p.own, &before));
        EXPECT_OK(play(&p, self, 0));
    }
    EXPECT(same_weights(&p.own, &p.next));
    free_weights(&before);
    free_player(&p);
}

static void damage_each_message(transport_kind transport) {
    size_t number = 2;
    for (int unnoticed = 0;; number++) {
        scene plan = {5000, "nssb", 0, .damaged_message = number};
        cr_assert(run_team((team){.ranks = 4,
                                  .body = retry,
                                  .context = &plan,
                                  .transport = transport,
                                  .tamper = flip_last_byte}));
        if (!plan.damaged)
            break;
        unnoticed += plan.failures == 0; /* as the votes on the patch and the anchor may be */
        cr_assert(plan.failures % 4 == 0 && unnoticed <= 2);
    }
    cr_assert_gt(number, 7);
}

Test(broadcast, damage_to_any_message_fails_all_ranks_or_none) {
    damage_each_message(POLLED_EXCHANGES);
    damage_each_message(STREAMS);
}
