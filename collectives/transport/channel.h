/* What a collective call communicates through, over any pulse_transport.
 *
 * A call opens the channel with a short *opening* for all peers, and then queues messages in the
 * mailbox and reads those of its peers, without waiting for replies. Once it has read all that it
 * needs, it votes. The call succeeds on every rank if all vote yes. If any rank sets the channel's
 * error instead, every rank stops with the error of the lowest that did. */
#ifndef PL_CHANNEL_H
#define PL_CHANNEL_H

#include "transport/exchange.h"
#include "transport/stream.h"

typedef struct pl_channel {
    pl_link link;
    pl_mailbox box;
    pl_streams streams;
    pl_exchanges exchanges;
    bool uses_streams;
    bool is_open; /* a call is under way */
    double last_advance;

    /* Set this to report a failure of this rank's. After PL_STOPPED it holds the failure that all
     * ranks agree on, or the fatal one. */
    pl_error error;
    bool broken; /* a fatal error has occurred */

    uint8_t budget_shift;
    uint8_t forced_budget_shift; /* tests set it, to spend the budget with few bytes */
    pl_choice vote;
    /* What all ranks measured, up to the last call that succeeded. They all have the same. */
    pl_link_speed agreed_speed;
    bool has_lowered_budget; /* on any rank, as of that call */

    size_t stalls; /* waits for credit, each of which costs a round trip */
    uint64_t sent_at_last_stall;
} pl_channel;

typedef enum pl_progress {
    PL_PENDING,
    PL_ARRIVED,
    PL_STOPPED
} pl_progress;

/* Messages in flight are counted in `memory`. Returns false if out of memory. The channel must not
 * move afterwards. */
bool pl_channel_init(pl_channel *channel, const pulse_transport *transport, pl_workspace *memory,
                     uint64_t (*hash)(const void *data, size_t size));
void pl_channel_destroy(pl_channel *channel);

/* Lowers the budget of messages in flight to a quarter of a workspace limit, unless that is 0. */
void pl_channel_limit(pl_channel *channel, size_t workspace_limit);

/* Starts a collective call. The opening's size must be the same on all ranks, from 1 to
 * PL_OPENING_MAX. If the error is already set, the peers get that instead. */
void pl_channel_open(pl_channel *channel, const void *opening, size_t size);

/* Whether every peer's opening has arrived in the mailbox. */
bool pl_channel_has_openings(const pl_channel *channel);

/* Whether work should go on: no rank is known to have failed, and this one has not voted. */
bool pl_channel_is_working(const pl_channel *channel);

/* Returns pl_has_room, and counts a stall if there is none. */
bool pl_channel_may_send(pl_channel *channel);

/* Whether any message has still to leave this rank. */
bool pl_channel_has_unsent(const pl_channel *channel);

/* Call this once all messages have been queued and read. */
static inline void pl_channel_vote_yes(pl_channel *channel, bool flag) {
    channel->vote = flag ? PL_YES_WITH_FLAG : PL_YES;
}

/* After PL_ARRIVED, gives the flag of a rank's vote. */
static inline bool pl_channel_flag(const pl_channel *channel, int rank) {
    return channel->box.peers[rank].vote == PL_YES_WITH_FLAG;
}

/* Lets the transport advance during computation. Messages that pl_peek has given stay valid. */
void pl_channel_advance(pl_channel *channel);

/* Does one piece of a call's work. Returns false if it can do none until more arrives. It is not
 * called once this rank has voted, or any has failed. */
typedef bool (*pl_step)(void *context);

/* Alternates between `step` and communication, for as long as either gets anywhere. Never blocks,
 * unless the transport does. */
pl_progress pl_channel_run(pl_channel *channel, pl_step step, void *context);
/* Calls pl_channel_run until the collective call is over. */
pl_progress pl_channel_finish(pl_channel *channel, pl_step step, void *context);

/* How far sending runs beside computing, from 0 (they take turns) to 1. */
double pl_channel_overlap(const pl_channel *channel);

/* Returns the round trips that the last call needed one after another, if its messages took
 * `crossings` one-way trips before the vote. */
double pl_channel_round_trips(const pl_channel *channel, size_t crossings);

#endif
