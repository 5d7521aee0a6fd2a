/* All that a site has done, and that no round has taken, is (theta - local) + residual. */
#include <criterion/criterion.h>

#include "update/site.h"

enum {
    SITES = 3
};

typedef enum fate {
    APPLIES,   /* the round takes its update */
    FORGETS,   /* the round closes without it */
    REBASES,   /* the round takes its update, and it learns the result from the others */
    IS_ABSENT, /* the round closes without it, and it learns the result likewise */
    FATES
} fate;

/* Weights lie near 1 and work comes in multiples of 2^-20, so all arithmetic is exact. */
static void train(rng *random, site *at, double *work) {
    for (size_t i = 0; i < SITE_COUNT; i++) {
        float done = 0x1p-20F * (float)((int)random_below(random, 4001) - 2000);
        at->state[LOCAL][i] -= done;
        work[i] += done;
    }
}

/* With lr 1, no momentum and a divisor of 1, theta has moved by exactly what rounds have taken. */
static void check_books(site *const *sites, const double *work, int round) {
    for (size_t i = 0; i < SITE_COUNT; i++) {
        double found = 1 - (double)sites[0]->state[THETA][i];
        for (size_t s = 0; s < SITES; s++)
            found += (double)sites[s]->state[THETA][i] - sites[s]->state[LOCAL][i] +
                     sites[s]->state[RESIDUAL][i];
        if (found != work[i])
            cr_assert_fail("round %d, element %zu: %a of %a is left", round, i, found, work[i]);
    }
}

static void finish_round(pulse_updater *updater, site *at, fate what, pulse_step step,
                         const site *leader) {
    if (what == APPLIES || what == FORGETS) {
        EXPECT_OK(pulse_apply(updater, at->shards, 2, &step, 1));
        return;
    }
    const float *onto[] = {leader->shards[0].theta, leader->shards[1].theta};
    EXPECT_OK(pulse_rebase(updater, at->shards, 2, onto, 1, step.updates + step.own_first,
                           step.own_count));
    memcpy(at->state[THETA], leader->state[THETA], sizeof at->state[THETA]);
}

static void run_round(pulse_updater *updater, pulse_rule rule, rng *random, site *const *sites,
                      double *work) {
    pulse_update updates[SITES];
    fate fates[SITES];
    size_t firsts[SITES + 1] = {0};
    for (size_t s = 0; s < SITES; s++) {
        rule.site = (uint32_t)s;
        fates[s] = s == 0 ? APPLIES : (fate)random_below(random, FATES);
        train(random, sites[s], work);
        updates[firsts[s]] = select_copy(updater, sites[s], &rule);
        train(random, sites[s], work);
        firsts[s + 1] = firsts[s] + (fates[s] == APPLIES || fates[s] == REBASES);
        if (firsts[s + 1] == firsts[s])
            free((void *)updates[firsts[s]].data);
    }
    for (size_t s = 0; s < SITES; s++)
        finish_round(updater, sites[s], fates[s],
                     (pulse_step){.updates = updates,
                                  .count = firsts[SITES],
                                  .sites = 1,
                                  .lr = 1,
                                  .own_first = firsts[s],
                                  .own_count = firsts[s + 1] - firsts[s]},
                     sites[0]);
    for (size_t i = 0; i < firsts[SITES]; i++)
        free((void *)updates[i].data);
}

/* The last site leaves, and one with no work of its own takes its place. */
static void replace_site(pulse_updater *updater, site *const *sites) {
    site *last = sites[SITES - 1];
    EXPECT_OK(pulse_add_residual(updater, sites[0]->shards, last->shards, 2));
    memcpy(last->state[LOCAL], last->state[THETA], sizeof last->state[LOCAL]);
    memset(last->state[RESIDUAL], 0, sizeof last->state[RESIDUAL]);
}

static void check_rule(float dither, bool has_residual) {
    pulse_updater *updater;
    cr_assert(EXPECT_OK(pulse_updater_create(2, &updater)));
    pulse_rule rule = PULSE_RULE_INIT;
    rule.dither = dither;
    site *sites[SITES];
    for (size_t s = 0; s < SITES; s++) {
        sites[s] = make_site(s);
        for (size_t i = 0; i < SITE_COUNT; i++)
            sites[s]->state[THETA][i] = sites[s]->state[LOCAL][i] = 1;
        if (s > 0 && !has_residual)
            sites[s]->shards[0].residual = sites[s]->shards[1].residual = NULL;
    }
    double *work = allocate(SITE_COUNT, sizeof *work);
    rng random = {3};
    for (int round = 0; round < 16; round++) {
        run_round(updater, rule, &random, sites, work);
        if (round % 5 == 4)
            replace_site(updater, sites);
        check_books(sites, work, round);
    }
    size_t moved = 0;
    for (size_t i = 0; i < SITE_COUNT; i++)
        moved += sites[0]->state[THETA][i] != 1;
    cr_assert(moved > SITE_COUNT / 2 && failed_expectations() == 0);
    for (size_t s = 0; s < SITES; s++)
        free(sites[s]);
    free(work);
    pulse_updater_destroy(updater);
}

Test(invariant, holds_under_the_gate) {
    check_rule(0, true);
}

Test(invariant, holds_under_the_dithered_rule) {
    check_rule(1, true);
}

Test(invariant, holds_with_no_residual) {
    check_rule(1, false);
}
