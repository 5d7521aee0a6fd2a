#ifndef BENCH_OPTIONS_H
#define BENCH_OPTIONS_H

#include <stdbool.h>

#include "pulseloco.h"

typedef struct options {
    size_t min_size; /* bytes */
    size_t max_size;
    int iterations; /* -1 chooses by size, as does warmup */
    int warmup;
    bool full;
    bool validate;
    bool json;
    bool fused;
    bool lean;
    bool updates; /* select and apply, against the fused step */
    int replay;   /* if not 0, an apply of so many rounds is timed instead */
    bool cuda;
    size_t tensors; /* 0 for one flat buffer */
    bool is_model;  /* the tensors are SmolLM2-135M's */
    double density;
    pulse_config config;
} options;

extern const char *const codec_names[];
extern const char *const algorithm_names[];

static inline int iterations_at(const options *settings, size_t size) {
    return settings->iterations > 0 ? settings->iterations : size > 1 << 20 ? 10 : 100;
}

static inline int warmup_at(const options *settings, size_t size) {
    return settings->warmup >= 0 ? settings->warmup : size > 1 << 20 ? 2 : 10;
}

/* Returns -1 to go on, or else the exit status. Prints only if `speaks`. */
int parse_options(int argc, char **argv, bool speaks, options *parsed);

#endif
