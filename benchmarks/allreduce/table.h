/* The benchmark's output: a table that begins as OSU's does, or JSON. */
#ifndef BENCH_TABLE_H
#define BENCH_TABLE_H

#include "options.h"

/* Figures that are averaged over iterations and ranks. */
typedef enum figure {
    LATENCY_US,
    DENSE_LATENCY_US,
    DENSITY,
    UNION,
    BYTES_SENT,
    DENSE_RING_BYTES,
    WORKSPACE_BYTES,
    SELECT_US,
    ENCODE_US,
    DECODE_US,
    WAIT_US,
    COMMIT_US,
    ROUND_TRIPS,
    LINK_ROUND_TRIP_US,
    LINK_BYTES_PER_SECOND,
    FIGURES
} figure;

typedef struct row {
    size_t size;
    int iterations;
    double means[FIGURES];
    double min_latency_us; /* of the ranks' averages */
    double max_latency_us;
    /* Medians over iterations, of the ratio between the slowest ranks' times. */
    double speedup;
    double against_flat;
    double against_residual;
    pulse_algorithm algorithm;
    bool exact;
} row;

void print_head(const options *settings, const pulse_comm *comm, const char *baseline);
void print_row(const options *settings, const row *result, bool first);
void print_foot(const options *settings);

#endif
