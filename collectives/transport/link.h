/* Calls a pulse_transport's callbacks, and enforces the timeout.
 *
 * Of an exchange, a transport says only whether it is done. So that a slow link is not taken for a
 * dead one, large exchanges are cut into slices. Each slice is handed to the transport as an
 * exchange of its own, and its completion counts as progress. */
#ifndef PL_LINK_H
#define PL_LINK_H

#include <stdatomic.h>

#include "base/bytes.h"
#include "base/error.h"

enum {
    PL_PAYLOAD_CHECK = 8, /* bytes that the transport adds to payload that is not empty */
    PL_MS_PER_KIB = 16    /* of the timeout, for each KiB of a slice: half a megabit a second */
};

/* A flag of the Python package's transports: each rank is a site, and is called one in messages. */
#define PL_TRANSPORT_JOINS_SITES (1U << 31)

/* Device memory that travels beside one peer's batch, and that the transport checks for damage. */
typedef struct pl_device_payload {
    size_t size;
    /* Outgoing: the parts to send end to end. Each starts and ends at a multiple of 16 bytes. */
    const pl_span *parts;
    size_t part_count;
    /* The transport sets these. */
    const uint8_t *data; /* the whole payload */
    bool damaged;
} pl_device_payload;

/* The struct around the pulse_exchange that `start` receives. The library's NCCL transport casts
 * back to it, to reach the device payloads. */
typedef struct pl_link_exchange {
    pulse_exchange exchange;
    pl_device_payload *out; /* for each rank */
    pl_device_payload *in;
    uint64_t serial;
    uint64_t oldest_in_use; /* payloads that came in this exchange or later must stay valid */
    size_t slices;          /* the same on all ranks */
    size_t slice;
} pl_link_exchange;

typedef struct pl_slice {
    size_t offset;
    size_t size;
} pl_slice;

/* Returns the part of `size` bytes that the current slice carries. A message with fewer bytes than
 * there are slices repeats some, so that a rank with little to send still takes part in every
 * slice, and sees its peers' progress. */
static inline pl_slice pl_slice_of(const pl_link_exchange *transfer, size_t size, bool is_message) {
    size_t offset = size * transfer->slice / transfer->slices;
    size_t end = size * (transfer->slice + 1) / transfer->slices;
    return (pl_slice){offset, PL_MAX(end - offset, is_message && size > 0)};
}

typedef struct pl_link {
    pulse_transport transport;
    bool carries_device_payloads; /* such a transport also cuts its own slices */
    /* The next two are allocated with the batches, since they must outlive a transport that is
     * stuck. */
    pl_link_exchange *transfer;
    size_t *slice_arrays; /* room for a slice's sizes and offsets */
    pulse_exchange unsliced;
    int64_t timeout_ms;
    uint16_t forced_slice_kib; /* if not 0; tests set it, to reach many slices with few bytes */
    pl_error error;            /* any failure is final */
    bool in_flight;            /* the transport may touch the exchange's buffers */
    size_t unsent;             /* bytes that `send` took, and that have not left yet */
    double waited;             /* seconds spent waiting since the last progress */
    double waited_at_notice;   /* when the user was last told of this wait */
    double last_poll;
    atomic_bool interrupted; /* any thread may set it, to make the link fail */
} pl_link;

/* Returns the most KiB that a rank should send or receive in one slice, given this rank's
 * timeout. */
uint16_t pl_link_slice_kib(const pl_link *link);

/* Returns the timeout, in seconds, of a rank with this slice limit; or less, if that is very long.
 */
static inline double pl_timeout_of_slice(size_t slice_kib) {
    return 1e-3 * PL_MS_PER_KIB * (double)slice_kib;
}

/* Starts the exchange in *link->transfer. */
void pl_link_start(pl_link *link);
/* Lets the exchange advance. Returns true if all its slices are done. */
bool pl_link_advance(pl_link *link);

/* These return the bytes that the transport took or gave, and 0 once the link has failed. */
size_t pl_link_send(pl_link *link, int peer, const void *data, size_t size);
size_t pl_link_receive(pl_link *link, int peer, void *data, size_t capacity);
/* Lets the streams advance, and updates link->unsent. */
void pl_link_flush(pl_link *link);

/* Restarts the timeout. */
void pl_link_note_progress(pl_link *link);
/* Call this after each poll that got nowhere. It fails the link, and returns false, if the time
 * is up or the link has been interrupted. */
bool pl_link_may_wait(pl_link *link);
/* Whether it is time to tell the user of this wait: after 30 seconds, or half the timeout if that
 * is less, and again whenever the wait has doubled. */
bool pl_link_notice_is_due(pl_link *link);
/* Gives up the processor for a time that suits how long the wait has been. If the thread has been
 * interrupted, the next pl_link_may_wait fails the link. */
void pl_link_pause(pl_link *link, bool in_background);

#endif
