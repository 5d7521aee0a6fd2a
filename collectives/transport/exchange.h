/* Carries a mailbox over a transport's all-to-all-v, in as few exchanges as it can.
 *
 * A receiver must know a batch's size beforehand, so each exchange announces the messages that are
 * ready, and the next one carries them. The first carries the openings, whose size is known. Every
 * exchange also has each rank's vote so far. The call ends when all ranks vote yes in the same
 * exchange, or one exchange after any has failed. So a small round takes three:
 *
 *     opening, announcing the entries      the entries      the vote */
#ifndef PL_EXCHANGE_H
#define PL_EXCHANGE_H

#include "transport/link.h"
#include "transport/mailbox.h"

enum {
    PL_VOTE_SHIFT = 6 /* where a yes lies in the `status` of a batch's header */
};

/* A batch is two copies of this and then, if the body is not empty, its checksum and the body.
 * Versions must recognise each other's handshake, so in a communicator's first exchange all of this
 * is zero except slice_kib, a failure's status and the check. */
typedef struct pl_batch_header {
    uint32_t next_size;
    uint32_t next_payload;
    uint16_t credit;
    pl_link_speed speed;
    uint32_t next_most; /* the sender's largest next body, to any peer and with its payload */
    uint16_t slice_kib;
    uint8_t status; /* the pulse_status of a failure, or else the pl_choice << PL_VOTE_SHIFT */
    uint8_t budget_shift;
    uint32_t check;
} pl_batch_header;

/* One exchange's batches in one direction, with a batch for each peer. */
typedef struct pl_batches {
    uint8_t *data;
    size_t *sizes; /* framing included */
    size_t *offsets;
    pl_device_payload *payloads;
    uint64_t oldest_window; /* that outgoing payloads come from, or UINT64_MAX */
    uint8_t *reserve;       /* preallocated, so that openings, votes and errors never allocate */
    pl_buffer grown;        /* used when the batches do not fit in `reserve` */
    pl_buffer parts;        /* of outgoing payloads */
} pl_batches;

typedef struct pl_exchanges {
    pl_mailbox *box;
    pl_link *link;
    void *memory;      /* one allocation that holds all the per-rank arrays */
    pl_batches out[2]; /* under way and announced, by the parity of their serial numbers */
    pl_batches in;
    size_t *next_sizes; /* of the bodies that the peers have announced */
    size_t *next_payloads;
    size_t slices;   /* in which those will be sent */
    uint64_t serial; /* of the next exchange */
    pl_meter meter;

    /* The rest belongs to the current call. */
    size_t posted;
    bool is_under_way;
    bool is_announced; /* some rank has announced a body */
    pl_batch_header own_header;
    double started; /* the latest exchange, or else the call */
    double started_before;
    double ended;
} pl_exchanges;

/* Returns false if out of memory. */
bool pl_exchanges_init(pl_exchanges *exchanges, pl_mailbox *box, pl_link *link);
/* Frees the batches' memory, unless the transport is stuck with it. */
void pl_exchanges_release(pl_exchanges *exchanges);
void pl_exchanges_destroy(pl_exchanges *exchanges);

void pl_exchanges_open(pl_exchanges *exchanges);
/* Takes in an exchange that has ended, or else starts one if the rank is idle or that pays. Returns
 * true once the call is over. */
bool pl_exchanges_poll(pl_exchanges *exchanges, pl_choice vote, bool is_idle);

/* Whether a peer's batch is known to have arrived, in the exchange that is under way. This is for
 * messages to the user only. Some transports deliver nothing until they have every batch. */
bool pl_exchanges_have_heard(const pl_exchanges *exchanges, int peer);

/* Whether any message has still to leave. */
bool pl_exchanges_have_unsent(const pl_exchanges *exchanges);
/* Returns the lowest payload_tag of the messages that have still to leave, or UINT64_MAX. */
uint64_t pl_oldest_unsent_window(const pl_exchanges *exchanges);

#endif
