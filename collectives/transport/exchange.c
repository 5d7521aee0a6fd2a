#include "transport/exchange.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "transport/batch.h"

enum {
    HEADERS = 2 * sizeof(pl_batch_header),
    FRAMING = HEADERS + sizeof(uint64_t),
    RESERVE = FRAMING + PL_ERROR_TEXT, /* for each rank */
    BATCH_SETS = 3,                    /* two going out, and one coming in */
    MOST_BYTES = 1 << 29               /* in one exchange, unless a single message is larger */
};

static const double SHORTEST_OVERLAP = 10e-3; /* seconds on the wire that are worth an exchange */
/* Seconds. Until the first exchange, a rank does not know if a peer has shortened its timeout. */
static const double LATEST_OPENING = 2;

static pl_batches *outgoing(pl_exchanges *self, uint64_t serial) {
    return &self->out[serial % 2];
}

bool pl_exchanges_init(pl_exchanges *exchanges, pl_mailbox *box, pl_link *link) {
    size_t ranks = (size_t)box->ranks;
    /* For each rank: the two announced sizes, a slice's sizes and offsets both ways, and its part
     * of each pl_batches. */
    size_t each = (2 + 4) * sizeof(size_t) +
                  BATCH_SETS * (2 * sizeof(size_t) + sizeof(pl_device_payload) + RESERVE);
    link->transfer = calloc(1, sizeof *link->transfer + ranks * each);
    if (!link->transfer)
        return false;
    pl_device_payload *payloads = (pl_device_payload *)(link->transfer + 1);
    size_t *next = (size_t *)(payloads + BATCH_SETS * ranks);
    *exchanges = (pl_exchanges){.box = box,
                                .link = link,
                                .memory = link->transfer,
                                .next_sizes = next,
                                .next_payloads = next + ranks};
    link->slice_arrays = next + 2 * ranks;
    next = link->slice_arrays + 4 * ranks;
    for (size_t i = 0; i < BATCH_SETS; i++) {
        *(i < 2 ? &exchanges->out[i] : &exchanges->in) =
            (pl_batches){.sizes = next,
                         .offsets = next + ranks,
                         .payloads = payloads + i * ranks,
                         .oldest_window = UINT64_MAX,
                         .reserve = (uint8_t *)(next + 2 * ranks)};
        next += ranks * (2 + RESERVE / sizeof *next);
    }
    return true;
}

void pl_exchanges_release(pl_exchanges *exchanges) {
    for (size_t i = 0; i < BATCH_SETS && !exchanges->link->in_flight; i++) {
        pl_batches *each = i < 2 ? &exchanges->out[i] : &exchanges->in;
        pl_buffer_release(&each->grown, exchanges->box->memory);
        pl_buffer_release(&each->parts, exchanges->box->memory);
    }
}

void pl_exchanges_destroy(pl_exchanges *exchanges) {
    pl_exchanges_release(exchanges);
    if (!exchanges->link->in_flight)
        free(exchanges->memory);
}

static size_t body_size(const pl_batches *batches, int peer) {
    return batches->sizes[peer] > HEADERS ? batches->sizes[peer] - FRAMING : 0;
}

static uint8_t *body_of(const pl_batches *batches, int peer) {
    return batches->data + batches->offsets[peer] + FRAMING;
}

/* Turns the bodies' sizes in batches->sizes into those of whole batches, and finds them room. */
static bool lay_out(const pl_exchanges *self, pl_batches *batches) {
    const pl_mailbox *box = self->box;
    size_t total = 0;
    for (int peer = 0; peer < box->ranks; peer++) {
        size_t body = batches->sizes[peer];
        batches->sizes[peer] = peer == box->rank ? 0 : body ? FRAMING + body : HEADERS;
        batches->offsets[peer] = total;
        batches->payloads[peer] = (pl_device_payload){0};
        total += batches->sizes[peer];
    }
    batches->oldest_window = UINT64_MAX;
    batches->data = total <= (size_t)box->ranks * RESERVE
                        ? batches->reserve
                        : pl_buffer_reserve(&batches->grown, total, box->memory, box->error);
    return batches->data != NULL;
}

/* Gives every peer the same body. It fits in the reserve, so this cannot fail. */
static void prepare_short_body(pl_exchanges *self, uint64_t serial, const void *body, size_t size) {
    pl_batches *batches = outgoing(self, serial);
    for (int peer = 0; peer < self->box->ranks; peer++)
        batches->sizes[peer] = size;
    lay_out(self, batches);
    for (int peer = 0; peer < self->box->ranks && size > 0; peer++)
        if (peer != self->box->rank)
            memcpy(body_of(batches, peer), body, size);
}

static void expect_short_bodies(pl_exchanges *self, int from, size_t size) {
    for (int peer = 0; peer < self->box->ranks; peer++) {
        self->next_sizes[peer] = from == PL_ALL_PEERS || from == peer ? size : 0;
        self->next_payloads[peer] = 0;
    }
    self->slices = 1;
}

void pl_exchanges_open(pl_exchanges *exchanges) {
    const pl_mailbox *box = exchanges->box;
    prepare_short_body(exchanges, exchanges->serial, pl_own(box)->opening, box->opening_size);
    prepare_short_body(exchanges, exchanges->serial + 1, NULL, 0);
    expect_short_bodies(exchanges, PL_ALL_PEERS, box->opening_size);
    exchanges->posted = 0;
    exchanges->is_announced = false;
    exchanges->started = exchanges->ended = pl_now();
    pl_meter_begin(&exchanges->meter);
}

/* ---- Sending --------------------------------------------------------------------------------- */

static size_t most_for_a_peer(const pl_exchanges *self) {
    return MOST_BYTES / (size_t)self->box->ranks;
}

/* Moves the messages that are ready into the batches of the exchange after the next. */
static bool prepare_ready_messages(pl_exchanges *self) {
    pl_mailbox *box = self->box;
    pl_batches *batches = outgoing(self, self->serial + 1);
    size_t parts = 0;
    for (int peer = 0; peer < box->ranks; peer++) {
        pl_batch_extent extent = pl_measure_batch(box, peer, most_for_a_peer(self));
        batches->sizes[peer] = extent.size;
        parts += extent.parts;
    }
    pl_span *part = NULL;
    if (!lay_out(self, batches) ||
        (parts > 0 && !(part = pl_buffer_reserve(&batches->parts, parts * sizeof *part, box->memory,
                                                 box->error))))
        return false;
    for (int peer = 0; peer < box->ranks; peer++) {
        if (body_size(batches, peer) == 0)
            continue;
        batches->payloads[peer] =
            pl_write_batch(box, peer, body_of(batches, peer), body_size(batches, peer), part,
                           &batches->oldest_window);
        part = part ? part + batches->payloads[peer].part_count : NULL;
    }
    return true;
}

static pl_batch_header common_header(pl_exchanges *self, pl_choice vote) {
    const pl_mailbox *box = self->box;
    const pl_batches *next = outgoing(self, self->serial + 1);
    size_t most = 0;
    for (int peer = 0; peer < box->ranks; peer++)
        most = PL_MAX(most, body_size(next, peer) + next->payloads[peer].size);
    pl_rank_info info = pl_own(box)->info;
    pulse_status status = box->error->status;
    return (pl_batch_header){.speed = info.speed,
                             .next_most = (uint32_t)most,
                             .slice_kib = info.slice_kib,
                             .status = (uint8_t)(status ? status : vote << PL_VOTE_SHIFT),
                             .budget_shift = info.budget_shift};
}

/* The peers send whatever happens here, so a rank that has no memory for their batches tries once
 * more. If that works, it reports the failure in its own batch. */
static bool prepare_to_receive(pl_exchanges *self) {
    const pl_mailbox *box = self->box;
    pl_batches *in = &self->in;
    bool has_room = false;
    for (int tries = 0; tries < 2 && !has_room; tries++) {
        memcpy(in->sizes, self->next_sizes, (size_t)box->ranks * sizeof *in->sizes);
        has_room = lay_out(self, in);
    }
    for (int peer = 0; peer < box->ranks; peer++)
        in->payloads[peer].size = peer == box->rank ? 0 : self->next_payloads[peer];
    return has_room || pl_fail(&self->link->error, PULSE_ERROR_TRANSPORT,
                               "rank %d: out of memory for incoming messages, which is fatal to "
                               "the communicator",
                               box->rank);
}

static size_t wire_bytes(const pl_exchanges *self, const pl_batches *batches, int peer) {
    size_t payload = batches->payloads[peer].size;
    return PL_MAX(batches->sizes[peer], self->slices) + (payload ? payload + PL_PAYLOAD_CHECK : 0);
}

static void seal(pl_exchanges *self, int peer) {
    pl_mailbox *box = self->box;
    const pl_batches *out = outgoing(self, self->serial);
    const pl_batches *next = outgoing(self, self->serial + 1);
    uint8_t *batch = out->data + out->offsets[peer];
    pl_batch_header header = self->own_header;
    header.next_size = (uint32_t)body_size(next, peer);
    header.next_payload = (uint32_t)next->payloads[peer].size;
    header.credit = pl_give_credit(box, peer);
    pl_write_checked_header(box, &header, sizeof header, self->serial, batch);
    if (body_size(out, peer) > 0) {
        uint64_t hash = box->hash(body_of(out, peer), body_size(out, peer));
        pl_store64(batch + HEADERS, pl_checksum(box, hash, self->serial, box->rank));
    }
    box->bytes_sent += wire_bytes(self, out, peer);
    box->bytes_received += wire_bytes(self, &self->in, peer);
}

static uint64_t oldest_payload_in_use(const pl_exchanges *self) {
    uint64_t oldest = self->serial;
    for (int peer = 0; peer < self->box->ranks; peer++) {
        for (unsigned lane = 0; lane < PL_MESSAGE_LANES; lane++) {
            const pl_message *first = pl_peek(self->box, peer, lane);
            oldest = first ? PL_MIN(oldest, first->payload_tag) : oldest;
        }
    }
    return oldest;
}

static void post(pl_exchanges *self, pl_choice vote) {
    pl_mailbox *box = self->box;
    if (!prepare_to_receive(self))
        return;
    if (box->has_failure || box->error->status != PULSE_OK || !prepare_ready_messages(self))
        prepare_short_body(self, self->serial + 1, NULL, 0);
    if (pl_meter_update(&self->meter, pl_now(), true) || self->posted > 1)
        pl_own(box)->info.speed = pl_slowest(&self->meter, 1, 0);
    self->own_header = common_header(self, vote);
    for (int peer = 0; peer < box->ranks; peer++) {
        if (peer == box->rank)
            continue;
        seal(self, peer);
        memset(self->in.data + self->in.offsets[peer], 0, sizeof(pl_batch_header));
    }
    const pl_batches *out = outgoing(self, self->serial);
    *self->link->transfer = (pl_link_exchange){.exchange = {.send = out->data,
                                                            .send_sizes = out->sizes,
                                                            .send_offsets = out->offsets,
                                                            .recv = self->in.data,
                                                            .recv_sizes = self->in.sizes,
                                                            .recv_offsets = self->in.offsets},
                                               .out = out->payloads,
                                               .in = self->in.payloads,
                                               .serial = self->serial,
                                               .oldest_in_use = oldest_payload_in_use(self),
                                               .slices = self->slices};
    self->serial++;
    self->posted++;
    self->is_under_way = true;
    self->started_before = self->started;
    self->started = pl_now();
    pl_link_start(self->link);
}

/* An exchange may cost a round trip or more. So a rank that still has work starts one only if its
 * peers are waiting for it, or if sending beside the work will save more than that. */
static bool is_worth_posting(const pl_exchanges *self) {
    const pl_mailbox *box = self->box;
    double elapsed = pl_now() - self->ended;
    if (self->is_announced || box->error->status != PULSE_OK ||
        elapsed > pl_timeout_of_slice(pl_least_slice_kib(box)) / 4 ||
        (self->posted == 0 && elapsed > LATEST_OPENING))
        return true;
    if (!self->link->transport.test || self->meter.rate == 0 || box->ranks == 1)
        return false;
    size_t ready = pl_measure_batch(box, (box->rank + 1) % box->ranks, SIZE_MAX).with_payload;
    return (double)ready / self->meter.rate >
           fmax(fmax(2 * self->meter.round_trip, SHORTEST_OVERLAP), elapsed / 4);
}

/* ---- Receiving ------------------------------------------------------------------------------- */

static bool is_possible(const pl_exchanges *self, pl_batch_header header) {
    return (size_t)header.next_size + header.next_payload <= header.next_most &&
           header.next_most <= PL_MESSAGE_MAX &&
           header.status >> PL_VOTE_SHIFT <= PL_YES_WITH_FLAG &&
           (header.next_payload == 0 || self->link->carries_device_payloads);
}

static bool read_headers(pl_exchanges *self) {
    pl_mailbox *box = self->box;
    size_t most = 0;
    for (int peer = 0; peer < box->ranks; peer++) {
        pl_batch_header header = self->own_header;
        if (peer != box->rank &&
            !pl_read_checked_header(box, self->in.data + self->in.offsets[peer], sizeof header,
                                    self->serial - 1, peer, &header, &self->link->error))
            return false;
        if (!is_possible(self, header))
            return pl_fail_unframed(box, peer, &self->link->error);
        self->next_sizes[peer] = header.next_size;
        self->next_payloads[peer] = header.next_payload;
        most = PL_MAX(most, header.next_most);
        box->peers[peer].info = (pl_rank_info){header.slice_kib, header.budget_shift, header.speed};
        pl_accept_credit(box, peer, header.credit);
        pulse_status status = header.status % (1 << PL_VOTE_SHIFT);
        pl_record_vote(box, peer, status ? PL_FAILS : header.status >> PL_VOTE_SHIFT, status);
    }
    self->is_announced = most > 0;
    size_t load = most * (size_t)PL_MAX(box->ranks - 1, 1);
    self->slices = PL_MAX(PL_MIN(pl_ceil_div(load, pl_least_slice_kib(box) << 10), most), 1);
    return true;
}

static bool is_intact(pl_exchanges *self, int peer) {
    const uint8_t *body = body_of(&self->in, peer);
    uint64_t hash = self->box->hash(body, body_size(&self->in, peer));
    return (pl_load64(body - sizeof hash) == pl_checksum(self->box, hash, self->serial - 1, peer) &&
            !self->in.payloads[peer].damaged) ||
           pl_fail_damaged(self->box, peer);
}

static void read_bodies(pl_exchanges *self) {
    pl_mailbox *box = self->box;
    const pl_batches *sent = outgoing(self, self->serial - 1);
    size_t largest = 0;
    for (int peer = 0; peer < box->ranks; peer++) {
        const pl_device_payload *payload = &self->in.payloads[peer];
        size_t size = body_size(&self->in, peer);
        largest = PL_MAX(largest, size + payload->size);
        largest = PL_MAX(largest, body_size(sent, peer) + sent->payloads[peer].size);
        if (size == 0 || !is_intact(self, peer))
            continue;
        if (self->posted == 1) {
            memcpy(box->peers[peer].opening, body_of(&self->in, peer), size);
            box->peers[peer].has_opening = true;
        } else if (box->error->status == PULSE_OK) {
            pl_read_batch(box, peer, (pl_span){body_of(&self->in, peer), size},
                          (pl_span){payload->data, payload->size}, self->serial - 1);
        }
    }
    pl_meter_exchange(&self->meter, largest, self->ended - self->started,
                      self->posted > 1 ? self->ended - self->started_before : 0);
}

/* After a failure, one more exchange replaces the bodies that were announced. In it, the lowest
 * rank that failed sends its error text. */
static void post_reason(pl_exchanges *self) {
    const pl_mailbox *box = self->box;
    int failed = pl_first_failure(box);
    expect_short_bodies(self, failed, PL_ERROR_TEXT);
    prepare_short_body(self, self->serial, box->error->text, self->next_sizes[box->rank]);
    post(self, PL_NO_VOTE);
}

static void read_reason(pl_exchanges *self) {
    int failed = pl_first_failure(self->box);
    if (failed != self->box->rank && is_intact(self, failed))
        *(char *)mempcpy(self->box->reason, body_of(&self->in, failed), PL_ERROR_TEXT - 1) = '\0';
}

bool pl_exchanges_poll(pl_exchanges *exchanges, pl_choice vote, bool is_idle) {
    pl_mailbox *box = exchanges->box;
    if (!exchanges->is_under_way && (is_idle || is_worth_posting(exchanges)))
        post(exchanges, vote);
    while (exchanges->is_under_way && pl_link_advance(exchanges->link)) {
        exchanges->is_under_way = false;
        exchanges->ended = pl_now();
        if (box->has_failure) {
            read_reason(exchanges);
            return true;
        }
        if (!read_headers(exchanges))
            return false;
        read_bodies(exchanges);
        prepare_short_body(exchanges, exchanges->serial - 1, NULL, 0);
        if (!box->has_failure)
            return pl_all_have_voted(box);
        post_reason(exchanges);
    }
    return false;
}

/* `post` zeroes each incoming header, and no real one is all zeros. The transport may be writing
 * there now, but a torn read gives an answer that was true before or after. */
__attribute__((no_sanitize("thread"))) bool pl_exchanges_have_heard(const pl_exchanges *exchanges,
                                                                    int peer) {
    if (!exchanges->is_under_way || exchanges->link->transfer->slices > 1)
        return false;
    const volatile uint8_t *header = exchanges->in.data + exchanges->in.offsets[peer];
    for (size_t i = 0; i < sizeof(pl_batch_header); i++)
        if (header[i])
            return true;
    return false;
}

bool pl_exchanges_have_unsent(const pl_exchanges *exchanges) {
    for (int peer = 0; peer < exchanges->box->ranks; peer++)
        if (exchanges->box->peers[peer].outgoing.first || body_size(&exchanges->out[0], peer) > 0 ||
            body_size(&exchanges->out[1], peer) > 0)
            return true;
    return false;
}

uint64_t pl_oldest_unsent_window(const pl_exchanges *exchanges) {
    uint64_t oldest = PL_MIN(exchanges->out[0].oldest_window, exchanges->out[1].oldest_window);
    for (int peer = 0; peer < exchanges->box->ranks; peer++)
        for (const pl_message *each = exchanges->box->peers[peer].outgoing.first; each;
             each = pl_next_message(each, peer))
            oldest = each->payload.size > 0 ? PL_MIN(oldest, each->payload_tag) : oldest;
    return oldest;
}
