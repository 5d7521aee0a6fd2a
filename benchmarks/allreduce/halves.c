#include "halves.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "pulseloco_update.h"
#include "world.h"

enum {
    NAME_ROOM = 48
};

enum {
    FUSED_US,
    SELECT_US,
    APPLY_US,
    RATIO,
    COLUMNS
};

typedef struct halves {
    const arena *field;
    pulse_updater *updater;
    size_t count;
    pulse_shard *shards;
    char (*names)[NAME_ROOM];
    pulse_update *updates; /* every rank's */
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
            .residual = b->residual + at,
            .ndim = 1,
            .shape = field->settings->tensors ? &field->step_list[t].count : &field->count};
    }
}

static pulse_update select_as(const halves *self, int rank) {
    const pulse_config *config = &self->field->settings->config;
    pulse_rule rule = PULSE_RULE_INIT;
    rule.mantissa_bits = config->mantissa_bits;
    rule.gate_scale = config->gate_scale;
    rule.dither = config->dither;
    rule.site = (uint32_t)rank;
    pulse_selection selection;
    require(pulse_select(self->updater, self->shards, self->count, &rule, &selection));
    return selection.update;
}

/* Updates are the same in every iteration, and data follow from a rank's number. So each rank makes
 * the others' updates beforehand, and nothing is exchanged. */
static void make_updates(halves *self) {
    const arena *field = self->field;
    for (int rank = 0; rank < world_size(); rank++) {
        workload theirs = make_workload(field->count, rank, field->settings->density);
        reset(field);
        memcpy(field->work.local, theirs.local, field->count * sizeof(float));
        pulse_update made = select_as(self, rank);
        self->updates[rank] =
            (pulse_update){memcpy(allocate_touched(made.size, 1), made.data, made.size), made.size};
        free_workload(&theirs);
    }
}

static double processor_us(void) {
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

/* A rank that waits for another uses its processor too, so each time is the least of any rank. */
static void time_once(const halves *self, double times[COLUMNS]) {
    const arena *field = self->field;
    size_t ranks = (size_t)world_size();
    const pulse_step step = {self->updates, ranks, NULL, ranks, LR, MU, (size_t)world_rank(), 1};
    reset(field);
    world_barrier();
    double start = processor_us();
    (field->settings->tensors ? run_list : run_flat)(field);
    times[FUSED_US] = over_ranks(processor_us() - start, WORLD_MIN);
    reset(field);
    world_barrier();
    start = processor_us();
    select_as(self, world_rank());
    double middle = processor_us();
    require(pulse_apply(self->updater, self->shards, self->count, &step, 1));
    double end = processor_us();
    times[SELECT_US] = over_ranks(middle - start, WORLD_MIN);
    times[APPLY_US] = over_ranks(end - middle, WORLD_MIN);
    times[RATIO] = over_ranks(end - start, WORLD_MIN) / times[FUSED_US];
}

static void take_medians(const halves *self, size_t size, double medians[COLUMNS]) {
    const options *settings = self->field->settings;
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

static void print_row(const halves *self, const double medians[COLUMNS], bool first, bool exact) {
    const options *settings = self->field->settings;
    pulse_stats stats = PULSE_STATS_INIT;
    pulse_comm_get_stats(self->field->comm, &stats);
    if (settings->json)
        printf("%s\n  ", first ? "" : ",");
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
                   .updates = allocate_touched((size_t)world_size(), sizeof(pulse_update))};
    pulse_stats stats = PULSE_STATS_INIT;
    pulse_comm_get_stats(field->comm, &stats);
    require(pulse_updater_create(stats.threads, &self.updater));
    if (speaks && !settings->json)
        printf("# Medians of processor time\n%-10s%14s%14s%14s%8s%14s%12s%s\n", "# Size",
               "Fused(us)", "Select(us)", "Apply(us)", "Ratio", "Update Bytes", "Bytes Sent",
               settings->validate ? "  Validation" : "");
    bool all_exact = true;
    for (size_t size = settings->min_size; size <= settings->max_size; size *= 2) {
        set_count(field, size / sizeof(float));
        list_shards(&self);
        make_updates(&self);
        double medians[COLUMNS];
        take_medians(&self, size, medians);
        bool exact = !settings->validate || results_are_exact(field);
        all_exact &= exact;
        if (speaks)
            print_row(&self, medians, size == settings->min_size, exact);
        for (int rank = 0; rank < world_size(); rank++)
            free((void *)self.updates[rank].data);
    }
    pulse_updater_destroy(self.updater);
    free(self.shards);
    free(self.names);
    free(self.updates);
    return all_exact;
}
