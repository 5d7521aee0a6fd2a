/* The checkpoints that the benchmarks of PULSESync make patches from. */
#ifndef CHECKPOINT_H
#define CHECKPOINT_H

#include <stdint.h>

#include "pulseloco_sync.h"
#include "workload.h"

enum {
    TENSORS = 32
};

/* Casts the workload's theta to BF16 in `base`, and its local weights in `next`. Returns how many
 * elements differ: about the density that the workload was made with. */
size_t cast_checkpoints(const workload *data, size_t count, uint16_t *base, uint16_t *next);

/* Describes `count` elements, a multiple of TENSORS, as that many named tensors of equal size. */
void list_tensors(void *data, size_t count, pulse_dtype dtype, pulse_tensor tensors[TENSORS]);

#endif
