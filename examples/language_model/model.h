/* A byte-level language model: embeddings of the last CONTEXT bytes, then three dense layers. */
#ifndef MODEL_H
#define MODEL_H

#include <stddef.h>
#include <stdint.h>

enum {
    BYTES = 256,
    CONTEXT = 8,
    EMBEDDING = 16,
    INPUTS = CONTEXT * EMBEDDING,
    HIDDEN = 256,
    BATCH = 32,
    PARAMETERS = BYTES * EMBEDDING + (INPUTS + 1) * HIDDEN + (HIDDEN + 1) * (HIDDEN + BYTES)
};

/* Each example points at CONTEXT bytes, and the byte to predict follows them. */
typedef struct batch {
    const uint8_t *examples[BATCH];
} batch;

void model_init(float *weights);

/* The weights that a BF16 forward pass sees. */
void model_cast(const float *weights, float *cast);

/* The mean loss in nats a byte, with activations rounded to BF16. Also writes the gradient, unless
 * that is NULL. */
double model_loss(const float *cast, const batch *data, float *gradient);

typedef struct adamw {
    float first[PARAMETERS];
    float second[PARAMETERS];
    int steps;
} adamw;

void adamw_step(adamw *state, float *weights, const float *gradient, float lr);

#endif
