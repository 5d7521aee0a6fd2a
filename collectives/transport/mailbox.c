#include "transport/mailbox.h"

#include <stdlib.h>

enum {
    PAGE = 4096,
    /* 128 MiB, which keeps a link of 10 Gbit/s and 80 ms full. */
    BUDGET_PAGES = 1 << PL_MOST_BUDGET_SHIFT,
    CREDITS_PER_BUDGET = 8
};

pl_message *pl_new_message(pl_mailbox *box, int peer, unsigned lane, size_t size) {
    size_t links = peer == PL_ALL_PEERS ? (size_t)box->ranks : 1;
    size_t front = sizeof(pl_message) + links * sizeof(pl_message *) + PL_HEADROOM;
    pl_message *message = malloc(front + size);
    if (!message) {
        pl_fail(box->error, PULSE_ERROR_MEMORY,
                "rank %d: out of memory, for a message of %zu bytes", box->rank, size);
        return NULL;
    }
    pl_workspace_charge(box->memory, front + size, 0, box->error);
    *message = (pl_message){.data = (uint8_t *)message + front,
                            .size = size,
                            .lane = lane,
                            .peer = peer,
                            .allocated = front + size};
    return message;
}

void pl_free_message(pl_mailbox *box, pl_message *message) {
    if (message)
        pl_workspace_refund(box->memory, message->allocated);
    free(message);
}

static size_t pages_of(const pl_message *message) {
    return (message->size + message->payload.size) / PAGE + 1;
}

static pl_message **link_of(pl_message *message, int peer) {
    return &message->next[message->peer == PL_ALL_PEERS ? peer : 0];
}

static void push(pl_fifo *queue, pl_message *message, int peer) {
    *link_of(message, peer) = NULL;
    *(queue->first ? link_of(queue->last, peer) : &queue->first) = message;
    queue->last = message;
    message->queues++;
}

static void pop(pl_mailbox *box, pl_fifo *queue, int peer) {
    pl_message *message = queue->first;
    queue->first = pl_next_message(message, peer);
    if (--message->queues == 0)
        pl_free_message(box, message);
}

void pl_queue_outgoing(pl_mailbox *box, pl_message *message) {
    bool to_all = message->peer == PL_ALL_PEERS;
    int end = to_all ? box->ranks : message->peer + 1;
    for (int peer = to_all ? 0 : message->peer; peer < end; peer++) {
        if (peer == box->rank)
            continue;
        push(&box->peers[peer].outgoing, message, peer);
        box->peers[peer].pages_lent += pages_of(message);
    }
    if (message->queues == 0)
        pl_free_message(box, message);
}

void pl_queue_incoming(pl_mailbox *box, pl_message *message) {
    push(&box->peers[message->peer].incoming[message->lane], message, message->peer);
    box->arrivals++;
}

void pl_drop_outgoing(pl_mailbox *box, int peer) {
    pop(box, &box->peers[peer].outgoing, peer);
}

void pl_consume(pl_mailbox *box, int peer, unsigned lane) {
    box->peers[peer].pages_owed += pages_of(pl_peek(box, peer, lane));
    pop(box, &box->peers[peer].incoming[lane], peer);
}

void pl_drop_messages(pl_mailbox *box) {
    for (int peer = 0; peer < box->ranks; peer++) {
        while (box->peers[peer].outgoing.first)
            pl_drop_outgoing(box, peer);
        for (unsigned lane = 0; lane < PL_MESSAGE_LANES; lane++)
            while (pl_peek(box, peer, lane))
                pl_consume(box, peer, lane);
    }
}

void pl_clear_mailbox(pl_mailbox *box) {
    pl_drop_messages(box);
    for (int peer = 0; peer < box->ranks; peer++)
        box->peers[peer] = (pl_peer){.info = box->peers[peer].info};
    box->has_failure = false;
    box->reason[0] = '\0';
    box->bytes_sent = box->bytes_received = 0;
}

/* Both ends use the smaller of their two budgets. */
static size_t budget_pages(const pl_mailbox *box, int peer) {
    unsigned shift = PL_MAX(pl_own(box)->info.budget_shift, box->peers[peer].info.budget_shift);
    size_t pages = (size_t)BUDGET_PAGES >> PL_MIN(shift, PL_MOST_BUDGET_SHIFT);
    return pl_ceil_div(pages, (size_t)PL_MAX(box->ranks - 1, 1));
}

size_t pl_budget_bytes(const pl_mailbox *box, int peer) {
    return budget_pages(box, peer) * PAGE;
}

bool pl_has_room(const pl_mailbox *box) {
    for (int peer = 0; peer < box->ranks; peer++)
        if (box->peers[peer].pages_lent >= budget_pages(box, peer))
            return false;
    return true;
}

bool pl_credit_is_due(const pl_mailbox *box, int peer) {
    return box->peers[peer].pages_owed >= pl_ceil_div(budget_pages(box, peer), CREDITS_PER_BUDGET);
}

uint16_t pl_give_credit(pl_mailbox *box, int peer) {
    size_t pages = PL_MIN(box->peers[peer].pages_owed, UINT16_MAX);
    box->peers[peer].pages_owed -= pages;
    return (uint16_t)pages;
}

void pl_accept_credit(pl_mailbox *box, int peer, uint16_t pages) {
    box->peers[peer].pages_lent -= PL_MIN(box->peers[peer].pages_lent, pages);
    box->arrivals++;
}

void pl_record_vote(pl_mailbox *box, int rank, pl_choice choice, pulse_status status) {
    box->peers[rank].vote = choice;
    box->peers[rank].status = status;
    box->has_failure |= choice == PL_FAILS;
}

bool pl_all_have_voted(const pl_mailbox *box) {
    for (int rank = 0; rank < box->ranks; rank++)
        if (box->peers[rank].vote == PL_NO_VOTE)
            return false;
    return true;
}

int pl_first_failure(const pl_mailbox *box) {
    for (int rank = 0; rank < box->ranks; rank++)
        if (box->peers[rank].vote == PL_FAILS)
            return rank;
    return -1;
}

pl_link_speed pl_combined_speed(const pl_mailbox *box) {
    pl_link_speed speed = {0};
    for (int rank = 0; rank < box->ranks; rank++)
        speed = pl_combine_speeds(speed, box->peers[rank].info.speed);
    return speed;
}

size_t pl_least_slice_kib(const pl_mailbox *box) {
    size_t least = UINT16_MAX;
    for (int rank = 0; rank < box->ranks; rank++)
        if (box->peers[rank].info.slice_kib)
            least = PL_MIN(least, box->peers[rank].info.slice_kib);
    return least;
}

uint64_t pl_checksum(const pl_mailbox *box, uint64_t content, uint64_t serial, int sender) {
    const uint64_t words[] = {content, serial, (uint64_t)sender};
    return box->hash(words, sizeof words);
}

static uint32_t header_check(const pl_mailbox *box, const void *header, size_t size,
                             uint64_t serial, int sender) {
    return (uint32_t)pl_checksum(box, box->hash(header, size - sizeof(uint32_t)), serial, sender);
}

void pl_write_checked_header(const pl_mailbox *box, void *header, size_t size, uint64_t serial,
                             void *out) {
    pl_store32((char *)header + size - sizeof(uint32_t),
               header_check(box, header, size, serial, box->rank));
    memcpy(out, header, size);
    memcpy((char *)out + size, header, size);
}

bool pl_read_checked_header(pl_mailbox *box, const uint8_t *copies, size_t size, uint64_t serial,
                            int peer, void *header, pl_error *fatal) {
    for (const uint8_t *copy = copies; copy <= copies + size; copy += size) {
        if (pl_load32(copy + size - sizeof(uint32_t)) !=
            header_check(box, copy, size, serial, peer))
            continue;
        if (memcmp(copies, copies + size, size) != 0)
            pl_fail_damaged(box, peer);
        memcpy(header, copy, size);
        return true;
    }
    return pl_fail_unframed(box, peer, fatal);
}

#define DAMAGED "rank %d: a message from rank %d was damaged on its way (bad checksum)"

bool pl_fail_damaged(pl_mailbox *box, int peer) {
    return pl_fail(box->error, PULSE_ERROR_CORRUPT, DAMAGED, box->rank, peer);
}

bool pl_fail_unframed(const pl_mailbox *box, int peer, pl_error *fatal) {
    return pl_fail(fatal, PULSE_ERROR_TRANSPORT,
                   DAMAGED "; its framing is lost, which is fatal to the communicator", box->rank,
                   peer);
}
