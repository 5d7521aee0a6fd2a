/* What a site knows of the *open round*, which is the one after the log's head: who has offered
 * what, and who is still expected. Everything here needs the client's lock. */
#ifndef PL_RUN_INBOX_H
#define PL_RUN_INBOX_H

#include "run/log.h"

/* A site that the log or a listing has named. The rounds here are the last in which each was so. */
typedef struct pl_peer {
    struct pl_peer *next;
    uint64_t tag;
    uint64_t process; /* the latest to have had its name */
    bool has_left;    /* that process has */
    uint64_t taken[PL_MOST_FRAGMENTS];
    uint64_t last_taken; /* in any fragment */
    uint64_t offered;    /* an update */
    uint64_t done;
    uint64_t busy;
    uint64_t stuck;
    double seen;    /* when it last showed a sign of life, on this site's clock */
    json_t *report; /* from its last update that was taken, or NULL */
} pl_peer;

typedef struct pl_received {
    struct pl_received *next;
    pl_offer offer;
    pl_peer *peer;
    pl_held_file *file;
} pl_received;

typedef struct pl_inbox {
    pl_log *log;
    pl_peer *peers;
    /* An offer with an earlier basis is void, or this site cannot tell that it is not. */
    uint64_t least_basis;
    uint64_t last_end;
    pl_received *offers; /* those that are not void */
    bool has_due_offer;
    bool has_done_notice;
    uint64_t snapshot_asked; /* the round of which a stuck site needs one, plus 1; or 0 */
    bool is_incomplete;      /* memory ran out, so it cannot be trusted */
} pl_inbox;

static inline uint64_t pl_open_round(const pl_inbox *inbox) {
    return inbox->log->head + 1;
}

static inline int pl_open_fragment(const pl_inbox *inbox) {
    return pl_fragment_after(inbox->log->manifest, pl_count_in(inbox->log->last, "count"));
}

/* Returns NULL if out of memory. */
pl_peer *pl_peer_of(pl_inbox *inbox, uint64_t tag);

/* The same for the site of an offer, whose process may be a new one. */
pl_peer *pl_note_process(pl_inbox *inbox, const pl_offer *offer);

/* Notes who took part in the round that has become the head, and starts afresh for the next. */
void pl_note_round(pl_inbox *inbox, const json_t *file);
/* Takes an offer to the open round, unless it has it. */
void pl_receive(pl_inbox *inbox, const pl_offer *offer);
void pl_free_inbox(pl_inbox *inbox);

/* Whether it was in the last round, and has neither answered nor said that it will not. */
bool pl_is_expected(const pl_inbox *inbox, const pl_peer *peer);
/* Counts the sites besides `own` that have offered, or are expected to. */
int pl_count_others(const pl_inbox *inbox, const pl_peer *own);

/* Whether it has been read, is valid, and is of the open round's fragment. */
bool pl_is_usable(const pl_inbox *inbox, const pl_received *offer);
/* Whether the open round would take it. That is one for each site. */
bool pl_is_chosen(const pl_inbox *inbox, const pl_received *offer);
int pl_count_chosen(const pl_inbox *inbox);
bool pl_is_still_reading(const pl_inbox *inbox);

#endif
