/* Seeded sets of named tensors, of every type, for PULSESync's tests. */
#ifndef WEIGHTS_H
#define WEIGHTS_H

#include "pulseloco_sync.h"
#include "support/data.h"
#include "support/expect.h"

enum {
    MOST_WEIGHTS = 16
};

typedef struct weights {
    size_t count;
    pulse_tensor tensors[MOST_WEIGHTS];
} weights;

size_t tensor_bytes(const pulse_tensor *tensor);

/* Some tensors of up to `most` elements, empty ones and scalars among them. */
weights random_weights(uint64_t seed, size_t most);
/* BF16 tensors of these sizes, with a model's values. The list ends with 0. */
weights model_weights(const size_t *counts);
weights copy_weights(const weights *from);
void free_weights(weights *self);

/* Changes each tensor in its own way: not at all, a little, in runs, wildly or wholly. */
void scramble_weights(weights *self, uint64_t seed);
/* Moves about this share of a BF16 model by a small amount, as training does. */
void train_weights(weights *self, uint64_t seed, double share);

bool same_weights(const weights *a, const weights *b);

/* Makes a patch, and expects success. With base NULL, it makes an anchor. */
pulse_patch *diff_weights(pulse_sync *sync, const weights *base, const weights *next);
pulse_status apply_to(pulse_sync *sync, const pulse_patch *patch, const weights *target);
bool same_patch(const pulse_patch *a, const pulse_patch *b);

/* A pulse_changes_fn that writes the changes into the weights, and checks their order. */
typedef struct walker {
    weights *target;
    size_t changes;
    size_t tensor;
    int64_t next_index;
} walker;

int write_changes(void *context, size_t tensor, const int64_t *indices, const void *values,
                  size_t count);

#endif
