/* Drives a pulse_transport through one exchange at a time, against the timeout. */
#ifndef PL_LINK_H
#define PL_LINK_H

#include "base/error.h"

typedef struct pl_link {
    pulse_transport transport;
    pulse_exchange *exchange; /* with the mailboxes, since it must outlive a stuck transport */
    int64_t timeout_ms;
    pl_error error; /* any failure is final */
    bool in_flight; /* the transport may touch the exchange's buffers */
    double waited;  /* seconds spent polling this exchange */
    double last_poll;
} pl_link;

/* Starts *link->exchange. */
void pl_link_start(pl_link *link);
/* Lets the transport advance, during work that does not count as waiting. */
void pl_link_nudge(pl_link *link);
/* Returns true once the exchange has ended, well or badly. */
bool pl_link_poll(pl_link *link);
/* Gives up the processor for a time that suits how long the exchange has taken. */
void pl_link_pause(const pl_link *link, bool in_background);

#endif
