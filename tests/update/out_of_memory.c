/* Each allocation of select and apply fails in turn. A call then gives PULSE_ERROR_MEMORY with
 * nothing lost, and works when it is made again. */
#include <math.h>
#include <stdio.h>

#include "faults/insist.h"
#include "update/site.h"

static malloc_faults plan;

static bool same_work(const site *a, const site *b) {
    for (size_t i = 0; i < SITE_COUNT; i++)
        if (!(fabs(((double)a->state[LOCAL][i] - a->state[RESIDUAL][i]) -
                   ((double)b->state[LOCAL][i] - b->state[RESIDUAL][i])) < 1e-8))
            return false;
    return true;
}

static void take_a_round(site *ours, const site *trained) {
    pulse_updater *updater;
    pulse_selection selection;
    INSIST(pulse_updater_create(1, &updater), !updater);
    INSIST(pulse_select(updater, ours->shards, 2, NULL, &selection), same_work(ours, trained));
    const pulse_step step = {&selection.update, 1, NULL, 1, 0.7F, 0.9F, 0, 1};
    site *before = copy_site(ours);
    INSIST(pulse_apply(updater, ours->shards, 2, &step, 1), same_state(ours, before));
    memcpy(before->state, ours->state, sizeof before->state);
    INSIST(pulse_rebase(updater, ours->shards, 2, NULL, 2, &selection.update, 1),
           same_state(ours, before));
    memcpy(before->state, ours->state, sizeof before->state);
    INSIST(pulse_add_residual(updater, ours->shards, trained->shards, 2), same_state(ours, before));
    free(before);
    pulse_updater_destroy(updater);
}

int main(void) {
    site *trained = make_site(0);
    size_t at = 0;
    do {
        plan = (malloc_faults){.at = at / 2, .lasts = at % 2};
        site *ours = copy_site(trained);
        take_a_round(ours, trained);
        free(ours);
        at++;
    } while (has_failed_malloc(&plan));
    free(trained);
    printf("%zu allocations failed in turn\n", plan.at);
    return plan.at == 0 || failed_expectations() != 0;
}
