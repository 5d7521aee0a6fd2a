#include "workload.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/data.h"
#include "support/definition.h"

static const double WEIGHT_SPREAD = 0.027;
static const double STANDARD_NOISE = 2.2e-6;

void *allocate_touched(size_t count, size_t size) {
    void *memory = reallocarray(NULL, count ? count : 1, size);
    if (!memory) {
        fprintf(stderr, "out of memory, allocating %zu items of %zu bytes\n", count, size);
        exit(1);
    }
    explicit_bzero(memory, count * size);
    return memory;
}

/* Marsaglia's polar method. */
static float normal(rng *random, double spread) {
    for (;;) {
        uint64_t bits = random_bits(random);
        double x = (int32_t)bits * 0x1p-31;
        double y = (int32_t)(bits >> 32) * 0x1p-31;
        double radius = x * x + y * y;
        if (radius > 0 && radius < 1)
            return (float)(spread * x * sqrt(-2 * log(radius) / radius));
    }
}

static bool visible(float theta, float local) {
    return define_sent(theta - local, theta, 23, 1) != 0;
}

/* By bisection on a fixed sample, so every rank finds the same. */
static double noise_for(double density) {
    enum {
        SAMPLES = 100000
    };
    double low = 1e-12;
    double high = 1;
    for (int step = 0; step < 14; step++) {
        double noise = sqrt(low * high);
        rng random = {0};
        int seen = 0;
        for (int i = 0; i < SAMPLES; i++) {
            float theta = normal(&random, WEIGHT_SPREAD);
            seen += visible(theta, theta - normal(&random, noise));
        }
        *(seen < density * SAMPLES ? &low : &high) = noise;
    }
    return high;
}

workload make_workload(size_t count, int rank, double density) {
    workload data = {allocate_touched(count, sizeof(float)), allocate_touched(count, sizeof(float)),
                     allocate_touched(count, sizeof(float))};
    double noise = density < 0    ? STANDARD_NOISE
                   : density == 0 ? 0
                   : density < 1  ? noise_for(density)
                                  : WEIGHT_SPREAD;
    rng shared = {1};
    rng own = {2 + (uint64_t)rank};
    for (size_t i = 0; i < count; i++) {
        data.theta[i] = normal(&shared, WEIGHT_SPREAD);
        do
            data.local[i] = data.theta[i] - normal(&own, noise);
        while (density >= 1 && !visible(data.theta[i], data.local[i]));
        data.grad[i] = data.theta[i] - data.local[i];
    }
    return data;
}

void free_workload(workload *data) {
    free(data->theta);
    free(data->local);
    free(data->grad);
}

size_t model_tensor_count(size_t tensor) {
    enum {
        HIDDEN = 576,
        MLP = 1536,
        QUERIES = 9 * 64,
        KEYS = 3 * 64,
        VOCABULARY = 49152
    };
    /* Every tensor has a side of HIDDEN. A layer has q, k, v, o, gate, up, down, and two norms. */
    static const size_t other_side[] = {QUERIES, KEYS, KEYS, QUERIES, MLP, MLP, MLP, 1, 1};
    if (tensor == MODEL_TENSORS - 1)
        return HIDDEN;
    return HIDDEN * (tensor == 0 ? VOCABULARY : other_side[(tensor - 1) % 9]);
}

size_t model_count(void) {
    size_t count = 0;
    for (size_t tensor = 0; tensor < MODEL_TENSORS; tensor++)
        count += model_tensor_count(tensor);
    return count;
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, ascending);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}
