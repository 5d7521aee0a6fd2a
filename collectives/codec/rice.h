/* Codes a subset of `size` items as Rice-coded gaps. The low bits and the unary parts are stored
 * apart, so that neither loop waits on the other, and so that parameter 0 is a plain bitmap. */
#ifndef PL_RICE_H
#define PL_RICE_H

#include "codec/packing_fit.h"
#include "kernels/kernels.h"

/* In the functions below, `set` and `scratch` each have size / 64 + 2 words. In `set`, the bits
 * from `size` to the end of that word are zero. */

/* Writes the subset, which has `count` members, and returns the end. It may change `set`. The
 * output is at most 16 bytes plus the lesser of 20 bits per member and 1.25 bits per item, and 8
 * bytes past it may be overwritten. */
uint8_t *pl_rice_write(const pl_kernels *kernels, uint64_t *set, size_t size, size_t count,
                       uint64_t *scratch, uint8_t *out);

/* Sets *members to the number of members. Returns false if the bytes are malformed. */
bool pl_rice_read(const pl_kernels *kernels, pl_span *packet, uint64_t *set, size_t size,
                  size_t *members, uint64_t *scratch);

/* Lists a subset of `count` members. Returns false unless it is valid, and coded as their gaps. */
bool pl_rice_list(const pl_kernels *kernels, pl_span *packet, size_t count, uint16_t *places,
                  size_t size, uint64_t *scratch);

#endif
