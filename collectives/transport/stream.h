/* Carries a mailbox over a transport's `send` and `receive`, as one stream of frames from each rank
 * to each other. In a call, a stream is:
 *
 *     opening   message ...   vote   [closing, if any rank has failed]
 *
 * with credit frames anywhere between them. A receiver reads no further than the last of these, so
 * nothing is left over, and nothing of the next call is taken in. */
#ifndef PL_STREAM_H
#define PL_STREAM_H

#include "transport/link.h"
#include "transport/mailbox.h"

typedef enum pl_frame_kind {
    PL_FRAME_MESSAGE, /* plus its lane */
    PL_FRAME_OPENING = PL_MESSAGE_LANES,
    PL_FRAME_CREDIT,
    PL_FRAME_CLOSING,
    PL_FRAME_VOTE,                                  /* plus its pl_choice, less 1 */
    PL_FRAME_FAILURE = PL_FRAME_VOTE + PL_FAILS - 1 /* plus its pulse_status */
} pl_frame_kind;

/* A frame is two copies of this and then, if the body is not empty, its checksum and the body. */
typedef struct pl_frame_header {
    uint32_t size;
    uint32_t sent_at;     /* see pl_meter_frame */
    uint32_t least_delay; /* of the frames from the receiver */
    uint16_t credit;
    uint16_t slice_kib;
    uint8_t kind;
    uint8_t budget_shift;
    pl_link_speed speed;
    uint32_t check;
} pl_frame_header;

/* A frame that is partly sent. */
typedef struct pl_frame_writer {
    uint64_t serial; /* frames so far, in all calls */
    pl_message *message;
    size_t size; /* 0 between frames */
    size_t done;
    uint8_t frame[PL_HEADROOM + PL_ERROR_TEXT]; /* the framing of `message`, or a whole frame */
    bool has_opened;
    bool has_voted;
    bool has_closed;
    double last_frame; /* when it was begun */
} pl_frame_writer;

/* A frame that is partly received. */
typedef struct pl_frame_reader {
    uint64_t serial;
    pl_frame_header header;
    pl_message *message;
    size_t done;
    uint8_t frame[PL_HEADROOM + PL_ERROR_TEXT];
    bool has_closed;
    unsigned damaged_headers; /* in a row, in all calls */
    pl_meter meter;
} pl_frame_reader;

typedef struct pl_stream_pair {
    pl_frame_writer out;
    pl_frame_reader in;
} pl_stream_pair;

typedef struct pl_streams {
    pl_mailbox *box;
    pl_link *link;
    pl_stream_pair *pairs; /* for each rank */
    bool sends_opening;
    double last_progress; /* when this rank last computed, or received part of a message */
} pl_streams;

void pl_streams_open(pl_streams *streams);
/* Sends and receives what the transport can take and give now. */
void pl_streams_advance(pl_streams *streams);
/* Also casts this rank's vote, which is `vote` unless a rank has failed. Returns true once the call
 * is over. */
bool pl_streams_poll(pl_streams *streams, pl_choice vote, bool is_idle);
/* Whether the call cannot end until a peer has sent or read more. */
bool pl_streams_await(const pl_streams *streams, int peer);
/* Frees the frames that a fatal error left unfinished. */
void pl_streams_discard(pl_streams *streams);

#endif
