/* Runs a round up to its commit. A rank sends its call header, and then selects and sends one
 * window after another, without waiting for the others. It adds up each window once all ranks'
 * entries for it have come, and votes once it has the sums of all. The pipeline only reads the
 * caller's buffers. It ends either with the back end ready to commit, or with the channel's error
 * set. */
#ifndef PL_PIPELINE_H
#define PL_PIPELINE_H

#include "allreduce/backend.h"
#include "allreduce/choose_algorithm.h"
#include "allreduce/choose_coding.h"
#include "allreduce/message_body.h"
#include "comm/comm.h"

typedef struct pl_pipeline {
    /* These last as long as the communicator. */
    pulse_comm *comm;
    pl_limits limits;
    pl_metadata metadata; /* its totals belong to the current round */
    pl_buffer spans;      /* the arrays of `packets` */
    pl_history history;
    bool was_on_devices; /* in the last round, all ranks were PL_ON_DEVICE */
    pl_coding_costs costs;
    /* Tests set this, to mix codings whatever the link's speed. It takes effect if above 0. */
    double forced_effort;

    /* The rest belongs to the current round. */
    pl_backend *backend;
    pl_round_spec round;
    pl_packets packets;

    bool has_opened;
    bool has_agreed; /* all call headers have come, and are alike */
    bool has_plan;
    bool is_slow; /* all ranks agreed, before this round, that the link hides the host's coding */
    bool stays_on_devices;
    /* How many windows have had each kind of work. */
    size_t selected;
    size_t added_up;
    size_t collected;
    uint64_t own_fingerprints[PL_KEPT_WINDOWS];

    double began;
    double seconds[PL_PHASES];
    pulse_stats stats;
} pl_pipeline;

/* Returns false if out of memory. Call pl_pipeline_destroy even then. */
bool pl_pipeline_init(pl_pipeline *pipeline, pulse_comm *comm, pl_backend *backend);
void pl_pipeline_destroy(pl_pipeline *pipeline);

/* Checks the call, and does not communicate. If the call is invalid, or the channel's error was
 * already set, pl_pipeline_advance reports that on every rank. */
void pl_pipeline_begin(pl_pipeline *pipeline, const pl_call *call, pl_backend *backend);

/* Goes as far as it can without waiting. PL_ARRIVED means that the round may be committed. */
pl_progress pl_pipeline_advance(pl_pipeline *pipeline);

#endif
