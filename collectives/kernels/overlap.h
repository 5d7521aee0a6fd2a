/* The arithmetic that an overlapped outer step adds to an ordinary one, for the host and the GPU.
 *
 * The round sees only the residual, which holds all of s. The local weights go on training from
 * theta - s, a point that can be computed again at any time, so no copy of them is kept. There are
 * no products here for a compiler to fuse. */
#ifndef PL_OVERLAP_H
#define PL_OVERLAP_H

#include "base/host_device.h"

/* The passes over the elements, in the order in which they run. */
typedef enum pl_overlap_pass {
    PL_CHECK_RANGE,      /* writes nothing */
    PL_TAKE_GRADIENT,    /* residual = s, and local = theta - s */
    PL_MEASURE_PROGRESS, /* before commit: local = (theta - s) - local */
    PL_ADD_PROGRESS,     /* after commit: local = theta - local */
    PL_RETURN_GRADIENT   /* in place of commit: residual = the part of s that local does not show */
} pl_overlap_pass;

PL_HOST_DEVICE float pl_overlap_local(pl_overlap_pass pass, float theta, float local,
                                      float residual) {
    return pass == PL_TAKE_GRADIENT      ? theta - ((theta - local) + residual)
           : pass == PL_MEASURE_PROGRESS ? (theta - residual) - local
                                         : theta - local;
}

PL_HOST_DEVICE float pl_overlap_residual(pl_overlap_pass pass, float theta, float local,
                                         float residual) {
    return pass == PL_TAKE_GRADIENT ? (theta - local) + residual
                                    : residual - (theta - (theta - residual));
}

#endif
