/* The names that the caller has given a list's tensors, with pulse_comm_set_tensor_names. */
#ifndef PL_NAMES_H
#define PL_NAMES_H

#include "base/error.h"

typedef struct pl_names {
    char **items; /* one allocation, in which the text follows the pointers */
    size_t count;
} pl_names;

/* Replaces the names with a copy of `given`. On failure the old ones stay. */
bool pl_set_names(pl_names *names, const char *const *given, size_t count, int rank,
                  pl_error *error);

/* Adds the first names to an error's text, as far as they fit. */
void pl_append_names(const pl_names *names, int rank, pl_error *error);

#endif
