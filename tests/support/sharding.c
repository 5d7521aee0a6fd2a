#include "support/sharding.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Returns the number of elements, which is at most `room`. One dimension takes up the slack. */
static size_t random_shape(rng *random, size_t room, int ndim, size_t *shape) {
    if (ndim == 0)
        return 1;
    size_t largest = random_below(random, (size_t)ndim);
    size_t count = 1;
    for (size_t d = 0; d < (size_t)ndim; d++) {
        size_t size = 1 + random_below(random, ndim == 2 ? 300 : 4);
        shape[d] = d == largest || size > room ? 1 : size;
        room /= shape[d];
        count *= shape[d];
    }
    shape[largest] = random_below(random, 12) ? room : 0;
    return count * shape[largest];
}

model_layout random_layout(rng *random, size_t most_elements) {
    model_layout model = {.tensors = 1 + random_below(random, MOST_TENSORS)};
    for (size_t t = 0; t < model.tensors; t++) {
        size_t left = most_elements > model.elements ? most_elements - model.elements : 1;
        size_t room = 1 + random_below(random, random_below(random, 2) ? left : 200);
        snprintf(model.all[t].name, sizeof model.all[t].name, "layers.%d.weight", (int)t);
        model.all[t].ndim = (int)random_below(random, random_below(random, 3) ? 4 : 9);
        model.all[t].first = model.elements;
        model.elements += random_shape(random, room, model.all[t].ndim, model.all[t].shape);
    }
    return model;
}

static void finish_shard(const model_layout *model, size_t tensor, rank_view *view, size_t at) {
    __typeof__(&view->blocks[0]) block = &view->blocks[at];
    int ndim = model->all[tensor].ndim ? model->all[tensor].ndim : 1;
    bool is_whole = memcmp(block->shape, block->whole, sizeof block->shape) == 0;
    view->shards[at] = (pulse_shard){.name = model->all[tensor].name,
                                     .ndim = is_whole ? model->all[tensor].ndim : ndim,
                                     .shape = block->shape,
                                     .offsets = is_whole ? NULL : block->offsets,
                                     .whole_shape = is_whole ? NULL : block->whole};
    block->count = 1;
    for (int d = 0; d < ndim; d++)
        block->count *= block->shape[d];
    block->indices = allocate(block->count + 1, sizeof(size_t));
    for (size_t i = 0; i < block->count; i++) {
        size_t rest = i;
        size_t stride = 1;
        block->indices[i] = model->all[tensor].first;
        for (int d = ndim - 1; d >= 0; rest /= block->shape[d], stride *= block->whole[d--])
            block->indices[i] += (block->offsets[d] + rest % block->shape[d]) * stride;
    }
}

/* Each rank takes a part of an earlier rank's block. */
static void cut_tensor(rng *random, const model_layout *model, size_t tensor, rank_view *views,
                       size_t ranks) {
    size_t at = views->count;
    int ndim = model->all[tensor].ndim;
    for (int d = 0; d < (ndim ? ndim : 1); d++)
        views->blocks[at].whole[d] = views->blocks[at].shape[d] =
            ndim ? model->all[tensor].shape[d] : 1;
    for (size_t rank = 1; rank < ranks; rank++) {
        rank_view *donor = &views[random_below(random, rank)];
        size_t d = ndim ? random_below(random, (size_t)ndim) : 0;
        size_t kept = random_below(random, donor->blocks[at].shape[d] + 1);
        views[rank].blocks[at] = donor->blocks[at];
        views[rank].blocks[at].offsets[d] += kept;
        views[rank].blocks[at].shape[d] -= kept;
        donor->blocks[at].shape[d] = kept;
    }
    for (size_t rank = 0; rank < ranks; rank++)
        finish_shard(model, tensor, &views[rank], views[rank].count++);
}

void cut_model(rng *random, const model_layout *model, unsigned fragment, rank_view *views,
               size_t ranks) {
    memset(views, 0, ranks * sizeof *views);
    size_t start = random_below(random, model->tensors);
    for (size_t i = start; i < start + model->tensors; i++)
        if (fragment >> i % model->tensors & 1)
            cut_tensor(random, model, i % model->tensors, views, ranks);
}

void free_view(rank_view *view) {
    for (size_t at = 0; at < view->count; at++)
        free(view->blocks[at].indices);
}

static float **buffer_of(pulse_shard *shard, int array) {
    float **const all[STATE_ARRAYS] = {&shard->theta, &shard->local, &shard->momentum,
                                       &shard->residual};
    return all[array];
}

void load_view(rank_view *view, const trial_place *place, size_t misalign, float *const *arrays) {
    for (size_t at = 0; at < view->count; at++) {
        size_t count = view->blocks[at].count;
        float *copy = allocate(count + 1, sizeof(float));
        for (int array = 0; array < STATE_ARRAYS && count > 0; array++) {
            if (!arrays[array])
                continue;
            for (size_t i = 0; i < count; i++)
                copy[i] = arrays[array][view->blocks[at].indices[i]];
            void *buffer = (char *)place->allocate(count * sizeof(float) + misalign) + misalign;
            place->copy(buffer, copy, count * sizeof(float));
            *buffer_of(&view->shards[at], array) = buffer;
        }
        free(copy);
    }
}

void expect_view(rank_view *view, const trial_place *place, size_t misalign, float *const *arrays,
                 const char *context) {
    static const char *const names[STATE_ARRAYS] = {"theta", "local", "momentum", "residual"};
    for (size_t at = 0; at < view->count; at++) {
        size_t count = view->blocks[at].count;
        const size_t *indices = view->blocks[at].indices;
        float *got = allocate(count + 1, sizeof(float));
        for (int array = 0; array < STATE_ARRAYS; array++) {
            float **buffer = buffer_of(&view->shards[at], array);
            if (!*buffer)
                continue;
            place->copy(got, *buffer, count * sizeof(float));
            size_t i = 0;
            while (i < count && memcmp((void *)&got[i], (void *)&arrays[array][indices[i]], 4) == 0)
                i++;
            if (i < count)
                EXPECT_THAT(false, "%s: %s[%zu] of %s is %a, not %a", context, names[array], i,
                            view->shards[at].name, got[i], arrays[array][indices[i]]);
            place->release((char *)*buffer - misalign);
            *buffer = NULL;
        }
        free(got);
    }
}
