#include "transport/waiting.h"

#include <stdio.h>

enum {
    MOST_NAMED = 8,
    NAMES_TEXT = 64 + MOST_NAMED * sizeof ", 2147483647"
};

typedef struct peer_list {
    int count;
    int first[MOST_NAMED];
} peer_list;

static bool is_any(pl_wait wait, int peer) {
    (void)wait;
    (void)peer;
    return true;
}

static bool is_unheard(pl_wait wait, int peer) {
    return !pl_exchanges_have_heard(wait.exchanges, peer);
}

static bool is_unfinished(pl_wait wait, int peer) {
    return pl_streams_await(wait.streams, peer);
}

static bool is_absent(pl_wait wait, int peer) {
    const pl_peer *state = &wait.exchanges->box->peers[peer];
    return !state->has_opening && state->vote == PL_NO_VOTE;
}

static peer_list find_peers(pl_wait wait, bool (*test)(pl_wait, int)) {
    peer_list found = {0};
    for (int peer = 0; peer < wait.exchanges->box->ranks; peer++) {
        if (peer == wait.exchanges->box->rank || !test(wait, peer))
            continue;
        if (found.count < MOST_NAMED)
            found.first[found.count] = peer;
        found.count++;
    }
    return found;
}

static const char *noun(pl_wait wait) {
    return wait.exchanges->link->transport.flags & PL_TRANSPORT_JOINS_SITES ? "site" : "rank";
}

/* A peer that has joined the call may itself be waiting for another, so those that have not are
 * named alone. Where the culprit cannot be told, the text says "one of". */
static void name_awaited(pl_wait wait, char text[NAMES_TEXT]) {
    peer_list peers = find_peers(wait, wait.streams ? is_absent : is_unheard);
    bool is_certain =
        peers.count > 0 && (wait.streams || peers.count < wait.exchanges->box->ranks - 1);
    if (peers.count == 0 && wait.streams)
        peers = find_peers(wait, is_unfinished);
    if (peers.count == 0)
        peers = find_peers(wait, is_any);

    int size = snprintf(text, NAMES_TEXT, "%s%s%s", peers.count > 1 && !is_certain ? "one of " : "",
                        noun(wait), peers.count > 1 ? "s" : "");
    for (int i = 0; i < PL_MIN(peers.count, MOST_NAMED); i++) {
        const char *separator = i == 0 ? " " : i == peers.count - 1 ? " and " : ", ";
        size += snprintf(text + size, NAMES_TEXT - (size_t)size, "%s%d", separator, peers.first[i]);
    }
    if (peers.count > MOST_NAMED)
        snprintf(text + size, NAMES_TEXT - (size_t)size, " and %d more", peers.count - MOST_NAMED);
}

void pl_tell_of_wait(pl_wait wait) {
    char names[NAMES_TEXT];
    name_awaited(wait, names);
    fprintf(stderr, "pulseloco %s %d: has waited %.0f s for %s\n", noun(wait),
            wait.exchanges->box->rank, wait.exchanges->link->waited, names);
}

void pl_add_awaited(pl_wait wait, pl_error *error) {
    char names[NAMES_TEXT];
    name_awaited(wait, names);
    const pl_error cause = *error;
    *error = (pl_error){0};
    pl_fail(error, cause.status, "%s; it was waiting for %s, which may be dead, cut off or late",
            cause.text, names);
}
