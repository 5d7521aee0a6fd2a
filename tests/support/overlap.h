/* Checks overlapped outer steps against blocking ones on the host, wherever their buffers lie. */
#ifndef OVERLAP_H
#define OVERLAP_H

#include <string.h>

#include "support/trainer.h"

typedef struct overlap_place {
    pulse_status (*begin)(const pulse_outer_step_tensor *tensors, size_t count, pulse_comm *comm,
                          pulse_round **round);
    void *(*copy)(void *to, const void *from, size_t size);
    float *memory; /* for four buffers; NULL for the host's */
} overlap_place;

/* Collective, on two ranks or more. */
void expect_overlap_works(pulse_comm *comm, const overlap_place *place, size_t count);

#endif
