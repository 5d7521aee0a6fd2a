/* The statistics that come from the channel, whatever the call carried. */
#ifndef PL_TRAFFIC_H
#define PL_TRAFFIC_H

#include "transport/channel.h"

/* Call this after a call has succeeded. Its messages took `crossings` one-way trips before the
 * vote. */
static inline void pl_count_traffic(const pl_channel *channel, size_t crossings,
                                    pulse_stats *stats) {
    stats->bytes_sent = channel->box.bytes_sent;
    stats->bytes_received = channel->box.bytes_received;
    stats->round_trips = pl_channel_round_trips(channel, crossings);
    stats->link_round_trip_seconds = pl_round_trip_seconds(channel->agreed_speed);
    stats->link_bytes_per_second = pl_bytes_per_second(channel->agreed_speed);
}

#endif
