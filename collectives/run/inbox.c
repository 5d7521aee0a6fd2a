#include "run/inbox.h"

#include <stdlib.h>

pl_peer *pl_peer_of(pl_inbox *inbox, uint64_t tag) {
    pl_peer **link = &inbox->peers;
    while (*link && (*link)->tag != tag)
        link = &(*link)->next;
    if (!*link && (*link = calloc(1, sizeof **link)))
        (*link)->tag = tag;
    inbox->is_incomplete |= !*link;
    return *link;
}

pl_peer *pl_note_process(pl_inbox *inbox, const pl_offer *offer) {
    pl_peer *peer = pl_peer_of(inbox, offer->tag);
    if (peer && offer->process > peer->process) {
        peer->process = offer->process;
        peer->has_left = false;
    }
    return peer;
}

static void drop_offers(pl_inbox *inbox) {
    for (pl_received *each = inbox->offers, *next; each; each = next) {
        next = each->next;
        pl_drop_file(each->file);
        free(each);
    }
    inbox->offers = NULL;
    inbox->has_due_offer = inbox->has_done_notice = false;
    inbox->snapshot_asked = 0;
}

void pl_note_round(pl_inbox *inbox, const json_t *file) {
    const uint64_t round = inbox->log->head;
    const json_t *entries = pl_entries_of(file);
    drop_offers(inbox);
    if (!file || pl_is_end(file))
        inbox->least_basis = round;
    if (pl_is_end(file))
        inbox->last_end = round;
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        const pl_offer offer = pl_offer_of(entry);
        pl_peer *peer = pl_note_process(inbox, &offer);
        if (!peer)
            return;
        peer->taken[pl_fragment_of(inbox->log->manifest, file)] = peer->last_taken = round;
        peer->has_left |= offer.process == peer->process && pl_flag_in(entry, "has_left");
        peer->seen = pl_clock(inbox->log->client);
        json_decref(peer->report);
        peer->report = json_incref(json_object_get(entry, "report"));
    }
}

static void receive_notice(pl_inbox *inbox, const pl_offer *notice, pl_peer *peer) {
    if (notice->place.kind == PL_STUCK) {
        peer->stuck = pl_open_round(inbox);
        inbox->snapshot_asked = PL_MAX(inbox->snapshot_asked, notice->place.basis + 1);
    } else if (notice->process == peer->process && notice->place.kind == PL_DONE) {
        peer->done = pl_open_round(inbox);
        inbox->has_done_notice = true;
    } else if (notice->process == peer->process && notice->place.kind == PL_BUSY) {
        peer->seen = peer->busy == pl_open_round(inbox) ? peer->seen : pl_clock(inbox->log->client);
        peer->busy = pl_open_round(inbox);
    } else if (notice->process == peer->process && notice->place.kind == PL_LEFT) {
        peer->has_left = true;
    }
}

static bool is_same_update(const pl_offer *a, const pl_offer *b) {
    return a->tag == b->tag && a->process == b->process && a->serial == b->serial;
}

void pl_receive(pl_inbox *inbox, const pl_offer *offer) {
    const uint64_t round = pl_open_round(inbox);
    pl_peer *peer = pl_note_process(inbox, offer);
    if (!peer || offer->place.round != round)
        return;
    if (!pl_has_update(offer)) {
        receive_notice(inbox, offer, peer);
        return;
    }
    const uint64_t basis = offer->place.basis;
    if (basis >= round || basis < inbox->least_basis ||
        basis < peer->taken[pl_open_fragment(inbox)])
        return;
    inbox->has_due_offer |= offer->place.kind == PL_DUE;
    pl_received **link = &inbox->offers;
    while (*link && !is_same_update(&(*link)->offer, offer))
        link = &(*link)->next;
    if (*link)
        return;
    pl_held_file *file = pl_hold_file(inbox->log, pl_update_path(offer), true);
    if (!file || !(*link = malloc(sizeof **link))) { /* the next listing has it again */
        pl_drop_file(file);
        return;
    }
    **link = (pl_received){NULL, *offer, peer, file};
    peer->offered = round;
    peer->seen = pl_clock(inbox->log->client);
}

void pl_free_inbox(pl_inbox *inbox) {
    drop_offers(inbox);
    for (pl_peer *each = inbox->peers, *next; each; each = next) {
        next = each->next;
        json_decref(each->report);
        free(each);
    }
    *inbox = (pl_inbox){0};
}

bool pl_is_expected(const pl_inbox *inbox, const pl_peer *peer) {
    const uint64_t round = pl_open_round(inbox);
    return round > 1 && peer->last_taken == round - 1 && !peer->has_left &&
           peer->offered != round && peer->done != round && peer->stuck != round;
}

int pl_count_others(const pl_inbox *inbox, const pl_peer *own) {
    int count = 0;
    for (const pl_peer *each = inbox->peers; each; each = each->next)
        count +=
            each != own && (each->offered == pl_open_round(inbox) || pl_is_expected(inbox, each));
    return count;
}

bool pl_is_usable(const pl_inbox *inbox, const pl_received *offer) {
    return offer->file->state == PL_READY &&
           pl_count_in(offer->file->header, "fragment") == (uint64_t)pl_open_fragment(inbox);
}

/* A process's later update includes its earlier ones, and a header names those of an earlier
 * process that it includes. */
static bool includes(const pl_received *later, const pl_offer *earlier) {
    size_t covered[2] = {0};
    pl_read_sizes(json_object_get(later->file->header, "covers"), 2, covered);
    return !pl_is_covered(&later->offer, earlier->process, earlier->serial) &&
           (later->offer.process == earlier->process ||
            pl_is_covered(earlier, covered[0], covered[1]));
}

/* The earliest update goes first, since only a later process is there to offer again. It gives way
 * to the latest that includes it, and so on. */
bool pl_is_chosen(const pl_inbox *inbox, const pl_received *offer) {
    const pl_received *chosen = offer;
    for (const pl_received *each = inbox->offers; each; each = each->next)
        if (each->peer == offer->peer && pl_is_usable(inbox, each) &&
            pl_is_covered(&each->offer, chosen->offer.process, chosen->offer.serial))
            chosen = each;
    for (const pl_received *before = NULL; before != chosen;) {
        before = chosen;
        for (const pl_received *each = inbox->offers; each; each = each->next)
            if (each->peer == offer->peer && pl_is_usable(inbox, each) &&
                includes(each, &before->offer) &&
                !pl_is_covered(&each->offer, chosen->offer.process, chosen->offer.serial))
                chosen = each;
    }
    return chosen == offer && pl_is_usable(inbox, offer);
}

int pl_count_chosen(const pl_inbox *inbox) {
    int count = 0;
    for (const pl_received *each = inbox->offers; each; each = each->next)
        count += pl_is_chosen(inbox, each);
    return count;
}

bool pl_is_still_reading(const pl_inbox *inbox) {
    for (const pl_received *each = inbox->offers; each; each = each->next)
        if (each->file->state != PL_READY && each->file->state != PL_UNREADABLE)
            return true;
    return false;
}
