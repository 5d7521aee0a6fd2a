/* A site with two whole tensors in host memory, for tests that look at its buffers. */
#ifndef SITE_H
#define SITE_H

#include <stdlib.h>
#include <string.h>

#include "support/sharding.h"

enum {
    FIRST_COUNT = 70000,
    SECOND_COUNT = 150,
    SITE_COUNT = FIRST_COUNT + SECOND_COUNT
};

typedef struct site {
    float state[STATE_ARRAYS][SITE_COUNT];
    pulse_shard shards[2];
} site;

static inline void list_shards(site *self) {
    static const size_t shapes[2][2] = {{700, 100}, {3, 50}};
    for (size_t t = 0, first = 0; t < 2; t++, first += FIRST_COUNT)
        self->shards[t] = (pulse_shard){.name = t ? "head" : "body",
                                        .theta = self->state[THETA] + first,
                                        .local = self->state[LOCAL] + first,
                                        .momentum = self->state[MOMENTUM] + first,
                                        .residual = self->state[RESIDUAL] + first,
                                        .ndim = 2,
                                        .shape = shapes[t]};
}

/* It has trained, and all sites have the same theta. Free it with free. */
static inline site *make_site(uint64_t seed) {
    site *self = allocate(1, sizeof *self);
    rng shared = {0};
    rng own = {1 + seed};
    for (size_t i = 0; i < SITE_COUNT; i++) {
        self->state[THETA][i] = random_weight(&shared, DATA_TRAINING);
        self->state[LOCAL][i] = random_local(&own, DATA_TRAINING, self->state[THETA][i]);
    }
    list_shards(self);
    return self;
}

static inline site *copy_site(const site *original) {
    site *self = memcpy(allocate(1, sizeof *self), original, sizeof *self);
    list_shards(self);
    return self;
}

static inline bool same_state(const site *a, const site *b) {
    return memcmp((const void *)a->state, (const void *)b->state, sizeof a->state) == 0;
}

/* Selects, and returns a copy of the update for the caller to free. */
static inline pulse_update select_copy(pulse_updater *updater, site *self, const pulse_rule *rule) {
    pulse_selection selection;
    if (!EXPECT_OK(pulse_select(updater, self->shards, 2, rule, &selection)))
        abort();
    size_t size = selection.update.size;
    return (pulse_update){memcpy(allocate(size, 1), selection.update.data, size), size};
}

#endif
