/* Seeded weights and updates. */
#ifndef DATA_H
#define DATA_H

#include <stddef.h>
#include <stdint.h>

typedef struct rng {
    uint64_t state;
} rng;

uint64_t random_bits(rng *random);
size_t random_below(rng *random, size_t bound);
/* Near enough to a unit normal. */
float random_normal(rng *random);

typedef enum data_kind {
    DATA_TRAINING, /* as in RL: about 5% visible, on theta's grid */
    DATA_STILL,    /* no update at all */
    DATA_RARE,     /* a large update in one of 500 elements */
    DATA_HALF,     /* a large update in half of them */
    DATA_DENSE,    /* a large update in all */
    DATA_TIES,     /* weights and updates that land on rounding ties, or one unit beside them */
    DATA_TINY,     /* subnormals and both zeros */
    DATA_WILD,     /* any bits below 2^80 */
    DATA_KINDS
} data_kind;

float random_weight(rng *random, data_kind kind);
/* A trainer's weight after its local steps from theta. */
float random_local(rng *random, data_kind kind, float theta);

#endif
