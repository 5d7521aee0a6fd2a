/* Runs fault schedules.
 *
 *     schedules each           each fault at each message and each allocation, one at a time
 *     schedules FIRST COUNT    up to three faults at once, drawn from each of these seeds */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "faults/schedule.h"

static size_t endings[ENDINGS];

static void try_schedule(schedule *plan) {
    ending found = perform(plan);
    endings[found]++;
    for (size_t i = 0; found == ENDED_WRONG && i < plan->fault_count; i++)
        printf("game %d with seed %" PRIu64 ": fault %d, from rank %d to rank %d, at number %zu\n",
               plan->rules.kind, plan->rules.seed, plan->faults[i].kind, plan->faults[i].from,
               plan->faults[i].to, plan->faults[i].number);
}

static size_t chances(const schedule *plan, fault of) {
    return is_of_memory(of.kind) ? plan->allocations[of.to] : plan->messages;
}

/* In the broadcast, rank 0 is the root, and rank 1 is stale. */
static void inject_each_fault(game_kind kind, transport_kind transport) {
    schedule plan = {{kind, 18, 3, 1500},
                     .network = {.transport = transport, .small_windows = true},
                     .random = {1}};
    if (!EXPECT(rehearse(&plan) && plan.messages > 4 && plan.allocations[0] > 10))
        return;
    plan.fault_count = 1;
    fault *only = plan.faults;
    for (only->kind = 0; only->kind < FAULT_KINDS; only->kind++) {
        bool each_rank = only->kind == FAULT_NO_MEMORY;
        for (only->to = each_rank ? 0 : 1; only->to < (each_rank ? 3 : 2); only->to++)
            for (only->number = 0; only->number < chances(&plan, *only); only->number++)
                try_schedule(&plan);
    }
}

static void draw(uint64_t seed) {
    rng random = {seed};
    schedule plan = {.rules = {.kind = seed % GAME_KINDS, .seed = seed}, .random = {~seed}};
    int ranks = plan.rules.ranks = 2 + (int)random_below(&random, MOST_RANKS - 1);
    plan.rules.count = 1 + random_below(&random, 6000);
    plan.network.small_windows = random_below(&random, 2);
    plan.network.transport = random_below(&random, TRANSPORT_KINDS);
    plan.network.any_thread = random_below(&random, 3) == 0;
    if (!EXPECT_THAT(rehearse(&plan), "the rehearsal of seed %" PRIu64, seed))
        return;
    plan.fault_count = random_below(&random, 2) ? 1 : 1 + random_below(&random, MOST_FAULTS);
    for (fault *each = plan.faults; each < plan.faults + plan.fault_count; each++) {
        each->kind = random_below(&random, FAULT_KINDS);
        each->to = (int)random_below(&random, (size_t)ranks);
        each->from = (each->to + 1 + (int)random_below(&random, (size_t)ranks - 1)) % ranks;
        each->number = random_below(&random, chances(&plan, *each));
    }
    try_schedule(&plan);
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "each") == 0) {
        for (game_kind kind = 0; kind < GAME_KINDS; kind++) {
            inject_each_fault(kind, POLLED_EXCHANGES);
            inject_each_fault(kind, STREAMS);
        }
        EXPECT(endings[ENDED_UNHARMED] && endings[ENDED_AFTER_RETRIES] && endings[ENDED_FATALLY]);
    } else if (argc == 3) {
        uint64_t first = strtoull(argv[1], NULL, 10);
        for (uint64_t seed = first; seed < first + strtoull(argv[2], NULL, 10); seed++)
            draw(seed);
    } else {
        fputs("usage: schedules each | FIRST COUNT\n", stderr);
        return 2;
    }
    printf(
        "%zu schedules ran, and %zu went wrong: %zu had no error, %zu were exact on a retry, and "
        "%zu ended a communicator\n",
        endings[0] + endings[1] + endings[2] + endings[3], endings[ENDED_WRONG],
        endings[ENDED_UNHARMED], endings[ENDED_AFTER_RETRIES], endings[ENDED_FATALLY]);
    return failed_expectations() != 0;
}
