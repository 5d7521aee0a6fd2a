/* What an outer step stores of its momentum, for the host and the GPU.
 *
 * An element that is not sent has its momentum multiplied by mu in every round. Rounding would
 * then hold it at a subnormal for ever, and many processors multiply those very slowly. */
#ifndef PL_MOMENTUM_H
#define PL_MOMENTUM_H

#include <math.h>

#include "base/host_device.h"

#define PL_LEAST_MOMENTUM 0x1p-120F

PL_HOST_DEVICE float pl_stored_momentum(float momentum) {
    return fabsf(momentum) < PL_LEAST_MOMENTUM ? 0 : momentum;
}

#endif
