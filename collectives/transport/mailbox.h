/* The messages of one collective call that are queued for each peer and from it, their flow
 * control, and the ranks' votes. stream.c or exchange.c carries them to the other ranks.
 *
 * Flow control is by credit. A sender counts the pages that it has queued for a peer, and the peer
 * gives them back once it has used the messages, so a slow or late rank holds its peers back. */
#ifndef PL_MAILBOX_H
#define PL_MAILBOX_H

#include "base/bytes.h"
#include "base/workspace.h"
#include "transport/meter.h"

enum {
    PL_MESSAGE_LANES = 2,
    PL_ALL_PEERS = -1,
    PL_OPENING_MAX = 144,
    PL_HEADROOM = 56, /* bytes in front of a message's data, for a carrier's framing */
    PL_MESSAGE_MAX = (1 << 30) + (1 << 26),
    PL_MOST_BUDGET_SHIFT = 15
};

typedef struct pl_message {
    uint8_t *data;
    size_t size;
    /* Messages of one lane are read in order, and do not wait for those of the other. */
    unsigned lane;
    /* Device memory that travels beside the message, and starts and ends at multiples of 16. */
    pl_span payload;
    /* Says whose memory the payload is: the sender's window, or the exchange that brought it. */
    uint64_t payload_tag;

    uint64_t hash;
    bool is_hashed;
    int peer;   /* or PL_ALL_PEERS */
    int queues; /* that still hold it */
    size_t allocated;
    struct pl_message *next[]; /* in a peer's queue; one for each rank if it goes to all */
} pl_message;

typedef struct pl_fifo {
    pl_message *first;
    pl_message *last;
} pl_fifo;

typedef enum pl_choice {
    PL_NO_VOTE,
    PL_YES,
    PL_YES_WITH_FLAG, /* the flag's meaning is up to the call */
    PL_STOPS,         /* because another rank has failed */
    PL_FAILS
} pl_choice;

/* What a rank says of itself in every frame header. */
typedef struct pl_rank_info {
    uint16_t slice_kib;   /* from pl_link_slice_kib; it also tells the rank's timeout */
    uint8_t budget_shift; /* its budget for messages in flight is 128 MiB >> this */
    pl_link_speed speed;
} pl_rank_info;

typedef struct pl_peer {
    pl_fifo outgoing;
    pl_fifo incoming[PL_MESSAGE_LANES];
    size_t pages_lent; /* queued for the peer, and not yet credited by it */
    size_t pages_owed; /* used here, and not yet credited to it */
    pl_rank_info info; /* the latest, which lasts from call to call */
    bool has_opening;
    uint8_t opening[PL_OPENING_MAX];
    pl_choice vote;
    pulse_status status; /* if it fails */
} pl_peer;

typedef struct pl_mailbox {
    int rank;
    int ranks;
    pl_peer *peers; /* this rank's own item has its opening, info and vote */
    pl_workspace *memory;
    uint64_t (*hash)(const void *data, size_t size);

    pl_error *error; /* this rank's own failure */
    size_t opening_size;
    bool has_failure;           /* some rank's vote is PL_FAILS */
    char reason[PL_ERROR_TEXT]; /* the error text of the lowest such rank, once it has arrived */
    uint64_t arrivals;          /* goes up whenever something comes that may let work go on */
    uint64_t bytes_sent;
    uint64_t bytes_received;
} pl_mailbox;

static inline pl_peer *pl_own(const pl_mailbox *box) {
    return &box->peers[box->rank];
}

/* Allocates a message to or from a peer, or to PL_ALL_PEERS. On failure it sets the error. */
pl_message *pl_new_message(pl_mailbox *box, int peer, unsigned lane, size_t size);
/* Frees a message that is in no queue. NULL is ignored. */
void pl_free_message(pl_mailbox *box, pl_message *message);

/* These two take the message over. */
void pl_queue_outgoing(pl_mailbox *box, pl_message *message);
void pl_queue_incoming(pl_mailbox *box, pl_message *message);

/* Returns the message after this one in a peer's queue. */
static inline pl_message *pl_next_message(const pl_message *message, int peer) {
    return message->next[message->peer == PL_ALL_PEERS ? peer : 0];
}

/* Removes the first message for a peer, once it is in a carrier's or the transport's hands. */
void pl_drop_outgoing(pl_mailbox *box, int peer);

/* Returns the first message from a peer in a lane, or NULL. */
static inline const pl_message *pl_peek(const pl_mailbox *box, int peer, unsigned lane) {
    return box->peers[peer].incoming[lane].first;
}

/* Frees the message that pl_peek gives, and so earns the peer credit. */
void pl_consume(pl_mailbox *box, int peer, unsigned lane);

/* Frees all messages. */
void pl_drop_messages(pl_mailbox *box);
/* Also forgets the openings, votes and credit. */
void pl_clear_mailbox(pl_mailbox *box);

/* Whether every peer's share of the budget has room left. A sender checks this before it makes
 * more work for its peers, and may then exceed it. What it sends in answer to theirs needs no room,
 * or ranks could wait for each other in a circle. */
bool pl_has_room(const pl_mailbox *box);
/* Returns one peer's share of the budget, in bytes. */
size_t pl_budget_bytes(const pl_mailbox *box, int peer);
/* Whether a peer is owed enough credit to be worth a frame of its own. */
bool pl_credit_is_due(const pl_mailbox *box, int peer);
/* Take the credit for a frame header, and accept that of one which has arrived. */
uint16_t pl_give_credit(pl_mailbox *box, int peer);
void pl_accept_credit(pl_mailbox *box, int peer, uint16_t pages);

void pl_record_vote(pl_mailbox *box, int rank, pl_choice choice, pulse_status status);
bool pl_all_have_voted(const pl_mailbox *box);
/* Returns the lowest rank whose vote is PL_FAILS, or -1. */
int pl_first_failure(const pl_mailbox *box);

/* What all ranks have said so far of the link's speed. */
pl_link_speed pl_combined_speed(const pl_mailbox *box);

/* Returns the least of all ranks' slice limits. */
size_t pl_least_slice_kib(const pl_mailbox *box);

/* A checksum covers a serial number and the sender as well as the content's hash, to catch bytes
 * that are repeated or misdelivered. */
uint64_t pl_checksum(const pl_mailbox *box, uint64_t content, uint64_t serial, int sender);

/* A frame header is a struct whose last four bytes check the rest. It is sent twice over, because a
 * rank with no intact copy cannot find the next header, or even tell the others so. */
void pl_write_checked_header(const pl_mailbox *box, void *header, size_t size, uint64_t serial,
                             void *out);
/* If one copy is damaged, this sets the mailbox's error. If both are, it sets `fatal`, and returns
 * false. */
bool pl_read_checked_header(pl_mailbox *box, const uint8_t *copies, size_t size, uint64_t serial,
                            int peer, void *header, pl_error *fatal);

/* These set the error for a message from a peer, and return false. */
bool pl_fail_damaged(pl_mailbox *box, int peer);
bool pl_fail_unframed(const pl_mailbox *box, int peer, pl_error *fatal);

#endif
