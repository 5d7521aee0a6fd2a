#include "transport/link.h"

#include <inttypes.h>
#include <math.h>
#include <sched.h>

#include "base/clock.h"

static void give_up(pl_link *link) {
    if (link->in_flight && link->transport.cancel)
        link->in_flight = link->transport.cancel(link->transport.context) != PULSE_OK;
}

static void transport_failed(pl_link *link, pulse_status status) {
    const pulse_transport *transport = &link->transport;
    const char *reason = transport->last_error ? transport->last_error(transport->context) : NULL;
    bool late = status == PULSE_ERROR_TIMEOUT;
    pl_fail(&link->error, late ? status : PULSE_ERROR_TRANSPORT, "rank %d: the transport %s%s%s",
            transport->rank, late ? "timed out" : "failed", reason ? ": " : "",
            reason ? reason : "");
    give_up(link);
}

void pl_link_start(pl_link *link) {
    if (link->transport.ranks == 1)
        return;
    link->shipment->exchange.timeout_ms = link->timeout_ms;
    pulse_status status = link->transport.start(link->transport.context, &link->shipment->exchange);
    link->in_flight = status == PULSE_OK && link->transport.test;
    link->waited = 0;
    link->last_poll = pl_now();
    if (status != PULSE_OK)
        transport_failed(link, status);
}

static bool pending(const pl_link *link) {
    return link->in_flight && link->error.status == PULSE_OK;
}

void pl_link_nudge(pl_link *link) {
    if (!pending(link))
        return;
    int done = 0;
    pulse_status status = link->transport.test(link->transport.context, &done);
    if (status != PULSE_OK)
        transport_failed(link, status);
    else
        link->in_flight = !done;
    link->last_poll = pl_now();
}

bool pl_link_poll(pl_link *link) {
    double previous = link->last_poll;
    pl_link_nudge(link);
    if (!pending(link))
        return true;
    /* A transport that is not called may not advance, so one long gap proves nothing. */
    double timeout = link->timeout_ms ? 1e-3 * (double)link->timeout_ms : INFINITY;
    link->waited += fmin(link->last_poll - previous, timeout / 8);
    if (link->waited < timeout)
        return false;
    pl_fail(&link->error, PULSE_ERROR_TIMEOUT,
            "rank %d: no progress for %" PRId64 " ms (timeout_ms); another rank is dead, cut off "
            "or late",
            link->transport.rank, link->timeout_ms);
    give_up(link);
    return true;
}

/* MPI moves data only while it is called, so sleeping costs speed on a fast link. Spinning costs
 * a core, which matters beside training, and while a rank is minutes late. */
void pl_link_pause(const pl_link *link, bool in_background) {
    if (link->waited < (in_background ? 1e-4 : 0.05))
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = link->waited < 1 ? 50000 : 500000}, NULL);
}
