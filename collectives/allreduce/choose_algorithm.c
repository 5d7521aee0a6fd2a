#include "allreduce/choose_algorithm.h"

#include <math.h>

enum {
    ENTRY_BYTES = 3,
    /* The cost of split's extra messages to each peer, network headers included. */
    SPLIT_OVERHEAD_BYTES = 256
};

/* A core's time to decode an entry, and to add up an element of a shard. */
static const double DECODING_SECONDS = 5e-9;
static const double ADDING_SECONDS = 1e-9;
static const double USUAL_DENSITY = 0.05;
static const double USUAL_RATE = 125e6; /* 1 Gbit/s */
/* A round trip shorter than this is mostly the scheduler's noise. */
static const double NEGLIGIBLE_ROUND_TRIP = 2e-3;

static size_t find(const pl_history *history, uint64_t elements) {
    size_t at = 0;
    while (at < PL_REMEMBERED_SIZES - 1 && history->rounds[at].elements != elements)
        at++;
    return at;
}

void pl_remember_round(pl_history *history, pl_round_totals totals) {
    memmove(history->rounds + 1, history->rounds, find(history, totals.elements) * sizeof totals);
    history->rounds[0] = totals;
}

/* Predicts the size of packets with so many entries. The gate's have about the same bytes for each.
 * The dithered rule's are mostly positions, which cost less the denser they are: about
 * log2(elements / entries) + 2.5 bits each, with the sign. */
static double packet_bytes(double entries, uint64_t elements, bool dithered) {
    if (!dithered || entries == 0)
        return ENTRY_BYTES * entries;
    /* A logarithm that is linear between powers of two, since libm's may differ between ranks. */
    int exponent;
    double fraction = frexp((double)elements / entries, &exponent);
    return entries * (exponent + 2 * fraction + 0.5) / 8;
}

/* This uses only basic IEEE operations, so every rank reaches the same choice. */
const pl_algorithm *pl_choose_algorithm(const pl_history *history, uint64_t elements, bool dithered,
                                        int ranks, pl_link_speed speed, double extra_trips) {
    if (ranks < 3 || elements == 0)
        return &pl_allgather;
    /* With no round to go by, guess that the ranks' entries overlap much, as they do in training.
     * That is the safer guess, since split never sends more than (R + 1) / R of what all-gather
     * does. */
    const pl_round_totals *last = &history->rounds[find(history, elements)];
    bool is_known = last->elements == elements;
    double selected = is_known ? (double)last->selected / ranks : USUAL_DENSITY * (double)elements;
    double in_union = is_known ? (double)last->in_union : selected * (ranks + 1) / ranks;
    double saved = pl_allgather.entries_sent(selected, in_union, ranks) -
                   pl_split.entries_sent(selected, in_union, ranks);
    double own_bytes = packet_bytes(selected, elements, dithered);
    double union_bytes = packet_bytes(in_union, elements, dithered);
    double bytes_saved = pl_allgather.entries_sent(own_bytes, union_bytes, ranks) -
                         pl_split.entries_sent(own_bytes, union_bytes, ranks);

    double rate = speed.rate ? pl_bytes_per_second(speed) * (ranks - 1) : USUAL_RATE;
    double gain = (bytes_saved - (double)SPLIT_OVERHEAD_BYTES * (ranks - 1)) / rate;
    /* Split also saves work, but that is no reason to send more bytes. */
    if (gain > 0)
        gain += fmax(saved, 0) * DECODING_SECONDS +
                (double)elements * (ranks - 1) / ranks * ADDING_SECONDS;
    double round_trip = pl_round_trip_seconds(speed);
    /* A guessed density may be twenty times too low, so it must not cost a dense round dearly. */
    double delay = round_trip < NEGLIGIBLE_ROUND_TRIP ? 0 : extra_trips * round_trip;
    return gain > (is_known ? delay : delay * USUAL_DENSITY) ? &pl_split : &pl_allgather;
}
