#include "support/update_trial.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/definition.h"
#include "support/update_decoder.h"

enum {
    MOST_SITES = 4,
    ROUNDS = 3,
    MOST_UPDATES = MOST_SITES * MOST_RANKS
};

/* A site's arrays for the whole model, as the definition has them. */
typedef struct site {
    float *state[STATE_ARRAYS];
    float *sent;
    pulse_update updates[MOST_RANKS]; /* none if the round does not take them */
    size_t update_count;
    size_t first_update; /* in the round's step */
} site;

typedef struct logged_round {
    pulse_update updates[MOST_UPDATES];
    float scales[MOST_UPDATES];
} logged_round;

typedef struct world {
    pulse_updater *updater;
    const trial_place *place;
    rng random;
    char context[64];
    model_layout model;
    data_kind data;
    pulse_rule rule;
    size_t misalign;
    rank_view views[MOST_RANKS];
    size_t ranks;
    site sites[MOST_SITES];
    size_t site_count;
    logged_round log[ROUNDS];
    pulse_step steps[ROUNDS];
} world;

static bool chance(world *self, size_t one_in) {
    return random_below(&self->random, one_in) == 0;
}

static float *zeros(const world *self) {
    return allocate(self->model.elements + 1, sizeof(float));
}

static float *copy_of(const world *self, const float *array) {
    return memcpy(zeros(self), array, self->model.elements * sizeof(float));
}

/* Shards the model anew, and loads each rank's buffers. */
static void open_views(world *self, unsigned fragment, float *const *arrays) {
    self->ranks = 1 + random_below(&self->random, MOST_RANKS);
    cut_model(&self->random, &self->model, fragment, self->views, self->ranks);
    for (size_t rank = 0; rank < self->ranks; rank++)
        load_view(&self->views[rank], self->place, self->misalign, arrays);
}

static void close_views(world *self, float *const *arrays, const char *call) {
    char context[96];
    snprintf(context, sizeof context, "%s, %s", self->context, call);
    for (size_t rank = 0; rank < self->ranks; rank++) {
        expect_view(&self->views[rank], self->place, self->misalign, arrays, context);
        free_view(&self->views[rank]);
    }
}

static void train(world *self, site *at) {
    for (size_t i = 0; i < self->model.elements; i++)
        at->state[LOCAL][i] = random_local(&self->random, self->data, at->state[LOCAL][i]);
}

/* Selects one shard by the definition, and returns the sum of its new residual's squares. */
static double define_select(const pulse_rule *rule, float *const *state, const size_t *indices,
                            size_t count, float *sent) {
    float *theta = allocate(2 * count + 1, sizeof(float));
    float *quanta = theta + count;
    for (size_t i = 0; i < count; i++)
        theta[i] = state[THETA][indices[i]];
    if (rule->dither)
        define_quanta(theta, count, rule->dither, quanta);
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        size_t at = indices[i];
        float s = (theta[i] - state[LOCAL][at]) + (state[RESIDUAL] ? state[RESIDUAL][at] : 0);
        sent[at] = rule->dither ? define_dithered(s, quanta[i], (int)rule->site, i)
                                : define_sent(s, theta[i], rule->mantissa_bits, rule->gate_scale);
        sent[at] = sent[at] == 0 ? 0 : sent[at];
        squares += (double)(s - sent[at]) * (s - sent[at]);
        if (state[RESIDUAL] && !rule->dry_run) {
            state[RESIDUAL][at] = s - sent[at];
            state[LOCAL][at] = theta[i] - sent[at];
        }
    }
    free(theta);
    return squares;
}

static void expect_update(const world *self, const rank_view *view, pulse_selection selection,
                          const float *sent) {
    decoded_update decoded;
    bool same = decode_update(selection.update, &decoded) && decoded.count == view->count &&
                decoded.entries == selection.entries;
    for (size_t at = 0; same && at < view->count; at++) {
        const decoded_shard *shard = &decoded.shards[at];
        same = strcmp(shard->name, view->shards[at].name) == 0 &&
               shard->count == view->blocks[at].count &&
               memcmp(shard->whole, view->blocks[at].whole, sizeof shard->whole) == 0 &&
               (shard->count == 0 ||
                memcmp(shard->offsets, view->blocks[at].offsets, sizeof shard->offsets) == 0);
        for (size_t i = 0; same && i < shard->count; i++)
            same = shard->values[i] == sent[view->blocks[at].indices[i]];
    }
    EXPECT_THAT(same, "%s: the update is not what the definition sends", self->context);
    free_decoded(&decoded);
}

static void select_at(world *self, site *at, unsigned fragment) {
    pulse_rule rule = self->rule;
    rule.site += (uint32_t)(at - self->sites);
    rule.dry_run = chance(self, 8);
    float *arrays[STATE_ARRAYS] = {at->state[THETA], at->state[LOCAL],
                                   chance(self, 2) ? at->state[MOMENTUM] : NULL,
                                   chance(self, 8) ? NULL : at->state[RESIDUAL]};
    memset(at->sent, 0, self->model.elements * sizeof(float));
    open_views(self, fragment, arrays);
    at->update_count = 0;
    for (const rank_view *view = self->views; view < self->views + self->ranks; view++) {
        double squares = 0;
        for (size_t i = 0; i < view->count; i++)
            squares += define_select(&rule, arrays, view->blocks[i].indices, view->blocks[i].count,
                                     at->sent);
        pulse_selection selection;
        if (!EXPECT_OK(pulse_select(self->updater, view->shards, view->count, &rule, &selection)))
            continue;
        expect_update(self, view, selection, at->sent);
        EXPECT_THAT(fabs(selection.residual_norm - sqrt(squares)) <= 1e-5 * sqrt(squares),
                    "%s: the norm is %g, not %g", self->context, selection.residual_norm,
                    sqrt(squares));
        size_t size = selection.update.size;
        at->updates[at->update_count++] =
            (pulse_update){memcpy(allocate(size, 1), selection.update.data, size), size};
    }
    close_views(self, arrays, "select");
}

static void forget_update(const world *self, site *at) {
    while (at->update_count > 0)
        free((void *)at->updates[--at->update_count].data);
    memset(at->sent, 0, self->model.elements * sizeof(float));
}

/* Makes a step of the first site's updates and some of the others', and gives their mean. */
static void close_round(world *self, int round, float *mean) {
    logged_round *log = &self->log[round];
    pulse_step *step = &self->steps[round];
    *step = (pulse_step){.updates = log->updates,
                         .scales = chance(self, 3) ? log->scales : NULL,
                         .sites = 1 + random_below(&self->random, 7),
                         .lr = chance(self, 4) ? 1 : 0.7F,
                         .mu = chance(self, 4) ? 0 : 0.9F};
    for (site *at = self->sites; at < self->sites + self->site_count; at++) {
        if (at > self->sites && chance(self, 4))
            forget_update(self, at);
        float scale = step->scales ? (float)random_below(&self->random, 9) / 3 - 1 : 1;
        at->first_update = step->count;
        for (size_t i = 0; i < at->update_count; i++, step->count++) {
            log->updates[step->count] = at->updates[i];
            log->scales[step->count] = scale;
        }
        for (size_t i = 0; i < self->model.elements; i++)
            mean[i] += scale * at->sent[i];
    }
    for (size_t i = 0; i < self->model.elements; i++)
        mean[i] /= (float)step->sites;
}

static void define_apply(const world *self, site *at, const pulse_step *step, const float *mean,
                         unsigned fragment) {
    for (size_t t = 0; t < self->model.tensors; t++) {
        size_t end =
            t + 1 < self->model.tensors ? self->model.all[t + 1].first : self->model.elements;
        for (size_t i = self->model.all[t].first; i < end && fragment >> t & 1; i++) {
            float progress = (at->state[THETA][i] - at->sent[i]) - at->state[LOCAL][i];
            define_nesterov(&at->state[THETA][i], &at->state[MOMENTUM][i], mean[i], step->lr,
                            step->mu);
            at->state[LOCAL][i] = at->state[THETA][i] - progress;
        }
    }
}

static void apply_steps(world *self, const pulse_step *steps, size_t count) {
    for (const rank_view *view = self->views; view < self->views + self->ranks; view++)
        EXPECT_OK(pulse_apply(self->updater, view->shards, view->count, steps, count));
}

/* Gives a rank's shards once more, with the buffers of other arrays. */
static void load_twin(const world *self, const rank_view *view, rank_view *twin,
                      float *const *arrays) {
    *twin = *view;
    for (pulse_shard *shard = twin->shards; shard < twin->shards + twin->count; shard++)
        shard->theta = shard->local = shard->momentum = shard->residual = NULL;
    load_view(twin, self->place, self->misalign, arrays);
}

/* Leaves the site as it was. */
static void check_rebase(world *self, const site *at) {
    const float scale = chance(self, 2) ? 1 : 0.3F;
    float *other = chance(self, 4) ? NULL : zeros(self);
    float *local = zeros(self);
    for (size_t i = 0; i < self->model.elements; i++) {
        float theta = at->state[THETA][i];
        float onto = other ? (other[i] = random_weight(&self->random, self->data)) : theta;
        local[i] = onto - scale * ((theta - at->sent[i]) - at->state[LOCAL][i]);
    }
    open_views(self, ~0U, at->state);
    for (const rank_view *view = self->views; view < self->views + self->ranks; view++) {
        rank_view twin;
        load_twin(self, view, &twin, (float *[STATE_ARRAYS]){other});
        const float *onto[MOST_TENSORS];
        for (size_t i = 0; i < twin.count; i++)
            onto[i] = twin.shards[i].theta;
        EXPECT_OK(pulse_rebase(self->updater, view->shards, view->count, other ? onto : NULL, scale,
                               at->updates, at->update_count));
        expect_view(&twin, self->place, self->misalign, (float *[STATE_ARRAYS]){other}, "onto");
    }
    close_views(self,
                (float *[]){at->state[THETA], local, at->state[MOMENTUM], at->state[RESIDUAL]},
                "rebase");
    free(other);
    free(local);
}

static void check_add_residual(world *self, site *heir, const site *departed) {
    float *theirs[STATE_ARRAYS] = {departed->state[THETA],
                                   chance(self, 3) ? NULL : departed->state[LOCAL], NULL,
                                   departed->state[RESIDUAL]};
    open_views(self, ~0U, heir->state);
    for (const rank_view *view = self->views; view < self->views + self->ranks; view++) {
        rank_view twin;
        load_twin(self, view, &twin, theirs);
        EXPECT_OK(pulse_add_residual(self->updater, view->shards, twin.shards, view->count));
        expect_view(&twin, self->place, self->misalign, theirs, "departed");
    }
    for (size_t i = 0; i < self->model.elements; i++)
        heir->state[RESIDUAL][i] +=
            theirs[LOCAL] ? (theirs[THETA][i] - theirs[LOCAL][i]) + theirs[RESIDUAL][i]
                          : theirs[RESIDUAL][i];
    close_views(self, heir->state, "add_residual");
}

/* `idle` is a site that trains on the side, and only ever applies the rounds. */
static void run_round(world *self, int round, site *idle) {
    site *end = self->sites + self->site_count;
    unsigned fragment = chance(self, 2) ? ~0U : (unsigned)random_bits(&self->random);
    for (site *at = self->sites; at < end; at++) {
        train(self, at);
        select_at(self, at, fragment);
        if (chance(self, 2))
            train(self, at);
    }
    float *mean = zeros(self);
    close_round(self, round, mean);
    check_rebase(self, &self->sites[random_below(&self->random, self->site_count)]);
    for (site *at = self->sites; at < end; at++) {
        pulse_step step = self->steps[round];
        step.own_first = at->first_update;
        step.own_count = at->update_count;
        open_views(self, ~0U, at->state);
        apply_steps(self, &step, 1);
        define_apply(self, at, &step, mean, fragment);
        close_views(self, at->state, "apply");
    }
    define_apply(self, idle, &self->steps[round], mean, fragment);
    free(mean);
}

static site copy_site(const world *self, const site *original) {
    site made = {.sent = zeros(self)};
    for (int array = 0; array < STATE_ARRAYS; array++)
        made.state[array] = copy_of(self, original->state[array]);
    return made;
}

static void free_site(site *at) {
    for (int array = 0; array < STATE_ARRAYS; array++)
        free(at->state[array]);
    free(at->sent);
}

static void draw_rule(world *self) {
    self->rule = (pulse_rule)PULSE_RULE_INIT;
    self->rule.site = (uint32_t)random_bits(&self->random);
    if (chance(self, 2)) {
        self->rule.dither =
            chance(self, 2) ? 1 : ldexpf(1, (int)random_below(&self->random, 17) - 8);
    } else if (chance(self, 2)) {
        self->rule.mantissa_bits = (int)random_below(&self->random, 24);
        self->rule.gate_scale = 0.3F * (float)(1 + random_below(&self->random, 10));
    }
}

void run_update_trial(pulse_updater *updater, const trial_place *place, uint64_t seed,
                      size_t most_elements) {
    world *self = allocate(1, sizeof *self);
    *self = (world){.updater = updater, .place = place, .random = {seed}};
    snprintf(self->context, sizeof self->context, "seed %llu", (unsigned long long)seed);
    self->model = random_layout(&self->random, most_elements);
    self->data = (data_kind)(seed % DATA_KINDS);
    self->misalign = random_below(&self->random, 16 / place->alignment) * place->alignment;
    self->site_count = 1 + random_below(&self->random, MOST_SITES);
    draw_rule(self);
    site start = {.state = {zeros(self), zeros(self), zeros(self), zeros(self)}};
    for (size_t i = 0; i < self->model.elements; i++) {
        start.state[THETA][i] = start.state[LOCAL][i] = random_weight(&self->random, self->data);
        start.state[MOMENTUM][i] = 1e-4F * random_weight(&self->random, self->data);
    }
    for (size_t i = 0; i < self->site_count; i++)
        self->sites[i] = copy_site(self, &start);
    bool has_trained = chance(self, 2);
    if (has_trained)
        train(self, &start);
    site idle = copy_site(self, &start);

    for (int round = 0; round < ROUNDS; round++)
        run_round(self, round, &idle);
    if (self->site_count > 1)
        check_add_residual(self, &self->sites[0], &self->sites[1]);

    /* All rounds in one call, as a newcomer takes them, or a reader. */
    float *first[STATE_ARRAYS] = {start.state[THETA], chance(self, 3) ? NULL : start.state[LOCAL],
                                  start.state[MOMENTUM]};
    open_views(self, ~0U, first);
    apply_steps(self, self->steps, ROUNDS);
    float *theta = self->sites[0].state[THETA];
    close_views(self,
                (float *[STATE_ARRAYS]){theta, has_trained ? idle.state[LOCAL] : theta,
                                        self->sites[0].state[MOMENTUM]},
                "apply of all rounds");

    for (int round = 0; round < ROUNDS; round++)
        for (size_t i = 0; i < self->steps[round].count; i++)
            free((void *)self->log[round].updates[i].data);
    for (size_t i = 0; i < self->site_count; i++)
        free_site(&self->sites[i]);
    free_site(&start);
    free_site(&idle);
    free(self);
}

bool updates_match_definition(const char *isa, int trials) {
    int before = failed_expectations();
    setenv("PULSELOCO_ISA", isa, 1);
    for (int threads = 1; threads <= 4; threads++) {
        pulse_updater *updater;
        if (!EXPECT_OK(pulse_updater_create(threads, &updater)))
            break;
        /* The kind of data goes by the seed, so a step of 13 gives each kind some large models. */
        for (int seed = threads - 1; seed < trials; seed += 4)
            run_update_trial(updater, &on_host, (uint64_t)seed, seed % 13 == 0 ? 300000 : 5000);
        for (int seed = threads - 1; seed < trials / 2; seed += 4)
            run_replay_trial(updater, &on_host, (uint64_t)seed, seed % 13 == 0 ? 140000 : 3000);
        pulse_updater_destroy(updater);
    }
    return failed_expectations() == before;
}
