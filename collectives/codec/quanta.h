/* Writes and reads what follows the head of a packet of quanta, the dithered rule's. The chunk must
 * have its quanta. Any value can be sent, but whole quanta take the fewest bits. */
#ifndef PL_QUANTA_H
#define PL_QUANTA_H

#include "codec/coder.h"

/* Returns the most bytes that pl_write_quanta may write. */
size_t pl_quanta_bound(size_t count);

/* Returns the end of the output, or NULL if out of memory. There must be at least one entry. */
uint8_t *pl_write_quanta(pl_codec *codec, const pl_chunk *chunk, pl_sparse entries, uint8_t *out,
                         pl_error *error);

/* Fills the mask, which must be clear, and the values, given the count from the packet's head. */
bool pl_read_quanta(pl_codec *codec, const pl_chunk *chunk, pl_span packet, pl_sparse entries,
                    pl_error *error);

#endif
