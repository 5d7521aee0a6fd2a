#include "transport/channel.h"

#include <stdlib.h>

#include "base/clock.h"
#include "transport/waiting.h"

/* Seconds between polls during computation. A poll may make system calls, and under MPI those add
 * up to a tenth of a round if one follows every chunk. */
static const double ADVANCE_INTERVAL = 500e-6;

bool pl_channel_init(pl_channel *channel, const pulse_transport *transport, pl_workspace *memory,
                     uint64_t (*hash)(const void *data, size_t size)) {
    size_t ranks = (size_t)transport->ranks;
    *channel = (pl_channel){.link = {.transport = *transport},
                            .box = {.rank = transport->rank,
                                    .ranks = transport->ranks,
                                    .peers = calloc(ranks, sizeof(pl_peer)),
                                    .memory = memory,
                                    .hash = hash,
                                    .error = &channel->error},
                            .streams = {.box = &channel->box, .link = &channel->link},
                            .uses_streams = transport->send && !transport->start};
    if (transport->send)
        channel->streams.pairs = calloc(ranks, sizeof(pl_stream_pair));
    if (channel->box.peers && (channel->streams.pairs || !transport->send) &&
        pl_exchanges_init(&channel->exchanges, &channel->box, &channel->link))
        return true;
    free(channel->box.peers);
    free(channel->streams.pairs);
    return false;
}

void pl_channel_destroy(pl_channel *channel) {
    pl_clear_mailbox(&channel->box);
    pl_exchanges_destroy(&channel->exchanges);
    free(channel->box.peers);
    free(channel->streams.pairs);
}

void pl_channel_limit(pl_channel *channel, size_t workspace_limit) {
    const size_t full_budget = 128 << 20;
    channel->budget_shift = 0;
    while (workspace_limit && channel->budget_shift < PL_MOST_BUDGET_SHIFT &&
           full_budget >> channel->budget_shift > workspace_limit / 4)
        channel->budget_shift++;
}

void pl_channel_open(pl_channel *channel, const void *opening, size_t size) {
    pl_mailbox *box = &channel->box;
    pl_clear_mailbox(box);
    box->opening_size = size;
    pl_peer *own = pl_own(box);
    memcpy(own->opening, opening, size);
    own->has_opening = true;
    own->info.slice_kib = pl_link_slice_kib(&channel->link);
    own->info.budget_shift = PL_MAX(channel->budget_shift, channel->forced_budget_shift);
    channel->is_open = true;
    channel->vote = PL_NO_VOTE;
    channel->stalls = 0;
    channel->sent_at_last_stall = 0;
    pl_link_note_progress(&channel->link);
    if (channel->uses_streams)
        pl_streams_open(&channel->streams);
    else
        pl_exchanges_open(&channel->exchanges);
}

bool pl_channel_has_openings(const pl_channel *channel) {
    for (int rank = 0; rank < channel->box.ranks; rank++)
        if (!channel->box.peers[rank].has_opening)
            return false;
    return true;
}

bool pl_channel_is_working(const pl_channel *channel) {
    return channel->error.status == PULSE_OK && channel->link.error.status == PULSE_OK &&
           !channel->box.has_failure && channel->vote == PL_NO_VOTE;
}

bool pl_channel_may_send(pl_channel *channel) {
    const pl_mailbox *box = &channel->box;
    if (pl_has_room(box))
        return true;
    /* Credit comes back in parts, so the waits within one budget's worth of bytes overlap. */
    size_t budget = pl_budget_bytes(box, box->rank) * (size_t)(box->ranks - 1);
    if (channel->stalls == 0 || box->bytes_sent - channel->sent_at_last_stall >= budget) {
        channel->stalls++;
        channel->sent_at_last_stall = box->bytes_sent;
    }
    return false;
}

bool pl_channel_has_unsent(const pl_channel *channel) {
    if (!channel->uses_streams)
        return pl_exchanges_have_unsent(&channel->exchanges);
    for (int peer = 0; peer < channel->box.ranks; peer++)
        if (channel->box.peers[peer].outgoing.first)
            return true;
    return channel->link.unsent > 0;
}

void pl_channel_advance(pl_channel *channel) {
    double now = pl_now();
    if (!channel->is_open || now - channel->last_advance < ADVANCE_INTERVAL)
        return;
    channel->last_advance = now;
    if (channel->uses_streams)
        pl_streams_advance(&channel->streams);
    else
        pl_link_advance(&channel->link);
}

/* These are estimates. Even streams fall short of 1, since a link that is kept full delays the last
 * bytes whenever its rate was misjudged. Polled exchanges leave gaps between batches. */
double pl_channel_overlap(const pl_channel *channel) {
    return channel->uses_streams ? 0.8 : channel->link.transport.test ? 0.5 : 0;
}

double pl_channel_round_trips(const pl_channel *channel, size_t crossings) {
    if (channel->box.ranks == 1)
        return 0;
    return 0.5 * (double)(channel->uses_streams ? 2 * channel->stalls + crossings + 1
                                                : channel->exchanges.posted);
}

static void adopt_failure(pl_channel *channel) {
    const pl_mailbox *box = &channel->box;
    int failed = pl_first_failure(box);
    pulse_status status = box->peers[failed].status;
    /* A rank can report a timeout of its own GPU. Like any timeout, that is fatal. */
    channel->broken = status == PULSE_ERROR_TIMEOUT;
    if (failed == box->rank)
        return;
    channel->error = (pl_error){0};
    if (box->reason[0])
        pl_fail(&channel->error, status, "%s", box->reason);
    else
        pl_fail(&channel->error, status,
                "rank %d failed, and the message with its reason was damaged", failed);
}

static pl_wait wait_of(const pl_channel *channel) {
    return (pl_wait){&channel->exchanges, channel->uses_streams ? &channel->streams : NULL};
}

static pl_progress end_call(pl_channel *channel) {
    pl_progress progress = PL_STOPPED;
    channel->is_open = false;
    if (channel->link.error.status != PULSE_OK) {
        channel->error = channel->link.error;
        if (channel->error.status == PULSE_ERROR_TIMEOUT)
            pl_add_awaited(wait_of(channel), &channel->error);
        channel->broken = true;
    } else if (channel->box.has_failure) {
        adopt_failure(channel);
    } else {
        /* Damage to a spare copy of a header may have been noticed after the vote. */
        channel->error = (pl_error){0};
        channel->agreed_speed = pl_combined_speed(&channel->box);
        channel->has_lowered_budget = false;
        for (int rank = 0; rank < channel->box.ranks; rank++)
            channel->has_lowered_budget |= channel->box.peers[rank].info.budget_shift > 0;
        progress = PL_ARRIVED;
    }
    if (channel->uses_streams)
        pl_streams_discard(&channel->streams);
    pl_drop_messages(&channel->box);
    pl_exchanges_release(&channel->exchanges);
    return progress;
}

pl_progress pl_channel_run(pl_channel *channel, pl_step step, void *context) {
    for (;;) {
        bool worked = pl_channel_is_working(channel) && step(context);
        if (worked)
            pl_link_note_progress(&channel->link);
        bool is_idle = !worked || !pl_channel_is_working(channel);
        uint64_t arrivals = channel->box.arrivals;
        bool is_over = channel->uses_streams
                           ? pl_streams_poll(&channel->streams, channel->vote, !worked)
                           : pl_exchanges_poll(&channel->exchanges, channel->vote, is_idle);
        if (is_over || channel->link.error.status != PULSE_OK)
            return end_call(channel);
        if (worked || channel->box.arrivals != arrivals)
            continue;
        if (!pl_link_may_wait(&channel->link))
            return end_call(channel);
        if (pl_link_notice_is_due(&channel->link))
            pl_tell_of_wait(wait_of(channel));
        return PL_PENDING;
    }
}

pl_progress pl_channel_finish(pl_channel *channel, pl_step step, void *context) {
    pl_progress progress;
    while ((progress = pl_channel_run(channel, step, context)) == PL_PENDING)
        pl_link_pause(&channel->link, false);
    return progress;
}
