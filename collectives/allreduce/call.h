/* A caller's arguments in one shape for every entry point, and their validation. */
#ifndef PL_CALL_H
#define PL_CALL_H

#include "base/workspace.h"
#include "kernels/kernels.h"

/* As the caller gave it. */
typedef struct pl_call {
    bool is_step;     /* `list` has pulse_outer_step_tensor, not pulse_allreduce_tensor */
    bool is_list;     /* messages give the tensor's number */
    bool lacks_round; /* a begin with nowhere to put its handle */
    const void *list;
    size_t count;
    pulse_op op;
    float lr;
    float mu;
} pl_call;

typedef struct pl_tensor {
    pl_arrays arrays;
    size_t first; /* its place among the elements of all tensors, laid end to end */
    size_t count;
} pl_tensor;

typedef struct pl_tensors {
    pl_form form;
    bool is_list;
    const pl_tensor *items;
    size_t count;
    size_t elements;
    pl_buffer memory;
} pl_tensors;

/* Checks the call, and copies its list into `tensors`, whose memory is reused. */
bool pl_accept_call(const pl_call *call, pl_tensors *tensors, pl_workspace *workspace,
                    pl_error *error);

/* Fails with the first element from `first` on that is out of range. */
bool pl_blame_range(const pl_tensors *tensors, size_t first, int rank, pl_error *error);

/* The index of the tensor that holds an element, or of the last tensor if it is past them all. */
size_t pl_tensor_at(const pl_tensors *tensors, size_t element);

#endif
