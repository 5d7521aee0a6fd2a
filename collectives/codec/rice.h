/* A subset of `size` items as Rice-coded gaps. Low bits and unary parts are stored apart, so that
 * neither loop waits on the other, and so that parameter 0 is a plain bitmap. */
#ifndef PL_RICE_H
#define PL_RICE_H

#include "kernels/kernels.h"

/* `set` and `scratch` each have size / 64 + 2 words. Bits of `set` from `size` to the end of that
 * word are zero. */

/* May change `set`. Writes at most 16 bytes and the lesser of 20 bits a member and 1.25 bits an
 * item, and may scribble 8 more. Returns the end. */
uint8_t *pl_rice_write(const pl_kernels *kernels, uint64_t *set, size_t size, uint64_t *scratch,
                       uint8_t *out);

/* Returns false if the bytes are malformed. */
bool pl_rice_read(const pl_kernels *kernels, pl_span *packet, uint64_t *set, size_t size,
                  uint64_t *scratch);

#endif
