#include "support/weights.h"

#include <stdlib.h>

#include "base/bytes.h"

static const char *const names[MOST_WEIGHTS] = {"embed", "0.q",    "0.k", "0.v",  "0.up",  "0.down",
                                                "1.q",   "1.k",    "1.v", "1.up", "größe", "重み",
                                                "",      "a/../b", "0:",  "head"};

static size_t width_of(pulse_dtype dtype) {
    static const uint8_t widths[] = {0, 2, 2, 4, 8, 1, 1, 1, 1, 2, 2, 4, 4, 8, 8, 1};
    return dtype == PULSE_F32_AS_BF16 ? 4 : widths[dtype];
}

size_t tensor_bytes(const pulse_tensor *tensor) {
    return tensor->count * width_of(tensor->dtype);
}

static void add_tensor(weights *self, rng *random, size_t count, pulse_dtype dtype) {
    size_t width = width_of(dtype);
    uint8_t *data = allocate(count, width);
    bool is_noise = dtype != PULSE_BF16 && dtype != PULSE_F32;
    for (size_t i = 0; i < count; i++) {
        uint32_t weight = random_below(random, 50) ? pl_bits(0.027F * random_normal(random)) : 0;
        pl_store_element(data, i, width,
                         is_noise ? random_bits(random) : weight >> (32 - 8 * width));
    }
    self->tensors[self->count] = (pulse_tensor){names[self->count], data, count, dtype};
    self->count++;
}

weights random_weights(uint64_t seed, size_t most) {
    rng random = {seed};
    weights self = {0};
    for (size_t left = 1 + random_below(&random, MOST_WEIGHTS); left > 0; left--) {
        size_t bound = random_below(&random, 4) == 0 ? most : random_below(&random, 3) ? 3000 : 3;
        add_tensor(&self, &random, random_below(&random, bound),
                   random_below(&random, 3) ? (pulse_dtype)(1 + random_below(&random, PULSE_BOOL))
                                            : PULSE_BF16);
    }
    return self;
}

weights model_weights(const size_t *counts) {
    rng random = {1};
    weights self = {0};
    for (; *counts; counts++)
        add_tensor(&self, &random, *counts, PULSE_BF16);
    return self;
}

weights copy_weights(const weights *from) {
    weights self = *from;
    for (pulse_tensor *t = self.tensors; t < self.tensors + self.count; t++)
        t->data = memcpy(allocate(1, tensor_bytes(t)), t->data, tensor_bytes(t));
    return self;
}

void free_weights(weights *self) {
    for (size_t i = 0; i < self->count; i++)
        free(self->tensors[i].data);
}

static uint64_t changed(rng *random, size_t way, size_t i, size_t width, uint64_t old) {
    switch (way) {
    case 1:
        return random_below(random, 100) ? old : old + random_below(random, 5) - 2;
    case 2:
        return i / 300 % 7 == 3 ? old - 1 : old;
    case 3:
        return random_below(random, 20) ? old : random_bits(random);
    case 4:
        return random_below(random, 10) ? old + random_below(random, 2000) - 1000 : old;
    case 5:
        return random_bits(random);
    case 6:
        return 0;
    case 7: /* the largest delta, which is a float's sign */
        return random_below(random, 5000) ? old : old ^ UINT64_C(1) << (8 * width - 1);
    default:
        return old;
    }
}

void scramble_weights(weights *self, uint64_t seed) {
    rng random = {~seed};
    for (const pulse_tensor *t = self->tensors; t < self->tensors + self->count; t++) {
        size_t way = random_below(&random, 8);
        size_t width = width_of(t->dtype);
        for (size_t i = 0; i < t->count; i++)
            pl_store_element(t->data, i, width,
                             changed(&random, way, i, width, pl_load_element(t->data, i, width)));
    }
}

void train_weights(weights *self, uint64_t seed, double share) {
    rng random = {seed};
    for (const pulse_tensor *t = self->tensors; t < self->tensors + self->count; t++) {
        uint16_t *all = t->data;
        for (size_t i = 0; i < t->count; i++) {
            /* A master somewhere in the weight's cell. */
            uint32_t master =
                ((uint32_t)all[i] << 16) + (uint32_t)random_below(&random, 0xFFFF) - 0x7FFF;
            float moved = pl_float(master) + (float)(3.4e-5 * share) * random_normal(&random);
            all[i] = all[i] << 1 & 0xFFFF ? (uint16_t)((pl_bits(moved) + 0x8000) >> 16) : all[i];
        }
    }
}

bool same_weights(const weights *a, const weights *b) {
    bool same = a->count == b->count;
    for (size_t i = 0; same && i < a->count; i++)
        same = memcmp(a->tensors[i].data, b->tensors[i].data, tensor_bytes(&a->tensors[i])) == 0;
    return same;
}

pulse_patch *diff_weights(pulse_sync *sync, const weights *base, const weights *next) {
    pulse_patch *patch;
    EXPECT_OK(pulse_sync_diff(sync, base ? base->tensors : NULL, base ? base->count : 0,
                              next->tensors, next->count, 100, 101, &patch));
    return patch;
}

pulse_status apply_to(pulse_sync *sync, const pulse_patch *patch, const weights *target) {
    return pulse_sync_apply(sync, patch, target->tensors, target->count);
}

bool same_patch(const pulse_patch *a, const pulse_patch *b) {
    size_t sizes[2];
    const void *first = pulse_patch_bytes(a, &sizes[0]);
    const void *second = pulse_patch_bytes(b, &sizes[1]);
    return first && second && sizes[0] == sizes[1] && memcmp(first, second, sizes[0]) == 0;
}

int write_changes(void *context, size_t tensor, const int64_t *indices, const void *values,
                  size_t count) {
    walker *self = context;
    const pulse_tensor *t = &self->target->tensors[tensor];
    size_t width = width_of(t->dtype);
    self->next_index = tensor == self->tensor ? self->next_index : 0;
    self->tensor = tensor;
    self->changes += count;
    for (size_t i = 0; i < count; i++) {
        if (!EXPECT(indices[i] >= self->next_index && (size_t)indices[i] < t->count))
            return 1;
        self->next_index = indices[i] + 1;
        pl_store_element(t->data, (size_t)indices[i], width, pl_load_element(values, i, width));
    }
    return 0;
}
