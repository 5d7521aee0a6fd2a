/* Drives a pulse_transport through one exchange at a time, against the timeout. */
#ifndef PL_LINK_H
#define PL_LINK_H

#include "base/bytes.h"
#include "base/error.h"

enum {
    PL_PIECES = 2,
    PL_CARGO_CHECK = 8 /* bytes that the transport adds to cargo that is not empty */
};

/* Device memory that travels beside one message, and that the transport checks for damage. Each
 * piece starts and ends at a multiple of 16 bytes. */
typedef struct pl_cargo {
    pl_span pieces[PL_PIECES];
    bool damaged;
} pl_cargo;

static inline size_t pl_cargo_size(const pl_cargo *cargo) {
    return cargo->pieces[0].size + cargo->pieces[1].size;
}

/* What `start` is really given, for a transport of our own that knows to look. */
typedef struct pl_shipment {
    pulse_exchange exchange;
    const pl_cargo *out; /* for each rank */
    /* The sizes are set, and the transport finds room that outlives the next exchange. */
    pl_cargo *in;
    pl_error *error; /* for a failure that does not stop this exchange */
} pl_shipment;

typedef struct pl_link {
    pulse_transport transport;
    bool carries_cargo;
    pl_shipment *shipment; /* with the mailboxes, since it must outlive a stuck transport */
    int64_t timeout_ms;
    pl_error error; /* any failure is final */
    bool in_flight; /* the transport may touch the exchange's buffers */
    double waited;  /* seconds spent polling this exchange */
    double last_poll;
} pl_link;

/* Starts *link->shipment. */
void pl_link_start(pl_link *link);
/* Lets the transport advance, during work that does not count as waiting. */
void pl_link_nudge(pl_link *link);
/* Returns true once the exchange has ended, well or badly. */
bool pl_link_poll(pl_link *link);
/* Gives up the processor for a time that suits how long the exchange has taken. */
void pl_link_pause(const pl_link *link, bool in_background);

#endif
