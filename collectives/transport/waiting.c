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

static bool is_any(const pl_channel *channel, int peer) {
    (void)channel;
    (void)peer;
    return true;
}

static bool is_unheard(const pl_channel *channel, int peer) {
    return !pl_exchanges_have_heard(&channel->exchanges, peer);
}

static bool is_unfinished(const pl_channel *channel, int peer) {
    return pl_streams_await(&channel->streams, peer);
}

static bool is_absent(const pl_channel *channel, int peer) {
    const pl_peer *state = &channel->box.peers[peer];
    return !state->has_opening && state->vote == PL_NO_VOTE;
}

static peer_list find_peers(const pl_channel *channel, bool (*test)(const pl_channel *, int)) {
    peer_list found = {0};
    for (int peer = 0; peer < channel->box.ranks; peer++) {
        if (peer == channel->box.rank || !test(channel, peer))
            continue;
        if (found.count < MOST_NAMED)
            found.first[found.count] = peer;
        found.count++;
    }
    return found;
}

static const char *noun(const pl_channel *channel) {
    return channel->link.transport.flags & PL_TRANSPORT_JOINS_SITES ? "site" : "rank";
}

/* A peer that has joined the call may itself be waiting for another, so those that have not are
 * named alone. Where the culprit cannot be told, the text says "one of". */
static void name_awaited(const pl_channel *channel, char text[NAMES_TEXT]) {
    peer_list peers = find_peers(channel, channel->uses_streams ? is_absent : is_unheard);
    bool is_certain =
        peers.count > 0 && (channel->uses_streams || peers.count < channel->box.ranks - 1);
    if (peers.count == 0 && channel->uses_streams)
        peers = find_peers(channel, is_unfinished);
    if (peers.count == 0)
        peers = find_peers(channel, is_any);

    int size = snprintf(text, NAMES_TEXT, "%s%s%s", peers.count > 1 && !is_certain ? "one of " : "",
                        noun(channel), peers.count > 1 ? "s" : "");
    for (int i = 0; i < PL_MIN(peers.count, MOST_NAMED); i++) {
        const char *separator = i == 0 ? " " : i == peers.count - 1 ? " and " : ", ";
        size += snprintf(text + size, NAMES_TEXT - (size_t)size, "%s%d", separator, peers.first[i]);
    }
    if (peers.count > MOST_NAMED)
        snprintf(text + size, NAMES_TEXT - (size_t)size, " and %d more", peers.count - MOST_NAMED);
}

void pl_tell_of_wait(const pl_channel *channel) {
    char names[NAMES_TEXT];
    name_awaited(channel, names);
    fprintf(stderr, "pulseloco %s %d: has waited %.0f s for %s\n", noun(channel), channel->box.rank,
            channel->link.waited, names);
}

void pl_add_awaited(const pl_channel *channel, pl_error *error) {
    char names[NAMES_TEXT];
    name_awaited(channel, names);
    const pl_error cause = *error;
    *error = (pl_error){0};
    pl_fail(error, cause.status, "%s; it was waiting for %s, which may be dead, cut off or late",
            cause.text, names);
}
