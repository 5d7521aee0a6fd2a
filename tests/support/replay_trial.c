/* Many sparse steps in one pulse_apply, in which most elements only coast on their momentum. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "support/definition.h"
#include "support/update_trial.h"

enum {
    MOST_STEPS = 70,
    MOST_UPDATES = 3
};

typedef struct replay {
    pulse_updater *sender; /* on the host, wherever the replay is */
    rng random;
    size_t count;
    float *state[STATE_ARRAYS];
    pulse_step steps[MOST_STEPS];
    pulse_update updates[MOST_STEPS][MOST_UPDATES];
    float scales[MOST_STEPS][MOST_UPDATES];
} replay;

static bool chance(replay *self, size_t one_in) {
    return random_below(&self->random, one_in) == 0;
}

/* Both zeros, and now and then a value that is about to become too small to store as a momentum. */
static float draw_value(replay *self, size_t tiny_one_in) {
    const float value = random_normal(&self->random);
    if (chance(self, tiny_one_in))
        return ldexpf(value, -110 - (int)random_below(&self->random, 20));
    return value * (chance(self, 4) ? 0 : 0.01F);
}

/* Makes an update whose entries are `sent`: spread out, crowded together, or nearly everywhere. */
static pulse_update draw_update(replay *self, float *sent) {
    const size_t count = self->count;
    float *theta = allocate(2 * count, sizeof(float));
    const size_t reach = chance(self, 4) ? 1 + count / 50 : count;
    const size_t entries = chance(self, 60) ? count : random_below(&self->random, 2 + count / 100);
    memset(sent, 0, count * sizeof(float));
    for (size_t i = 0; i < entries; i++)
        sent[count - 1 - random_below(&self->random, reach)] = draw_value(self, 50);
    const pulse_shard shard = {"w", theta, sent, NULL, theta + count, 1, &count};
    pulse_selection selection;
    if (!EXPECT_OK(pulse_select(self->sender, &shard, 1, NULL, &selection)))
        abort();
    for (size_t i = 0; i < count; i++)
        sent[i] = 0 - sent[i];
    free(theta);
    const size_t size = selection.update.size;
    return (pulse_update){memcpy(allocate(size, 1), selection.update.data, size), size};
}

/* Draws a step, and takes it by the definition. One with no updates leaves the tensor out. */
static void draw_step(replay *self, size_t index, float mu) {
    static const float rates[] = {0.7F, 1, 0, -0.3F};
    pulse_step *step = &self->steps[index];
    *step =
        (pulse_step){.updates = self->updates[index],
                     .count = chance(self, 10) ? 0 : 1 + random_below(&self->random, MOST_UPDATES),
                     .scales = self->scales[index],
                     .sites = 1 + random_below(&self->random, 4),
                     .lr = rates[random_below(&self->random, 4)],
                     .mu = mu};
    step->own_count = step->count > 0 && chance(self, 3);
    float *sums = allocate(3 * self->count, sizeof(float));
    float *own = sums + self->count;
    for (size_t k = 0; k < step->count; k++) {
        float *sent = k < step->own_count ? own : own + self->count;
        self->updates[index][k] = draw_update(self, sent);
        self->scales[index][k] = chance(self, 4) ? -0.3F : 1;
        for (size_t i = 0; i < self->count; i++)
            sums[i] += self->scales[index][k] * sent[i];
    }
    float *const *state = self->state;
    for (size_t i = 0; step->count > 0 && i < self->count; i++) {
        const float progress = (state[THETA][i] - own[i]) - state[LOCAL][i];
        define_nesterov(&state[THETA][i], &state[MOMENTUM][i], sums[i] / (float)step->sites,
                        step->lr, mu);
        state[LOCAL][i] = state[THETA][i] - progress;
    }
    free(sums);
}

void run_replay_trial(pulse_updater *updater, const trial_place *place, uint64_t seed,
                      size_t most_elements) {
    static const float momenta[] = {0.9F, 0.9F, 0.5F, 1.25F, 0, -0.9F, 1e-9F};
    enum {
        KINDS = sizeof momenta / sizeof *momenta
    };
    replay *self = allocate(1, sizeof *self);
    *self = (replay){.random = {seed}};
    if (!EXPECT_OK(pulse_updater_create(1, &self->sender)))
        abort();
    const size_t count = self->count =
        most_elements - random_below(&self->random, most_elements / 2);
    for (int array = 0; array < RESIDUAL; array++) {
        self->state[array] = allocate(count, sizeof(float));
        for (size_t i = 0; i < count; i++)
            self->state[array][i] = draw_value(self, 100);
    }
    const model_layout model = {1, count, {{"w", 1, {count}, 0}}};
    rank_view views[MOST_RANKS];
    const size_t ranks = 1 + random_below(&self->random, 2);
    const size_t misalign = random_below(&self->random, 4) * place->alignment;
    cut_model(&self->random, &model, 1, views, ranks);
    for (size_t rank = 0; rank < ranks; rank++)
        load_view(&views[rank], place, misalign,
                  (float *[STATE_ARRAYS]){self->state[THETA],
                                          chance(self, 3) ? NULL : self->state[LOCAL],
                                          self->state[MOMENTUM]});

    const size_t steps = 1 + random_below(&self->random, MOST_STEPS);
    for (size_t i = 0; i < steps; i++)
        draw_step(self, i, chance(self, 40) ? 0.8F : momenta[seed % KINDS]);
    for (size_t rank = 0; rank < ranks; rank++) {
        EXPECT_OK(pulse_apply(updater, views[rank].shards, views[rank].count, self->steps, steps));
        expect_view(&views[rank], place, misalign, self->state, "a replay");
        free_view(&views[rank]);
    }
    for (size_t i = 0; i < steps; i++)
        for (size_t k = 0; k < self->steps[i].count; k++)
            free((void *)self->updates[i][k].data);
    for (int array = 0; array < RESIDUAL; array++)
        free(self->state[array]);
    pulse_updater_destroy(self->sender);
    free(self);
}
