/* The kinds of packet, and the sizes of the plain ones, which hold whole floats.
 * Device code includes this too. */
#ifndef PL_PLAIN_H
#define PL_PLAIN_H

#include <stddef.h>

#include "base/host_device.h"

typedef enum pl_kind {
    PL_INDICES,
    PL_BITMAP,
    PL_DENSE,
    PL_MODELLED,
    PL_PACKED,
    PL_QUANTA
} pl_kind;

enum {
    PL_HEAD_BOUND = 4 /* the kind and the count */
};

/* Returns the bytes of a plain packet, not counting its kind and count. */
PL_HOST_DEVICE size_t pl_plain_size(pl_kind plain, size_t words, size_t count) {
    if (plain == PL_DENSE)
        return 256 * words;
    return 4 * count + (plain == PL_BITMAP ? 8 * words : 2 * count);
}

/* Chooses the kind of a plain packet. A bitmap takes no work to write or read, so indices are
 * chosen only if they are at most half its size. */
PL_HOST_DEVICE pl_kind pl_best_plain(size_t words, size_t count) {
    if (count <= 2 * words)
        return PL_INDICES;
    size_t bitmap = PL_HEAD_BOUND + pl_plain_size(PL_BITMAP, words, count);
    return bitmap <= pl_plain_size(PL_DENSE, words, count) ? PL_BITMAP : PL_DENSE;
}

/* Returns the size of a packet's slot in device memory. The packet lies at the end of the slot,
 * which aligns all its fields. */
PL_HOST_DEVICE size_t pl_padded_packet_size(size_t size) {
    return (size + 15) / 16 * 16;
}

#endif
