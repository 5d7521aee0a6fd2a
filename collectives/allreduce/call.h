/* The arguments of every all-reduce entry point in one common form, and their validation. */
#ifndef PL_CALL_H
#define PL_CALL_H

#include "allreduce/names.h"
#include "base/workspace.h"
#include "kernels/kernels.h"

/* A call's arguments, before they have been checked. */
typedef struct pl_call {
    bool is_step;      /* `list` has pulse_outer_step_tensor, not pulse_allreduce_tensor */
    bool is_list;      /* error messages give the tensor's index */
    bool lacks_round;  /* a nonblocking call was given NULL for `round` */
    bool is_allgather; /* `list` has bytes, and the fields after `count` are unused */
    const void *list;
    size_t count;
    pulse_op op;
    float lr;
    float mu;
    /* NULL for host memory. Otherwise it returns the communicator's device back end, which it
     * creates on first use. On failure it returns NULL and sets the error. */
    struct pl_backend *(*device_backend)(pulse_comm *comm, pl_error *error);
    void *stream; /* the CUDA stream of a device call */
} pl_call;

static inline pl_call pl_allreduce_call(const pulse_allreduce_tensor *tensors, size_t count,
                                        bool is_list, pulse_op op) {
    return (pl_call){.is_list = is_list, .list = tensors, .count = count, .op = op};
}

static inline pl_call pl_step_call(const pulse_outer_step_tensor *tensors, size_t count,
                                   bool is_list, float lr, float mu) {
    return (pl_call){.is_step = true,
                     .is_list = is_list,
                     .list = tensors,
                     .count = count,
                     .op = PULSE_MEAN,
                     .lr = lr,
                     .mu = mu};
}

typedef struct pl_tensor {
    pl_arrays arrays;
    size_t first; /* the index of its first element, with all tensors laid out in a row */
    size_t count;
} pl_tensor;

typedef struct pl_tensors {
    pl_form form;
    bool is_list;
    pl_tensor *items;
    size_t count;
    size_t elements;
    size_t extent; /* the length of that row, which is `elements` plus any gaps */
    pl_buffer memory;
    pl_names names; /* none, or one for each tensor of a list; they outlast the round */
} pl_tensors;

/* Checks the call, and copies its list into `tensors`, whose memory is reused. The tensors lie end
 * to end, unless `dithered` is set and the call has weights. Then each starts at a whole word, so
 * that the rule's blocks are words. */
bool pl_accept_call(const pl_call *call, bool dithered, pl_tensors *tensors,
                    pl_workspace *workspace, pl_error *error);

/* Finds the first out-of-range element at or after `first`, and sets an error that names it. Always
 * returns false. */
bool pl_blame_range(const pl_tensors *tensors, size_t first, int rank, pl_error *error);

/* Sets the error for a value that the gate found out of range, and that has changed since. */
bool pl_blame_change(int rank, pl_error *error);

/* Fails if element i of a tensor is out of range. `values` points at that element in each array, or
 * at copies of it. */
bool pl_check_element(const pl_tensors *tensors, size_t tensor, size_t i, pl_arrays values,
                      int rank, pl_error *error);

/* The name of one of the caller's buffers in error messages, such as "tensors[2].theta". */
typedef struct pl_label {
    char text[128];
} pl_label;

pl_label pl_name(const pl_tensors *tensors, size_t tensor, unsigned array);

/* A hash of the tensors' counts and names, in order. */
uint64_t pl_hash_boundaries(const pl_kernels *kernels, const pl_tensors *tensors);

/* Returns the index of the tensor that holds an element, or the last index if the element is past
 * the end. */
size_t pl_tensor_at(const pl_tensors *tensors, size_t element);

#endif
