#include "transport/meter.h"

#include <math.h>

#include "base/bytes.h"

enum {
    STEPS_PER_OCTAVE = 12,
    ENOUGH_BYTES = 512 << 10,
    SMALL_EXCHANGE = 64 << 10, /* its time says nothing of the rate */
    JITTER_US = 200
};

static const double LOWEST_RATE = 16e3;
static const double SHORTEST_ROUND_TRIP = 8e-6;
static const double ENOUGH_QUEUEING = 8e-3;
static const double UPDATE_INTERVAL = 0.25;
static const double LEAST_GROWTH = 0.05;

static uint8_t to_steps(double value, double unit) {
    if (value <= 0)
        return 0;
    return (uint8_t)fmin(fmax(round(STEPS_PER_OCTAVE * log2(value / unit)), 1), UINT8_MAX);
}

/* It multiplies, since exp2 may round differently in another rank's C library. */
static double from_steps(uint8_t steps, double unit) {
    double value = ldexp(unit, steps / STEPS_PER_OCTAVE);
    for (int i = 0; i < steps % STEPS_PER_OCTAVE; i++)
        value *= 1.0594630943592953;
    return steps ? value : 0;
}

double pl_bytes_per_second(pl_link_speed speed) {
    return from_steps(speed.rate, LOWEST_RATE);
}

double pl_round_trip_seconds(pl_link_speed speed) {
    return from_steps(speed.round_trip, SHORTEST_ROUND_TRIP);
}

static uint8_t least_known(uint8_t a, uint8_t b) {
    return a && b ? PL_MIN(a, b) : PL_MAX(a, b);
}

pl_link_speed pl_combine_speeds(pl_link_speed a, pl_link_speed b) {
    return (pl_link_speed){least_known(a.rate, b.rate), least_known(a.round_trip, b.round_trip)};
}

uint32_t pl_timestamp(double seconds) {
    return (uint32_t)(uint64_t)(1e6 * seconds);
}

void pl_meter_begin(pl_meter *meter) {
    /* Clocks drift apart between calls. */
    meter->least_delay = 0;
    meter->sampling_since = 0;
    meter->unsampled_bytes = 0;
    /* Samples can only lower the round trip, so let it rise in case the route has changed. */
    meter->round_trip *= 1.125;
}

static void add_round_trip(pl_meter *meter, double seconds) {
    if (seconds > 0 && (meter->round_trip == 0 || seconds < meter->round_trip))
        meter->round_trip = seconds;
}

static void add_sample(pl_transfer_total *total, size_t bytes, double seconds) {
    total->bytes += (double)bytes;
    total->seconds += seconds;
}

void pl_meter_frame(pl_meter *meter, size_t bytes, uint32_t sent_at, uint32_t their_least_delay,
                    double now) {
    uint32_t delay = (pl_timestamp(now) - sent_at) | 1; /* never 0, which means unknown */
    int32_t excess = meter->least_delay ? (int32_t)(delay - meter->least_delay) : INT32_MIN;
    double since_last = now - meter->last_arrival;
    meter->last_arrival = now;
    if (excess < 0)
        meter->least_delay = delay;
    if (their_least_delay)
        add_round_trip(meter, 1e-6 * (int32_t)(meter->least_delay + their_least_delay));

    /* While the delay falls, this rank is catching up on frames that came before it was looking,
     * and how fast it reads those says nothing of the link. */
    if (excess < -JITTER_US) {
        meter->unsampled_bytes += bytes;
        return;
    }
    double waited = 1e-6 * PL_MAX(excess, 0);
    add_sample(waited > since_last ? &meter->queued : &meter->unqueued, bytes,
               fmin(waited, since_last));
    if (meter->sampling_since == 0)
        meter->sampling_since = now;
}

void pl_meter_exchange(pl_meter *meter, size_t bytes, double seconds, double since_previous) {
    /* A peer starts an exchange only once it has this rank's message of the one before. */
    add_round_trip(meter, since_previous);
    if (bytes > SMALL_EXCHANGE)
        add_sample(&meter->queued, bytes, fmax(seconds - meter->round_trip / 2, seconds / 4));
}

/* The link kept up with the sender, so its rate is higher than the traffic's, by an unknown margin.
 * A shaper lets bursts through far above its rate, so a rate that was once measured is raised
 * towards that of the bursts only by steps, which grow until the link fills again. */
static void raise_rate(pl_meter *meter, pl_transfer_total all, double elapsed) {
    double in_bursts = all.bytes / fmax(all.seconds, 1e-6);
    double carried = elapsed >= ENOUGH_QUEUEING ? all.bytes / elapsed : 0;
    meter->growth = fmin(fmax(2 * meter->growth, LEAST_GROWTH), 4);
    double raised = fmax(meter->rate, carried) * (1 + meter->growth);
    meter->rate = meter->rate > 0 ? fmax(fmin(raised, in_bursts), meter->rate) : in_bursts;
}

bool pl_meter_update(pl_meter *meter, double now, bool has_all_data) {
    pl_transfer_total all = {meter->queued.bytes + meter->unqueued.bytes,
                             meter->queued.seconds + meter->unqueued.seconds};
    double elapsed = meter->sampling_since > 0 ? now - meter->sampling_since : 0;
    bool is_first = meter->rate == 0 && all.bytes >= 2 * ENOUGH_BYTES;
    if (!has_all_data && !is_first && elapsed < UPDATE_INTERVAL)
        return false;
    if ((meter->queued.seconds >= ENOUGH_QUEUEING && meter->queued.bytes >= SMALL_EXCHANGE) ||
        (meter->unqueued.bytes == 0 && meter->queued.bytes >= ENOUGH_BYTES)) {
        double rate = meter->queued.bytes / fmax(meter->queued.seconds, 1e-6);
        /* A rate that has been seen only once may be TCP's slow start, or a stall. */
        meter->growth = fabs(rate - meter->rate_when_full) < rate / 4 ? 0 : 0.5;
        meter->rate = meter->rate_when_full = rate;
    } else if (all.bytes >= ENOUGH_BYTES) {
        raise_rate(meter, all, elapsed);
    } else {
        /* A rank that is always late sees nothing of the link, and leaves it to the others. */
        if (has_all_data && meter->unsampled_bytes >= ENOUGH_BYTES && ++meter->blind_calls > 1)
            meter->rate = 0;
        return false;
    }
    meter->blind_calls = 0;
    meter->queued = meter->unqueued = (pl_transfer_total){0};
    meter->sampling_since = 0;
    return true;
}

pl_link_speed pl_slowest(const pl_meter *meters, size_t count, size_t stride) {
    double rate = INFINITY;
    double round_trip = 0;
    for (size_t i = 0; i < count; i++) {
        const pl_meter *meter = (const pl_meter *)((const char *)meters + i * stride);
        rate = meter->rate > 0 ? fmin(rate, meter->rate) : rate;
        round_trip = fmax(round_trip, meter->round_trip);
    }
    return (pl_link_speed){isinf(rate) ? 0 : to_steps(rate, LOWEST_RATE),
                           to_steps(round_trip, SHORTEST_ROUND_TRIP)};
}
