#include "halves.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "pulseloco_update.h"
#include "world.h"

enum {
    NAME_ROOM = 48,
    REPLAYED_SITES = 2
};

enum {
    FUSED_US,
    SELECT_US,
    APPLY_US,
    RATIO,
    COLUMNS
};

/* A replay's columns after the first. A reader has no local weights, and a site has. */
enum {
    REPLAY_US = FUSED_US + 1,
    READER_RATIO,
    SITE_RATIO
};

typedef struct halves {
    const arena *field;
    pulse_updater *updater;
    size_t count;
    pulse_shard *shards;
    char (*names)[NAME_ROOM];
    size_t senders; /* the ranks, or a replay's sites */
    size_t rounds;
    pulse_update *updates; /* for each round and sender */
} halves;

static void require(pulse_status status) {
    if (status != PULSE_OK)
        world_abort(pulse_last_error());
}

static void list_shards(halves *self) {
    const arena *field = self->field;
    const buffers *b = &field->work;
    for (size_t t = 0, at = 0; t < self->count; at += *self->shards[t++].shape) {
        snprintf(self->names[t], NAME_ROOM, "model.layers.%zu.weight", t);
        self->shards[t] = (pulse_shard){
            .name = self->names[t],
            .theta = b->theta + at,
            .local = b->local + at,
            .momentum = b->out + at,
            .residual = residual_at(field, at),
            .ndim = 1,
            .shape = field->settings->tensors ? &field->step_list[t].count : &field->count};
    }
}

static pulse_update select_as(const halves *self, size_t site, bool dry_run) {
    const pulse_config *config = &self->field->settings->config;
    pulse_rule rule = PULSE_RULE_INIT;
    rule.mantissa_bits = config->mantissa_bits;
    rule.gate_scale = config->gate_scale;
    rule.dither = config->dither;
    rule.site = (uint32_t)site;
    rule.dry_run = dry_run;
    pulse_selection selection;
    require(pulse_select(self->updater, self->shards, self->count, &rule, &selection));
    return selection.update;
}

/* Updates are the same in every iteration, and data follow from a rank's number. So each rank makes
 * the others' updates beforehand, and nothing is exchanged. Each round has phases of its own, so
 * that the dithered rule sends other elements. */
static void make_updates(halves *self) {
    const arena *field = self->field;
    for (size_t sender = 0; sender < self->senders; sender++) {
        workload theirs = make_workload(field->count, (int)sender, field->settings->density);
        reset(field);
        memcpy(field->work.local, theirs.local, field->count * sizeof(float));
        for (size_t i = sender; i < self->rounds * self->senders; i += self->senders) {
            pulse_update made = select_as(self, i, true);
            self->updates[i] = (pulse_update){
                memcpy(allocate_touched(made.size, 1), made.data, made.size), made.size};
        }
        free_workload(&theirs);
    }
}

static double processor_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

/* A rank that waits for another uses its processor too, so each time is the least of any rank. */
static double time_fused(const arena *field) {
    reset(field);
    world_barrier();
    double start = processor_us();
    (field->settings->tensors ? run_list : run_flat)(field);
    return over_ranks(processor_us() - start, WORLD_MIN);
}

static void time_round(const halves *self, double times[COLUMNS]) {
    const arena *field = self->field;
    size_t ranks = self->senders;
    const pulse_step step = {self->updates, ranks, NULL, ranks, LR, MU, (size_t)world_rank(), 1};
    times[FUSED_US] = time_fused(field);
    reset(field);
    world_barrier();
    double start = processor_us();
    select_as(self, (size_t)world_rank(), false);
    double middle = processor_us();
    require(pulse_apply(self->updater, self->shards, self->count, &step, 1));
    double end = processor_us();
    times[SELECT_US] = over_ranks(middle - start, WORLD_MIN);
    times[APPLY_US] = over_ranks(end - middle, WORLD_MIN);
    times[RATIO] = over_ranks(end - start, WORLD_MIN) / times[FUSED_US];
}

/* Applies all rounds from the start, `at_once` in each call, and returns the time. */
static double replay(const halves *self, bool has_local, size_t at_once) {
    pulse_shard *shards = allocate_touched(self->count, sizeof *shards);
    pulse_step *steps = allocate_touched(self->rounds, sizeof *steps);
    for (size_t t = 0; t < self->count; t++) {
        shards[t] = self->shards[t];
        shards[t].local = has_local ? shards[t].local : NULL;
    }
    for (size_t i = 0; i < self->rounds; i++)
        steps[i] = (pulse_step){
            self->updates + i * self->senders, self->senders, NULL, self->senders, LR, MU};
    reset(self->field);
    world_barrier();
    double start = processor_us();
    for (size_t i = 0; i < self->rounds; i += at_once)
        require(pulse_apply(self->updater, shards, self->count, steps + i, at_once));
    double time = over_ranks(processor_us() - start, WORLD_MIN);
    free(shards);
    free(steps);
    return time;
}

static void time_replay(const halves *self, double times[COLUMNS]) {
    times[FUSED_US] = time_fused(self->field);
    times[REPLAY_US] = replay(self, false, self->rounds);
    times[READER_RATIO] = times[REPLAY_US] / times[FUSED_US];
    times[SITE_RATIO] = replay(self, true, self->rounds) / times[FUSED_US];
}

/* Whether the last replay left the bits of one call for each round. */
static bool replay_is_exact(const halves *self) {
    const buffers *b = &self->field->work;
    const void *const arrays[] = {b->theta, b->out, b->local};
    const size_t size = self->field->count * sizeof(float);
    char *replayed = allocate_touched(3, size);
    for (size_t i = 0; i < 3; i++)
        memcpy(replayed + i * size, arrays[i], size);
    replay(self, true, 1);
    bool same = true;
    for (size_t i = 0; i < 3; i++)
        same &= memcmp(replayed + i * size, arrays[i], size) == 0;
    free(replayed);
    return over_ranks(same, WORLD_MIN) != 0;
}

static void take_medians(const halves *self, size_t size, double medians[COLUMNS]) {
    const options *settings = self->field->settings;
    void (*time_once)(const halves *, double *) = settings->replay ? time_replay : time_round;
    size_t iterations = (size_t)iterations_at(settings, size);
    double *all = allocate_touched(COLUMNS * iterations, sizeof *all);
    for (int i = 0; i < warmup_at(settings, size); i++)
        time_once(self, medians);
    for (size_t i = 0; i < iterations; i++) {
        time_once(self, medians);
        for (size_t column = 0; column < COLUMNS; column++)
            all[column * iterations + i] = medians[column];
    }
    for (size_t column = 0; column < COLUMNS; column++)
        medians[column] = median(all + column * iterations, iterations);
    free(all);
}

static void print_titles(const options *settings) {
    printf("# Medians of processor time\n%-10s", "# Size");
    if (settings->replay)
        printf("%8s%14s%14s%8s%12s", "Rounds", "Fused(us)", "Replay(us)", "Ratio", "With Local");
    else
        printf("%14s%14s%14s%8s%14s%12s", "Fused(us)", "Select(us)", "Apply(us)", "Ratio",
               "Update Bytes", "Bytes Sent");
    puts(settings->validate ? "  Validation" : "");
}

static void print_row(const halves *self, const double medians[COLUMNS], bool first, bool exact) {
    const options *settings = self->field->settings;
    pulse_stats stats = PULSE_STATS_INIT;
    pulse_comm_get_stats(self->field->comm, &stats);
    if (settings->json)
        printf("%s\n  ", first ? "" : ",");
    if (settings->replay)
        printf(settings->json ? "{\"size\": %zu, \"rounds\": %zu, \"fused_us\": %.1f, "
                                "\"replay_us\": %.1f, \"ratio\": %.2f, \"ratio_with_local\": %.2f"
                              : "%-10zu%8zu%14.1f%14.1f%8.1f%12.1f",
               self->field->count * sizeof(float), self->rounds, medians[FUSED_US],
               medians[REPLAY_US], medians[READER_RATIO], medians[SITE_RATIO]);
    else
        printf(settings->json ? "{\"size\": %zu, \"fused_us\": %.1f, \"select_us\": %.1f, "
                                "\"apply_us\": %.1f, \"ratio\": %.3f, \"update_bytes\": %zu, "
                                "\"bytes_sent\": %zu"
                              : "%-10zu%14.1f%14.1f%14.1f%8.2f%14zu%12zu",
               self->field->count * sizeof(float), medians[FUSED_US], medians[SELECT_US],
               medians[APPLY_US], medians[RATIO], self->updates[0].size, (size_t)stats.bytes_sent);
    if (settings->validate)
        printf(settings->json ? ", \"validation\": \"%s\"" : "%12s", exact ? "Pass" : "Fail");
    fputs(settings->json ? "}" : "\n", stdout);
    fflush(stdout);
}

bool time_halves(arena *field, bool speaks) {
    const options *settings = field->settings;
    size_t count = settings->tensors ? settings->tensors : 1;
    halves self = {.field = field,
                   .count = count,
                   .shards = allocate_touched(count, sizeof(pulse_shard)),
                   .names = allocate_touched(count, NAME_ROOM),
                   .senders = settings->replay ? REPLAYED_SITES : (size_t)world_size(),
                   .rounds = settings->replay ? (size_t)settings->replay : 1};
    self.updates = allocate_touched(self.rounds * self.senders, sizeof(pulse_update));
    pulse_stats stats = PULSE_STATS_INIT;
    pulse_comm_get_stats(field->comm, &stats);
    require(pulse_updater_create(stats.threads, &self.updater));
    if (speaks && !settings->json)
        print_titles(settings);
    bool all_exact = true;
    for (size_t size = settings->min_size; size <= settings->max_size; size *= 2) {
        set_call(field, size / sizeof(float), settings->lean);
        list_shards(&self);
        make_updates(&self);
        double medians[COLUMNS];
        take_medians(&self, size, medians);
        bool exact = !settings->validate ||
                     (settings->replay ? replay_is_exact(&self) : results_are_exact(field));
        all_exact &= exact;
        if (speaks)
            print_row(&self, medians, size == settings->min_size, exact);
        for (size_t i = 0; i < self.rounds * self.senders; i++)
            free((void *)self.updates[i].data);
    }
    pulse_updater_destroy(self.updater);
    free(self.shards);
    free(self.names);
    free(self.updates);
    return all_exact;
}
