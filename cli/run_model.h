/* A run's whole model in this process's memory, which replay brings to a round. */
#ifndef CLI_RUN_MODEL_H
#define CLI_RUN_MODEL_H

#include "run_reader.h"

/* A zero-initialised one may be closed. */
typedef struct run_model {
    pulse_run *run;
    /* In the manifest's order. A buffer's values are its `local`. */
    pulse_run_tensor *tensors;
    pulse_run_tensor *buffers;
    pulse_run_model model;
    float *memory;
} run_model;

/* Opens the request's run. Close the model whether or not this succeeds. */
bool open_run_model(run_model *self, const request *asked, pl_error *error);
/* As pl_read_round. The memory is taken at the first call. */
bool replay_to(run_model *self, const request *asked, uint64_t round, uint64_t check_from,
               pl_error *error);
void close_run_model(run_model *self);

#endif
