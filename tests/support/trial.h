/* Runs rounds through the public API, and compares every bit with the definition. Each rank works
 * out all ranks' data from the seed, so a trial runs on any communicator. */
#ifndef TRIAL_H
#define TRIAL_H

#include "support/data.h"
#include "support/expect.h"

typedef enum trial_call {
    TRIAL_GATED,
    TRIAL_STEP,
    TRIAL_LOSSLESS
} trial_call;

typedef struct trial trial;

/* Where a trial's buffers lie, and the calls that take them. */
typedef struct trial_place {
    size_t alignment;
    void *(*allocate)(size_t size);
    void (*release)(void *memory);
    void (*copy)(void *to, const void *from, size_t size);
    /* Both lists hold the same buffers. */
    pulse_status (*call)(const trial *plan, const pulse_allreduce_tensor *reduces,
                         const pulse_outer_step_tensor *steps, pulse_comm *comm,
                         pulse_round **round);
    /* If they are set, these hold an outer step's theta, momentum and residual instead. */
    void *(*allocate_state)(size_t size);
    void (*release_state)(void *memory);
} trial_place;

extern const trial_place on_host;

struct trial {
    const trial_place *place;
    uint64_t seed;
    size_t count;
    size_t tensors; /* 0 for the flat call */
    int rounds;
    data_kind data;
    trial_call call;
    pulse_op op;
    float lr;
    float mu;
    pulse_config config;
    uint32_t lean_ranks; /* rank r's steps have no residual if bit r % 32 is set */
    bool in_place;
    bool nonblocking;  /* begin, test and commit */
    bool odd_fp_modes; /* the caller flushes subnormals and rounds upward */
    size_t misalign;   /* bytes */
};

/* Three rounds of pulse_allreduce on training-like data, at the defaults. */
trial plain_trial(size_t count);

/* Everything drawn from the seed. */
trial random_trial(uint64_t seed, size_t max_count);

/* Makes a trial use the dithered rule. */
void use_dither(trial *plan, float dither);

/* Collective. Leaves the trial's settings on the communicator. */
void run_trial(pulse_comm *comm, const trial *plan);

#endif
