#include "transport/stream.h"

#include "base/clock.h"

enum {
    HEADERS = 2 * sizeof(pl_frame_header),
    FRAMING = HEADERS + sizeof(uint64_t),
    LEAST_PIECE = 1024,
    LEAST_BACKLOG = 16 << 20
};

_Static_assert((int)FRAMING == PL_HEADROOM, "the framing is written in front of a message's data");
_Static_assert((int)PL_OPENING_MAX <= PL_ERROR_TEXT, "an opening fits in a sender's frame");

static size_t frame_size(size_t body) {
    return body ? FRAMING + body : HEADERS;
}

static bool is_message(unsigned kind) {
    return kind < PL_FRAME_OPENING;
}

static bool link_works(const pl_streams *self) {
    return self->link->error.status == PULSE_OK;
}

void pl_streams_discard(pl_streams *streams) {
    for (int peer = 0; peer < streams->box->ranks; peer++) {
        pl_free_message(streams->box, streams->pairs[peer].in.message);
        streams->pairs[peer].in.message = NULL;
    }
}

void pl_streams_open(pl_streams *streams) {
    double now = pl_now();
    for (int peer = 0; peer < streams->box->ranks; peer++) {
        pl_stream_pair *pair = &streams->pairs[peer];
        pair->out.has_opened = pair->out.has_voted = pair->out.has_closed = false;
        pair->out.last_frame = now;
        pair->in.has_closed = false;
        pl_meter_begin(&pair->in.meter);
    }
    streams->sends_opening = streams->box->error->status == PULSE_OK;
}

/* A vote repeats the speed that was measured when it was cast, so that all ranks get the same. */
static void publish_speed(pl_streams *self) {
    if (pl_own(self->box)->vote == PL_NO_VOTE)
        pl_own(self->box)->info.speed =
            pl_slowest(&self->pairs->in.meter, (size_t)self->box->ranks, sizeof *self->pairs);
}

/* ---- Sending --------------------------------------------------------------------------------- */

static void frame_with_hash(pl_streams *self, int peer, unsigned kind, size_t size, uint64_t hash) {
    pl_mailbox *box = self->box;
    pl_frame_writer *out = &self->pairs[peer].out;
    pl_rank_info info = pl_own(box)->info;
    out->last_frame = pl_now();
    pl_frame_header header = {.size = (uint32_t)size,
                              .sent_at = pl_timestamp(out->last_frame),
                              .least_delay = self->pairs[peer].in.meter.least_delay,
                              .credit = pl_give_credit(box, peer),
                              .slice_kib = info.slice_kib,
                              .kind = (uint8_t)kind,
                              .budget_shift = info.budget_shift,
                              .speed = info.speed};
    pl_write_checked_header(box, &header, sizeof header, out->serial, out->frame);
    pl_store64(out->frame + HEADERS, pl_checksum(box, hash, out->serial++, box->rank));
    out->size = frame_size(size);
    out->done = 0;
}

static void frame_bytes(pl_streams *self, int peer, unsigned kind, const void *body, size_t size) {
    uint8_t *copy = memcpy(self->pairs[peer].out.frame + FRAMING, body, size);
    frame_with_hash(self, peer, kind, size, self->box->hash(copy, size));
}

static void frame_message(pl_streams *self, int peer, pl_message *message) {
    if (!message->is_hashed)
        message->hash = self->box->hash(message->data, message->size);
    message->is_hashed = true;
    self->pairs[peer].out.message = message;
    frame_with_hash(self, peer, PL_FRAME_MESSAGE + message->lane, message->size, message->hash);
}

/* A peer may be waiting for a transfer between two other ranks, or for its own bytes to cross a
 * slow link. It cannot see that progress, so it is told in good time. */
static bool keepalive_is_due(const pl_streams *self, int peer) {
    double interval = pl_timeout_of_slice(self->box->peers[peer].info.slice_kib) / 8;
    return interval > 0 && self->last_progress - self->pairs[peer].out.last_frame > interval;
}

/* Bytes that the transport has taken cannot be dropped after a failure, and all ranks must then
 * wait for them. So it gets only a few times what the link holds. */
static bool transport_wants_more(const pl_streams *self) {
    if (self->link->unsent < LEAST_BACKLOG)
        return true;
    pl_link_speed speed = pl_combined_speed(self->box);
    return (double)self->link->unsent <
           4 * pl_bytes_per_second(speed) * pl_round_trip_seconds(speed) * self->box->ranks;
}

/* Begins the next frame for a peer, if there is one to send. */
static void begin_frame(pl_streams *self, int peer) {
    pl_mailbox *box = self->box;
    pl_frame_writer *out = &self->pairs[peer].out;
    const pl_peer *own = pl_own(box);
    pl_fifo *outgoing = &box->peers[peer].outgoing;
    while (box->has_failure && outgoing->first)
        pl_drop_outgoing(box, peer);

    if (self->sends_opening && !out->has_opened) {
        out->has_opened = true;
        frame_bytes(self, peer, PL_FRAME_OPENING, own->opening, box->opening_size);
    } else if (outgoing->first && transport_wants_more(self)) {
        frame_message(self, peer, outgoing->first);
    } else if (!outgoing->first && own->vote != PL_NO_VOTE && !out->has_voted) {
        out->has_voted = true;
        frame_bytes(self, peer, PL_FRAME_VOTE + own->vote - 1 + own->status, "", 0);
    } else if (out->has_voted && (!box->has_failure || out->has_closed)) {
        return;
    } else if (out->has_voted && pl_all_have_voted(box)) {
        out->has_closed = true;
        size_t size = pl_first_failure(box) == box->rank ? strlen(box->error->text) : 0;
        frame_bytes(self, peer, PL_FRAME_CLOSING, box->error->text, size);
    } else if (pl_credit_is_due(box, peer) || keepalive_is_due(self, peer)) {
        frame_bytes(self, peer, PL_FRAME_CREDIT, "", 0);
    }
}

/* Returns false if the transport takes no more for now. */
static bool send_piece(pl_streams *self, int peer, size_t most) {
    pl_frame_writer *out = &self->pairs[peer].out;
    uint8_t *frame = out->frame;
    if (out->message) {
        /* Peers may share the message, so each piece starts by putting this one's framing back. */
        frame = memcpy(out->message->data - FRAMING, out->frame, FRAMING);
    }
    size_t taken =
        pl_link_send(self->link, peer, frame + out->done, PL_MIN(out->size - out->done, most));
    self->box->bytes_sent += taken;
    out->done += taken;
    if (out->done == out->size) {
        if (out->message)
            pl_drop_outgoing(self->box, peer);
        out->message = NULL;
        out->size = 0;
    }
    return taken > 0;
}

static void send_frames(pl_streams *self) {
    const pl_mailbox *box = self->box;
    /* A transport may deliver a piece only when it is whole, and the streams share one link. */
    size_t most = PL_MAX((pl_least_slice_kib(box) << 10) / (size_t)box->ranks, LEAST_PIECE);
    for (int turn = 1; turn < box->ranks; turn++) {
        int peer = (box->rank + turn) % box->ranks;
        const pl_frame_writer *out = &self->pairs[peer].out;
        do {
            if (out->size == 0)
                begin_frame(self, peer);
        } while (out->size > 0 && send_piece(self, peer, most));
    }
}

/* ---- Receiving ------------------------------------------------------------------------------- */

static bool expects_frames(const pl_streams *self, int peer) {
    const pl_mailbox *box = self->box;
    return peer != box->rank && (box->peers[peer].vote == PL_NO_VOTE ||
                                 (box->has_failure && !self->pairs[peer].in.has_closed));
}

static bool is_possible(const pl_mailbox *box, int peer, pl_frame_header header) {
    bool has_voted = box->peers[peer].vote != PL_NO_VOTE;
    if (is_message(header.kind))
        return !has_voted && header.size > 0 && header.size <= PL_MESSAGE_MAX;
    if (header.kind == PL_FRAME_OPENING)
        return !has_voted && header.size == box->opening_size;
    if (header.kind == PL_FRAME_CLOSING)
        return has_voted && header.size < PL_ERROR_TEXT;
    if (header.kind == PL_FRAME_CREDIT)
        return header.size == 0;
    return !has_voted && header.size == 0 && header.kind != PL_FRAME_FAILURE;
}

/* A stream that has lost or gained as many bytes as one copy of a header still shows an intact copy
 * in every frame, so retries would fail for ever. One burst of damage can leave at most two frames
 * in a row like that. */
static bool is_out_of_step(pl_frame_reader *in) {
    const size_t size = sizeof in->header;
    in->damaged_headers = memcmp(in->frame, in->frame + size, size) ? in->damaged_headers + 1 : 0;
    return in->damaged_headers > 2;
}

static bool accept_header(pl_streams *self, int peer) {
    pl_mailbox *box = self->box;
    pl_frame_reader *in = &self->pairs[peer].in;
    pl_frame_header *header = &in->header;
    if (!pl_read_checked_header(box, in->frame, sizeof *header, in->serial, peer, header,
                                &self->link->error))
        return false;
    if (is_out_of_step(in) || !is_possible(box, peer, *header))
        return pl_fail_unframed(box, peer, &self->link->error);
    box->peers[peer].info = (pl_rank_info){header->slice_kib, header->budget_shift, header->speed};
    pl_accept_credit(box, peer, header->credit);
    if (is_message(header->kind) && !box->has_failure && box->error->status == PULSE_OK)
        in->message = pl_new_message(box, peer, header->kind, header->size);
    return true;
}

static bool is_intact(pl_streams *self, int peer, const uint8_t *body) {
    const pl_frame_reader *in = &self->pairs[peer].in;
    uint64_t hash = self->box->hash(body, in->header.size);
    return pl_load64(body - sizeof hash) == pl_checksum(self->box, hash, in->serial, peer) ||
           pl_fail_damaged(self->box, peer);
}

static void deliver(pl_streams *self, int peer) {
    pl_mailbox *box = self->box;
    pl_frame_reader *in = &self->pairs[peer].in;
    const uint8_t *body = in->frame + FRAMING;
    unsigned kind = in->header.kind;
    if (in->message && is_intact(self, peer, in->message->data)) {
        pl_queue_incoming(box, in->message);
    } else if (is_message(kind)) {
        pl_free_message(box, in->message);
    } else if (kind == PL_FRAME_OPENING && is_intact(self, peer, body)) {
        memcpy(box->peers[peer].opening, body, in->header.size);
        box->peers[peer].has_opening = true;
    } else if (kind == PL_FRAME_CLOSING) {
        in->has_closed = true;
        if (in->header.size > 0 && is_intact(self, peer, body))
            *(char *)mempcpy(box->reason, body, in->header.size) = '\0';
    } else if (kind > PL_FRAME_FAILURE) {
        pl_record_vote(box, peer, PL_FAILS, (pulse_status)(kind - PL_FRAME_FAILURE));
    } else if (kind >= PL_FRAME_VOTE) {
        pl_record_vote(box, peer, (pl_choice)(kind - PL_FRAME_VOTE + 1), PULSE_OK);
    }
    box->arrivals++;

    double now = pl_now();
    pl_meter_frame(&in->meter, in->done, in->header.sent_at, in->header.least_delay, now);
    if (pl_meter_update(&in->meter, now, false))
        publish_speed(self);
    in->message = NULL;
    in->done = 0;
    in->serial++;
}

/* Returns false if the transport has no more for now. */
static bool receive_piece(pl_streams *self, int peer) {
    pl_frame_reader *in = &self->pairs[peer].in;
    bool has_header = in->done >= HEADERS;
    size_t wanted = (has_header ? frame_size(in->header.size) : HEADERS) - in->done;
    uint8_t unwanted[4096];
    uint8_t *to = unwanted;
    if (!has_header || !is_message(in->header.kind))
        to = in->frame + in->done;
    else if (in->message)
        to = in->message->data - FRAMING + in->done;
    else
        wanted = PL_MIN(wanted, sizeof unwanted);

    size_t got = pl_link_receive(self->link, peer, to, wanted);
    self->box->bytes_received += got;
    in->done += got;
    if (got == 0 || (!has_header && (in->done < HEADERS || !accept_header(self, peer))))
        return got > 0;
    if (is_message(in->header.kind))
        self->last_progress = pl_now();
    if (in->done == frame_size(in->header.size))
        deliver(self, peer);
    return true;
}

void pl_streams_advance(pl_streams *streams) {
    send_frames(streams);
    pl_link_flush(streams->link);
    for (int peer = 0; peer < streams->box->ranks; peer++)
        while (link_works(streams) && expects_frames(streams, peer) && receive_piece(streams, peer))
            continue;
}

/* ---- Ending a call --------------------------------------------------------------------------- */

static void cast_vote(pl_streams *self, pl_choice vote) {
    pl_mailbox *box = self->box;
    vote = box->error->status != PULSE_OK ? PL_FAILS : box->has_failure ? PL_STOPS : vote;
    if (vote == PL_NO_VOTE || pl_own(box)->vote != PL_NO_VOTE)
        return;
    double now = pl_now();
    for (int peer = 0; peer < box->ranks; peer++)
        pl_meter_update(&self->pairs[peer].in.meter, now, true);
    publish_speed(self);
    pl_record_vote(box, box->rank, vote, box->error->status);
}

static bool has_ended(const pl_streams *self, int peer) {
    const pl_frame_writer *out = &self->pairs[peer].out;
    return peer == self->box->rank || (!expects_frames(self, peer) && out->size == 0 &&
                                       (self->box->has_failure ? out->has_closed : out->has_voted));
}

bool pl_streams_await(const pl_streams *streams, int peer) {
    return !has_ended(streams, peer);
}

bool pl_streams_poll(pl_streams *streams, pl_choice vote, bool is_idle) {
    const pl_mailbox *box = streams->box;
    if (!is_idle)
        streams->last_progress = pl_now();
    cast_vote(streams, vote);
    pl_streams_advance(streams);
    for (int peer = 0; peer < box->ranks; peer++)
        if (!has_ended(streams, peer))
            return false;
    return pl_own(box)->vote != PL_NO_VOTE && streams->link->unsent == 0;
}
