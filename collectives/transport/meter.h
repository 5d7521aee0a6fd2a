/* Measures a link's rate and round-trip time from the traffic that it carries anyway. */
#ifndef PL_METER_H
#define PL_METER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A measurement as ranks tell it to each other: each figure is a logarithm, in steps of 6%, and 0
 * if it is not known. */
typedef struct pl_link_speed {
    uint8_t rate; /* of the bytes between one pair of ranks */
    uint8_t round_trip;
} pl_link_speed;

/* Return 0 if the figure is not known. All ranks get the same bits from these. */
double pl_bytes_per_second(pl_link_speed speed);
double pl_round_trip_seconds(pl_link_speed speed);

/* Combines two ranks' measurements, into the lower rate and the shorter round trip. The slowest
 * link bounds a round, and a round trip is overestimated whenever a rank is late. */
pl_link_speed pl_combine_speeds(pl_link_speed a, pl_link_speed b);

typedef struct pl_transfer_total {
    double bytes;
    double seconds;
} pl_transfer_total;

/* What one rank knows of the way from a peer. It starts zero-initialised. */
typedef struct pl_meter {
    double rate;           /* bytes a second */
    double round_trip;     /* seconds */
    double rate_when_full; /* as last measured on a full link */
    double growth;         /* how far the rate is next raised, if the link never fills */

    /* The samples since the rate was last updated. Bytes that were queued behind others show the
     * link's rate. The rest show only what it can do in a burst. */
    pl_transfer_total queued;
    pl_transfer_total unqueued;
    double sampling_since;
    size_t unsampled_bytes; /* in this call, that had waited for this rank */
    int blind_calls;        /* in a row, that had only such bytes */

    /* The least time that a frame has taken in this call, in microseconds from the peer's clock to
     * this rank's. It includes the offset between the clocks, and is 0 before the first frame. */
    uint32_t least_delay;
    double last_arrival;
} pl_meter;

/* The time that a sender puts in a frame. It wraps round. */
uint32_t pl_timestamp(double seconds);

/* Call this as each collective call begins. */
void pl_meter_begin(pl_meter *meter);

/* Records a frame that has arrived whole at `now`. `their_least_delay` is the peer's least_delay
 * for this rank's frames: in the sum of the two, the clocks' offset cancels. */
void pl_meter_frame(pl_meter *meter, size_t bytes, uint32_t sent_at, uint32_t their_least_delay,
                    double now);

/* Records an exchange, in which this rank's largest message had `bytes`. `since_previous` is the
 * time from the start of the exchange before it, or 0 for the first of a call. */
void pl_meter_exchange(pl_meter *meter, size_t bytes, double seconds, double since_previous);

/* Updates the rate, if there are enough samples. Until the call's data has all arrived, that takes
 * more of them. Returns whether it did. */
bool pl_meter_update(pl_meter *meter, double now, bool has_all_data);

/* Returns the lowest rate and the longest round trip of `count` meters, `stride` bytes apart. */
pl_link_speed pl_slowest(const pl_meter *meters, size_t count, size_t stride);

#endif
