#include "transport/batch.h"

enum {
    PREFIX = 1 + sizeof(uint32_t),
    /* The bits of the prefix's first byte. */
    LANE = 1,
    HAS_PAYLOAD = 2
};

_Static_assert(PL_MESSAGE_LANES == 2, "the lane is one bit");

static size_t size_in_batch(const pl_message *message) {
    return PREFIX + (message->payload.size > 0 ? sizeof(uint32_t) : 0) + message->size;
}

pl_batch_extent pl_measure_batch(const pl_mailbox *box, int peer, size_t most) {
    pl_batch_extent extent = {0};
    for (const pl_message *each = box->peers[peer].outgoing.first; each;
         each = pl_next_message(each, peer)) {
        size_t whole = size_in_batch(each) + each->payload.size;
        if (extent.size > 0 && extent.with_payload + whole > most)
            break;
        extent.size += size_in_batch(each);
        extent.with_payload += whole;
        extent.parts += each->payload.size > 0;
    }
    return extent;
}

pl_device_payload pl_write_batch(pl_mailbox *box, int peer, uint8_t *body, size_t size,
                                 pl_span *parts, uint64_t *oldest_window) {
    pl_device_payload payload = {.parts = parts};
    for (const uint8_t *end = body + size; body < end; pl_drop_outgoing(box, peer)) {
        const pl_message *message = box->peers[peer].outgoing.first;
        body[0] = (uint8_t)(message->lane | (message->payload.size > 0 ? HAS_PAYLOAD : 0));
        pl_store32(body + 1, (uint32_t)message->size);
        body += PREFIX;
        if (message->payload.size > 0) {
            pl_store32(body, (uint32_t)message->payload.size);
            body += sizeof(uint32_t);
            parts[payload.part_count++] = message->payload;
            payload.size += message->payload.size;
            *oldest_window = PL_MIN(*oldest_window, message->payload_tag);
        }
        body = mempcpy(body, message->data, message->size);
    }
    return payload;
}

static bool fail_malformed(pl_mailbox *box, int peer) {
    return pl_fail(box->error, PULSE_ERROR_CORRUPT,
                   "rank %d: a batch from rank %d does not hold the messages it should", box->rank,
                   peer);
}

bool pl_read_batch(pl_mailbox *box, int peer, pl_span body, pl_span payload, uint64_t tag) {
    while (body.size > 0) {
        uint8_t prefix[PREFIX];
        uint32_t payload_size = 0;
        pl_span data;
        pl_span part = {0};
        if (!pl_take_into(&body, prefix, sizeof prefix) || prefix[0] > (LANE | HAS_PAYLOAD) ||
            (prefix[0] & HAS_PAYLOAD && !pl_take_into(&body, &payload_size, sizeof payload_size)) ||
            !pl_take(&body, pl_load32(prefix + 1), &data) ||
            (payload_size > 0 && (payload_size % 16 || !pl_take(&payload, payload_size, &part))))
            return fail_malformed(box, peer);
        pl_message *message = pl_new_message(box, peer, prefix[0] & LANE, data.size);
        if (!message)
            return false;
        memcpy(message->data, data.data, data.size);
        message->payload = part;
        message->payload_tag = tag;
        pl_queue_incoming(box, message);
    }
    return payload.size == 0 || fail_malformed(box, peer);
}
