/* The body of a batch: the messages that one rank sends to another in one exchange.
 *
 * Each message is preceded by a byte that gives its lane and whether it has a device payload, by
 * its size, and by the payload's size if there is one. */
#ifndef PL_BATCH_H
#define PL_BATCH_H

#include "transport/link.h"
#include "transport/mailbox.h"

typedef struct pl_batch_extent {
    size_t size;
    size_t with_payload;
    size_t parts; /* messages that have a payload */
} pl_batch_extent;

/* Measures the first messages for a peer: as many as `most` bytes hold, and one at least. */
pl_batch_extent pl_measure_batch(const pl_mailbox *box, int peer, size_t most);

/* Moves the messages that were measured as `size` bytes into `body`, and lists their payloads in
 * `parts`. Lowers *oldest_window to the lowest of those payloads' tags. */
pl_device_payload pl_write_batch(pl_mailbox *box, int peer, uint8_t *body, size_t size,
                                 pl_span *parts, uint64_t *oldest_window);

/* Queues the messages of a peer's batch, with `tag` as their payload_tag. Any bytes are safe: a
 * failure sets the mailbox's error. */
bool pl_read_batch(pl_mailbox *box, int peer, pl_span body, pl_span payload, uint64_t tag);

#endif
