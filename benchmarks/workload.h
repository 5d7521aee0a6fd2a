/* The standard workload: theta ~ N(0, 0.027^2), and on each rank local = theta - N(0, noise^2) and
 * grad = theta - local, in FP32. At the standard noise, 5% of the entries are visible. */
#ifndef WORKLOAD_H
#define WORKLOAD_H

#include <stdbool.h>
#include <stddef.h>

#define STANDARD_COUNT ((size_t)32 << 20)
#define STANDARD_DENSITY (-1.0)

typedef struct workload {
    float *theta;
    float *local;
    float *grad;
} workload;

/* Sets the noise so that this fraction is visible. A prefix of a workload is a smaller one. */
workload make_workload(size_t count, int rank, double density);
void free_workload(workload *data);

/* SmolLM2-135M's tensors: the embedding, which is also the head, 30 layers of 9, and a norm. */
#define MODEL_TENSORS ((size_t)272)
size_t model_tensor_count(size_t tensor);
size_t model_count(void);

/* Zeroed, with its pages in place. Ends the process if there is no memory. */
void *allocate_touched(size_t count, size_t size) __attribute__((returns_nonnull));

/* Sorts the values. */
double median(double *values, size_t count);

#endif
