#include "transport/link.h"

#include <inttypes.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/interrupt.h"

enum {
    MIN_SLICE_KIB = 4,
    FIRST_NOTICE_MS = 30000
};

static void cancel_exchange(pl_link *link) {
    if (link->in_flight && link->transport.cancel)
        link->in_flight = link->transport.cancel(link->transport.context) != PULSE_OK;
}

/* `where` is empty, or names the stream. */
static void transport_failed(pl_link *link, pulse_status status, const char *where) {
    const pulse_transport *transport = &link->transport;
    const char *reason = transport->last_error ? transport->last_error(transport->context) : NULL;
    bool late = status == PULSE_ERROR_TIMEOUT;
    if (reason && !reason[0])
        reason = NULL;
    pl_fail(&link->error, late ? status : PULSE_ERROR_TRANSPORT, "rank %d: the transport %s%s%s%s",
            transport->rank, late ? "timed out" : "failed", where, reason ? ": " : "",
            reason ? reason : "");
    cancel_exchange(link);
}

static bool fail_if_interrupted(pl_link *link) {
    if (!atomic_load(&link->interrupted))
        return false;
    pl_fail(&link->error, PULSE_ERROR_TRANSPORT,
            "rank %d was interrupted while it waited for the other ranks", link->transport.rank);
    cancel_exchange(link);
    return true;
}

uint16_t pl_link_slice_kib(const pl_link *link) {
    if (link->forced_slice_kib)
        return link->forced_slice_kib;
    int64_t kib = link->timeout_ms / PL_MS_PER_KIB;
    return link->timeout_ms ? (uint16_t)PL_MIN(PL_MAX(kib, MIN_SLICE_KIB), UINT16_MAX) : UINT16_MAX;
}

static void cut_slice(const pl_link *link) {
    const pulse_exchange *unsliced = &link->unsliced;
    size_t ranks = (size_t)link->transport.ranks;
    size_t *send_sizes = link->slice_arrays;
    size_t *send_offsets = send_sizes + ranks;
    size_t *recv_sizes = send_offsets + ranks;
    size_t *recv_offsets = recv_sizes + ranks;
    for (size_t peer = 0; peer < ranks; peer++) {
        pl_slice out = pl_slice_of(link->transfer, unsliced->send_sizes[peer], true);
        pl_slice in = pl_slice_of(link->transfer, unsliced->recv_sizes[peer], true);
        send_sizes[peer] = out.size;
        send_offsets[peer] = unsliced->send_offsets[peer] + out.offset;
        recv_sizes[peer] = in.size;
        recv_offsets[peer] = unsliced->recv_offsets[peer] + in.offset;
    }
    link->transfer->exchange = (pulse_exchange){unsliced->send, send_sizes, send_offsets,
                                                unsliced->recv, recv_sizes, recv_offsets};
}

/* Starts slices, from the current one on, until one is left in flight, one fails, or all are
 * done. */
static void start_slices(pl_link *link) {
    for (pl_link_exchange *transfer = link->transfer; transfer->slice < transfer->slices;
         transfer->slice++) {
        if (!link->carries_device_payloads)
            cut_slice(link);
        transfer->exchange.timeout_ms = link->timeout_ms;
        pulse_status status = link->transport.start(link->transport.context, &transfer->exchange);
        link->in_flight = status == PULSE_OK && link->transport.test;
        pl_link_note_progress(link);
        if (status != PULSE_OK)
            transport_failed(link, status, "");
        if (status != PULSE_OK || link->in_flight)
            return;
    }
}

void pl_link_start(pl_link *link) {
    link->unsliced = link->transfer->exchange;
    if (link->transport.ranks > 1 && !fail_if_interrupted(link))
        start_slices(link);
}

static bool works(const pl_link *link) {
    return link->error.status == PULSE_OK;
}

bool pl_link_advance(pl_link *link) {
    if (link->in_flight && works(link)) {
        int done = 0;
        pulse_status status = link->transport.test(link->transport.context, &done);
        if (status != PULSE_OK) {
            transport_failed(link, status, "");
        } else if (done) {
            link->in_flight = false;
            link->transfer->slice++;
            pl_link_note_progress(link);
            start_slices(link);
        }
    }
    return !link->in_flight && works(link);
}

/* Checks what `send` or `receive` returned, and gives the bytes that it moved. */
static size_t bytes_moved(pl_link *link, pulse_status status, int peer, size_t moved, size_t most) {
    if (status != PULSE_OK) {
        char where[48];
        snprintf(where, sizeof where, " on the connection to rank %d", peer);
        transport_failed(link, status, where);
    } else if (moved > most) {
        pl_fail(&link->error, PULSE_ERROR_TRANSPORT,
                "rank %d: the transport says that it moved %zu bytes, of at most %zu",
                link->transport.rank, moved, most);
    } else if (moved > 0) {
        pl_link_note_progress(link);
    }
    return works(link) ? moved : 0;
}

size_t pl_link_send(pl_link *link, int peer, const void *data, size_t size) {
    if (!works(link))
        return 0;
    size_t taken = 0;
    pulse_status status = link->transport.send(link->transport.context, peer, data, size, &taken);
    taken = bytes_moved(link, status, peer, taken, size);
    link->unsent += taken;
    return taken;
}

size_t pl_link_receive(pl_link *link, int peer, void *data, size_t capacity) {
    if (!works(link))
        return 0;
    size_t got = 0;
    pulse_status status =
        link->transport.receive(link->transport.context, peer, data, capacity, &got);
    return bytes_moved(link, status, peer, got, capacity);
}

void pl_link_flush(pl_link *link) {
    size_t unsent = 0;
    pulse_status status = works(link) && link->transport.progress
                              ? link->transport.progress(link->transport.context, &unsent)
                              : PULSE_OK;
    if (status != PULSE_OK)
        transport_failed(link, status, "");
    else if (unsent < link->unsent)
        pl_link_note_progress(link);
    link->unsent = unsent;
}

void pl_link_note_progress(pl_link *link) {
    link->waited = link->waited_at_notice = 0;
    link->last_poll = pl_now();
}

bool pl_link_may_wait(pl_link *link) {
    if (!works(link) || fail_if_interrupted(link))
        return false;
    double previous = link->last_poll;
    link->last_poll = pl_now();
    /* A transport may not advance while it is not polled, so one long gap between polls counts for
     * at most an eighth of the timeout. */
    double timeout = link->timeout_ms ? 1e-3 * (double)link->timeout_ms : INFINITY;
    link->waited += fmin(link->last_poll - previous, timeout / 8);
    if (link->waited < timeout)
        return true;
    pl_fail(&link->error, PULSE_ERROR_TIMEOUT,
            "rank %d: no progress for %" PRId64 " ms (timeout_ms)", link->transport.rank,
            link->timeout_ms);
    cancel_exchange(link);
    return false;
}

bool pl_link_notice_is_due(pl_link *link) {
    int64_t first_ms =
        link->timeout_ms ? PL_MIN(link->timeout_ms / 2, FIRST_NOTICE_MS) : FIRST_NOTICE_MS;
    if (link->waited <= fmax(1e-3 * (double)first_ms, 2 * link->waited_at_notice))
        return false;
    link->waited_at_notice = link->waited;
    return true;
}

/* MPI moves data only while it is called, so sleeping costs speed on a fast link. Spinning costs
 * a core, which matters beside training, and while a rank is minutes late. */
void pl_link_pause(pl_link *link, bool in_background) {
    if (pl_interrupted())
        atomic_store(&link->interrupted, true);
    else if (link->waited < (in_background ? 1e-4 : 0.05))
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = link->waited < 1 ? 50000 : 500000}, NULL);
}
