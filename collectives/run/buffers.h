/* The values that each outer step sets to the sites' mean, such as running statistics. */
#ifndef PL_RUN_BUFFERS_H
#define PL_RUN_BUFFERS_H

#include "run/model.h"

/* Each array has the values of all buffers, end to end. */
typedef struct pl_buffers {
    float *shared; /* the last mean */
    float *base;   /* this rank's own, when they were last sent or set */
} pl_buffers;

bool pl_init_buffers(pl_buffers *buffers, const pl_manifest *manifest, const pl_model *model,
                     pl_error *error);
void pl_free_buffers(pl_buffers *buffers);

/* Copies the model's values to `base`. */
void pl_read_buffers(pl_buffers *buffers, const pl_manifest *manifest, const pl_model *model);
/* Sets `shared` to the mean of the values that the updates of a round have. */
void pl_average_buffers(pl_buffers *buffers, const pl_manifest *manifest, const float *scales,
                        const pl_span *values, size_t count);
/* Sets the model's values to `shared`, plus their change since `base`. */
void pl_write_buffers(pl_buffers *buffers, const pl_manifest *manifest, const pl_model *model);

#endif
