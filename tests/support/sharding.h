/* A model's tensors, and random ways to divide them among a site's ranks. */
#ifndef SHARDING_H
#define SHARDING_H

#include "pulseloco_update.h"
#include "support/trial.h"

enum {
    MOST_TENSORS = 12,
    MOST_RANKS = 4
};

/* A model's arrays hold all its tensors, end to end. */
typedef struct model_layout {
    size_t tensors;
    size_t elements;
    struct {
        char name[24];
        int ndim;
        size_t shape[8];
        size_t first;
    } all[MOST_TENSORS];
} model_layout;

/* It may have scalars, empty tensors, and up to 8 dimensions. */
model_layout random_layout(rng *random, size_t most_elements);

enum {
    THETA,
    LOCAL,
    MOMENTUM,
    RESIDUAL,
    STATE_ARRAYS
};

/* What one rank holds. Its shards point into it, so it must not be moved. */
typedef struct rank_view {
    size_t count;
    pulse_shard shards[MOST_TENSORS];
    struct {
        size_t whole[8];
        size_t offsets[8];
        size_t shape[8];
        size_t count;
        size_t *indices; /* of its elements, in the model's arrays */
    } blocks[MOST_TENSORS];
} rank_view;

/* Cuts the tensors that have a bit in `fragment` into a block for each rank, in a random order. */
void cut_model(rng *random, const model_layout *model, unsigned fragment, rank_view *views,
               size_t ranks);
void free_view(rank_view *view);

/* Gives the shards buffers, with copies of those of the model's arrays that are not NULL. */
void load_view(rank_view *view, const trial_place *place, size_t misalign, float *const *arrays);
/* Expects the buffers to have the bits of these arrays, and frees them. */
void expect_view(rank_view *view, const trial_place *place, size_t misalign, float *const *arrays,
                 const char *context);

#endif
