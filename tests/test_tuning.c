/* What the library chooses by itself, and the measurements that it goes by. Time is made up here.
 */
#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

#include "allreduce/choose_algorithm.h"
#include "allreduce/choose_coding.h"
#include "support/team.h"
#include "support/trainer.h"
#include "transport/tcp_settings.h"

/* ---- The link's speed ------------------------------------------------------------------------ */

typedef struct made_up_link {
    double rate;
    double one_way;
    double lateness; /* of the receiver */
    double burst;    /* bytes that a shaper lets through at once */
} made_up_link;

/* A sender makes 32 frames of 120 KB, one every 2 ms, and its clock is an hour behind. */
static void measure_call(pl_meter *meter, made_up_link link, double start) {
    const double offset = 3600;
    uint32_t theirs = pl_timestamp(start - offset + link.one_way) - pl_timestamp(start);
    double link_is_free = 0;
    double now = 0;
    pl_meter_begin(meter);
    for (int frame = 0; frame <= 32; frame++) {
        double sent = start + 2e-3 * frame;
        double bytes = frame ? 120e3 : 100;
        link_is_free = PL_MAX(link_is_free, sent - link.burst / link.rate) + bytes / link.rate;
        double arrival = PL_MAX(link_is_free, sent) + link.one_way + 2e-5;
        now = PL_MAX(arrival, PL_MAX(start + link.lateness, now) + 2e-5);
        pl_meter_frame(meter, (size_t)bytes, pl_timestamp(sent - offset), theirs, now);
        pl_meter_update(meter, now, frame == 32);
    }
}

Test(meter, a_full_link_shows_its_rate_and_round_trip) {
    for (int late = 0; late < 2; late++) {
        pl_meter meter = {0};
        measure_call(&meter, (made_up_link){12.5e6, 0.04, late * 0.15, 256e3}, 5000);
        pl_link_speed speed = pl_slowest(&meter, 1, 0);
        cr_assert_float_eq(pl_bytes_per_second(speed), 12.5e6, 1.2e6);
        cr_assert(late ? pl_round_trip_seconds(speed) > 0.08
                       : fabs(pl_round_trip_seconds(speed) - 0.08) < 0.004);
    }
}

Test(meter, a_backlog_that_waited_for_a_late_rank_is_no_fast_link) {
    pl_meter meter = {0};
    measure_call(&meter, (made_up_link){125e6, 0.04, 10}, 5000);
    cr_assert_eq(meter.rate, 0);
    /* Nor does a rank that is always late go on quoting what it once measured. */
    measure_call(&meter, (made_up_link){12.5e6, 0.04}, 6000);
    for (int call = 0; call < 2; call++) {
        cr_assert_gt(meter.rate, 0);
        measure_call(&meter, (made_up_link){125e6, 0.04, 10}, 7000 + 100 * call);
    }
    cr_assert_eq(meter.rate, 0);
}

Test(meter, the_rate_follows_a_link_that_changes) {
    pl_meter meter = {0};
    measure_call(&meter, (made_up_link){12.5e6, 0.01}, 5000);
    for (int call = 1; call < 8; call++)
        measure_call(&meter, (made_up_link){1.25e9, 0.01}, 5000 + call);
    cr_assert_gt(meter.rate, 5e8);
    measure_call(&meter, (made_up_link){25e6, 0.01}, 6000);
    cr_assert_float_eq(meter.rate, 25e6, 1e6);
}

/* ---- The codec ------------------------------------------------------------------------------- */

Test(tuning, effort_falls_as_the_link_gets_faster) {
    const pl_coding_costs costs = {{11e6, 0, 30e-3},
                                   {{11e6, 11e6, 1e-3}, {11e6, 6e6, 6e-3}, {11e6, 4e6, 25e-3}}};
    const pl_plan plan = pl_make_plan(&pl_default_limits, &pl_allgather, 32 << 20, 0, 2);
    cr_assert_eq(pl_choose_effort(&costs, &plan, 0, 0.9), PL_CODING_MODELLED);
    cr_assert_eq(pl_choose_effort(&costs, &plan, 12.5e6, 0.9), PL_CODING_MODELLED);
    cr_assert_eq(pl_choose_effort(&costs, &plan, 5e9, 0.9), PL_CODING_PLAIN);
    /* At 800 Mbit/s, the wire and the processor are level with a quarter of the chunks modelled. If
     * they take turns, modelling costs more than it saves. */
    cr_assert_float_eq(pl_choose_effort(&costs, &plan, 1e8, 0.9), 1.25, 0.13);
    cr_assert_eq(pl_choose_effort(&costs, &plan, 1e8, 0), PL_CODING_PACKED);
}

Test(tuning, a_stall_does_not_rule_a_coding_out_for_ever) {
    const pl_plan plan = pl_make_plan(&pl_default_limits, &pl_allgather, 1 << 16, 0, 2);
    pl_coding_costs costs = {{2e4, 0, 6e-5}, {{0}, {2e4, 1e4, 1e-5}, {2e4, 7e3, 1}}};
    uint8_t packed[10000] = {PL_PACKED, 0xC0, 0x19}; /* with 3,264 entries */
    const pl_packets packets = {.entries_out = &(pl_span){packed, sizeof packed}};
    const double seconds[PL_PHASES] = {[PL_SELECT] = 6e-5, [PL_ENCODE + PL_CODING_PACKED] = 1e-5};
    int stages = 0;
    for (; stages < 1000 && pl_choose_effort(&costs, &plan, 1e7, 0.8) <= PL_CODING_PACKED; stages++)
        pl_record_costs(&costs, &plan,
                        (pl_stage){0, SIZE_MAX, SIZE_MAX, .effort = PL_CODING_PACKED}, &packets,
                        seconds);
    cr_assert(stages > 0 && stages < 1000);
}

Test(tuning, a_mixture_is_spread_over_the_chunks) {
    for (size_t first = 0; first < 4000; first += 16) {
        int modelled = 0;
        for (size_t chunk = first; chunk < first + 16; chunk++) {
            modelled += pl_coding_of(1.25, chunk) == PL_CODING_MODELLED;
            cr_assert(pl_coding_of(2, chunk) == 2 && pl_coding_of(0, chunk) == 0);
        }
        cr_assert(modelled >= 2 && modelled <= 6);
    }
}

/* ---- The algorithm --------------------------------------------------------------------------- */

static pulse_algorithm choice(pl_round_totals last, double rate, double round_trip) {
    pl_history history = {0};
    pl_remember_round(&history, last);
    for (uint64_t other = 1; other < 100; other++)
        pl_remember_round(&history, (pl_round_totals){other % 10, 0, 0});
    const pl_meter meter = {rate, round_trip};
    return pl_choose_algorithm(&history, 32 << 20, false, 4, pl_slowest(&meter, 1, 0), 0.5)->id;
}

Test(tuning, the_algorithm_depends_on_overlap_and_on_distance) {
    const pl_round_totals training = {32 << 20, 6400000, 3600000};
    const pl_round_totals disjoint = {32 << 20, 6400000, 6300000};
    const pl_round_totals sparse = {32 << 20, 64000, 36000};
    cr_assert_eq(choice(training, 4e6, 0.08), PULSE_ALGORITHM_SPLIT);
    cr_assert_eq(choice(disjoint, 40e6, 0), PULSE_ALGORITHM_ALLGATHER);
    cr_assert_eq(choice(sparse, 40e6, 1e-4), PULSE_ALGORITHM_SPLIT);
    cr_assert_eq(choice(sparse, 40e6, 0.08), PULSE_ALGORITHM_ALLGATHER);
    cr_assert_eq(choice((pl_round_totals){0}, 40e6, 0.08), PULSE_ALGORITHM_SPLIT);
}

/* The ranks' entries hardly overlap, which they learn from the first round. */
static void learn_from_a_round(member *self) {
    trainer t = make_trainer(self->rank, 400000, DATA_RARE);
    for (int round = 0; round < 2; round++) {
        memset(t.residual, 0, t.count * sizeof *t.residual);
        EXPECT_OK(trainer_allreduce(&t, self->comm));
        EXPECT(stats_of(self->comm).algorithm ==
               (round ? PULSE_ALGORITHM_ALLGATHER : PULSE_ALGORITHM_SPLIT));
    }
    free_trainer(&t);
}

Test(tuning, all_ranks_learn_the_same_from_a_round) {
    cr_assert(run_on_each_transport((team){.ranks = 4, .body = learn_from_a_round}));
}

/* ---- TCP ------------------------------------------------------------------------------------- */

static pl_tcp_settings settings;

static pl_tcp_settings read_settings(void) {
    return settings;
}

Test(tuning, tcp_is_blamed_only_where_its_settings_explain_the_rate) {
    const pl_traffic capped = {40e6, 35e6, 0.08};
    settings = (pl_tcp_settings){3e6};
    cr_assert(strstr(pl_tcp_advice(read_settings, capped), "tcp_wmem"));
    cr_assert_null(pl_tcp_advice(read_settings, (pl_traffic){40e6, 1e6, 0.08}));
    cr_assert_null(pl_tcp_advice(read_settings, (pl_traffic){40e6, 2e9, 1e-3}));
    settings = (pl_tcp_settings){64e6};
    cr_assert_null(pl_tcp_advice(read_settings, capped));
    settings.restarts_after_idle = true;
    cr_assert(strstr(pl_tcp_advice(read_settings, (pl_traffic){4e6, 6e6, 0.08}), "after_idle"));
    cr_assert_null(pl_tcp_advice(read_settings, (pl_traffic){4e9, 6e6, 0.08}));
}
