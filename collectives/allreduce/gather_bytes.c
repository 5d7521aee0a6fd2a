#include "allreduce/gather_bytes.h"

#include <stdlib.h>

#include "allreduce/traffic.h"
#include "base/clock.h"
#include "comm/agreement.h"

enum {
    LANE = 0,
    MESSAGE_BYTES = 256 << 10,
    MESSAGES_PER_BUDGET = 4,
    BACKLOG_MESSAGES = 16 /* enough to keep a stream busy from one poll to the next */
};

static const size_t MOST_BYTES = PTRDIFF_MAX / 2;

static int own_rank(const pl_gather *self) {
    return pulse_comm_rank(self->comm);
}

static int rank_count(const pl_gather *self) {
    return pulse_comm_size(self->comm);
}

bool pl_gather_init(pl_gather *gather, pulse_comm *comm) {
    *gather = (pl_gather){comm, calloc((size_t)pulse_comm_size(comm), sizeof *gather->from)};
    return gather->from != NULL;
}

void pl_gather_release(pl_gather *gather) {
    gather->is_committed = false;
    for (int rank = 0; gather->from && rank < rank_count(gather); rank++)
        pl_buffer_release(&gather->from[rank].memory, &gather->comm->workspace);
}

void pl_gather_destroy(pl_gather *gather) {
    pl_gather_release(gather);
    free(gather->from);
}

static bool check_data(const pl_gather *self, const void *data, size_t size, pl_error *error) {
    const pulse_status bad = PULSE_ERROR_ARGUMENT;
    if (size > 0 && !data)
        return pl_fail(error, bad, "rank %d: data is NULL, and size is not 0", own_rank(self));
    if (size > MOST_BYTES)
        return pl_fail(error, bad, "rank %d: size is %zu, more than memory could hold",
                       own_rank(self), size);
    for (int rank = 0; size > 0 && rank < rank_count(self); rank++) {
        const pl_buffer *old = &self->from[rank].memory;
        if ((uintptr_t)data - (uintptr_t)old->data < old->capacity)
            return pl_fail(error, bad,
                           "rank %d: data is from pulse_comm_gathered, whose memory this call "
                           "reuses; copy it first",
                           own_rank(self));
    }
    return true;
}

void pl_gather_begin(pl_gather *gather, const void *data, size_t size) {
    pulse_comm *comm = gather->comm;
    *gather = (pl_gather){comm, gather->from, .data = data, .began = pl_now()};
    for (int rank = 0; rank < rank_count(gather); rank++)
        gather->from[rank] = (pl_gathered){gather->from[rank].memory};
    check_data(gather, data, size, &comm->channel.error);
    comm->headers[own_rank(gather)] = (pl_call_header){.size = size, .collective = PL_ALLGATHER};
}

/* Makes room for a rank's bytes. Returns false until its header has come, if that is of another
 * collective, or on failure. */
static bool expect(pl_gather *self, int rank) {
    pl_channel *channel = &self->comm->channel;
    pl_gathered *from = &self->from[rank];
    if (from->is_expected || !channel->box.peers[rank].has_opening)
        return from->is_expected;
    pl_call_header header;
    memcpy(&header, channel->box.peers[rank].opening, sizeof header);
    if (header.collective != PL_ALLGATHER)
        return false;
    if (header.size > MOST_BYTES)
        return pl_fail(&channel->error, PULSE_ERROR_CORRUPT,
                       "rank %d: rank %d has announced an impossible size", own_rank(self), rank);
    from->size = header.size;
    from->is_expected =
        pl_buffer_reserve(&from->memory, from->size, &self->comm->workspace, &channel->error);
    return from->is_expected;
}

static void append(pl_gathered *to, const uint8_t *bytes, size_t size) {
    memcpy((uint8_t *)to->memory.data + to->copied, bytes, size);
    to->copied += size;
}

static bool has_backlog(const pl_mailbox *box) {
    for (int peer = 0; peer < box->ranks; peer++) {
        size_t queued = 0;
        for (const pl_message *each = box->peers[peer].outgoing.first; each;
             each = pl_next_message(each, peer))
            queued++;
        if (queued >= BACKLOG_MESSAGES)
            return true;
    }
    return false;
}

/* Credit limits what a peer must hold, and here a peer is to hold every byte. So on streams a rank
 * sends as fast as they take its bytes, and no size costs a further round trip. It waits for credit
 * only if some rank has a workspace_limit. */
static bool may_send(pl_channel *channel) {
    bool needs_credit = !channel->uses_streams || channel->has_lowered_budget ||
                        pl_own(&channel->box)->info.budget_shift > 0;
    return needs_credit ? pl_channel_may_send(channel) : !has_backlog(&channel->box);
}

/* Queues the next piece of this rank's bytes for all peers, and copies it into the result. */
static bool send_some(pl_gather *self) {
    pl_mailbox *box = &self->comm->channel.box;
    pl_gathered *own = &self->from[own_rank(self)];
    if (own->copied == own->size || !may_send(&self->comm->channel))
        return false;
    size_t most = PL_MIN(MESSAGE_BYTES, pl_budget_bytes(box, box->rank) / MESSAGES_PER_BUDGET);
    size_t size = PL_MIN(own->size - own->copied, most);
    pl_message *message = pl_new_message(box, PL_ALL_PEERS, LANE, size);
    if (message) {
        memcpy(message->data, self->data + own->copied, size);
        append(own, message->data, size);
        pl_queue_outgoing(box, message);
    }
    return true;
}

static bool receive_some(pl_gather *self, int peer) {
    pl_mailbox *box = &self->comm->channel.box;
    pl_gathered *from = &self->from[peer];
    bool received = false;
    for (const pl_message *message; (message = pl_peek(box, peer, LANE)); received = true) {
        if (message->size > from->size - from->copied || message->payload.size > 0)
            return !pl_fail(box->error, PULSE_ERROR_CORRUPT,
                            "rank %d: rank %d has sent more bytes than it announced", box->rank,
                            peer);
        append(from, message->data, message->size);
        pl_consume(box, peer, LANE);
    }
    return received;
}

static bool step(void *context) {
    pl_gather *self = context;
    pl_channel *channel = &self->comm->channel;
    if (pl_fail_if_aborted(self->comm))
        return true;
    if (!self->has_agreed && pl_channel_has_openings(channel) &&
        !(self->has_agreed = pl_compare_headers(self->comm)))
        return true;
    bool worked = false;
    bool has_all = self->has_agreed;
    for (int rank = 0; rank < rank_count(self); rank++) {
        if (expect(self, rank))
            worked |= rank == own_rank(self) ? send_some(self) : receive_some(self, rank);
        if (channel->error.status != PULSE_OK)
            return true;
        has_all &= self->from[rank].copied == self->from[rank].size;
    }
    return (has_all && pl_vote_yes_unless_held(self->comm)) || worked;
}

pl_progress pl_gather_advance(pl_gather *gather) {
    pl_channel *channel = &gather->comm->channel;
    pl_fail_if_aborted(gather->comm);
    if (!gather->has_opened)
        pl_open_with_header(gather->comm);
    gather->has_opened = true;
    pl_progress progress = pl_channel_run(channel, step, gather);
    if (progress == PL_ARRIVED) {
        gather->stats = (pulse_stats)PULSE_STATS_INIT;
        gather->stats.algorithm = PULSE_ALGORITHM_ALLGATHER;
        gather->stats.wait_seconds = pl_now() - gather->began;
        pl_count_traffic(channel, 1, &gather->stats);
    }
    return progress;
}

pl_span pl_gather_result(const pl_gather *gather, int rank) {
    const pulse_comm *comm = gather->comm;
    /* Every collective replaces this rank's header, also those that know nothing of this module. */
    if (!gather->is_committed || comm->headers[own_rank(gather)].collective != PL_ALLGATHER ||
        rank < 0 || rank >= rank_count(gather))
        return (pl_span){0};
    return (pl_span){gather->from[rank].memory.data, gather->from[rank].size};
}
