#include "checkpoint.h"

#include <stdio.h>

#include "base/bytes.h"
#include "kernels/exponent_bucket.h"

size_t cast_checkpoints(const workload *data, size_t count, uint16_t *base, uint16_t *next) {
    size_t changed = 0;
    for (size_t i = 0; i < count; i++) {
        base[i] = pl_bf16_bits(pl_bits(data->theta[i]));
        next[i] = pl_bf16_bits(pl_bits(data->local[i]));
        changed += base[i] != next[i];
    }
    return changed;
}

void list_tensors(void *data, size_t count, pulse_dtype dtype, pulse_tensor tensors[TENSORS]) {
    static char names[TENSORS][16];
    size_t bytes = count / TENSORS * (dtype == PULSE_BF16 ? 2 : 4);
    for (size_t i = 0; i < TENSORS; i++) {
        snprintf(names[i], sizeof names[i], "layer.%zu", i);
        tensors[i] = (pulse_tensor){names[i], (char *)data + i * bytes, count / TENSORS, dtype};
    }
}
