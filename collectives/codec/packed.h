/* Writes and reads what follows the head of a packed packet. Neither direction reads theta. */
#ifndef PL_PACKED_H
#define PL_PACKED_H

#include "codec/coder.h"

/* Returns the most bytes that pl_write_packed may write. */
size_t pl_packed_bound(size_t words, size_t count);

/* Returns the end of the output, or NULL if out of memory. There must be at least one entry. */
uint8_t *pl_write_packed(pl_codec *codec, size_t words, pl_sparse entries, uint8_t *out,
                         pl_error *error);

/* Fills the mask and the values, given the count from the packet's head. */
bool pl_read_packed(pl_codec *codec, size_t words, pl_span packet, pl_sparse entries,
                    pl_error *error);

/* Does the same, but lists the positions in place of the mask. Returns false unless the packet is
 * valid, and its positions are gaps. */
bool pl_list_packed(const pl_kernels *kernels, size_t words, pl_span packet, pl_sparse entries,
                    uint16_t *places);

#endif
