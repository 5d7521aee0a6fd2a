/* Runs a round's per-chunk jobs on the communicator's threads, each of which has its own
 * scratch. */
#ifndef PL_WORKERS_H
#define PL_WORKERS_H

#include "allreduce/backend.h"
#include "codec/codec.h"
#include "comm/comm.h"

/* One thread's scratch, and its part of a stage's results. */
typedef struct pl_worker {
    _Alignas(64) pl_codec codec;
    pl_buffer sparse; /* a chunk's worth of values, and two masks */
    pl_buffer dense;
    pl_buffer runs;
    pl_error error;
    size_t failed_job;
    uint64_t fingerprint;
    uint64_t selected;
    uint64_t in_union;
    double clock;
    double seconds[PL_PHASES];
} pl_worker;

/* One worker for each thread. Set `comm` and `advance_channel`, and zero the rest. */
typedef struct pl_workers {
    pulse_comm *comm;
    /* Points to pl_channel_advance, which the CUDA library cannot link to directly. */
    void (*advance_channel)(pl_channel *channel);
    pl_worker *all;
    int count;
} pl_workers;

/* Makes a worker for each of the communicator's threads, whose number may have changed. */
bool pl_workers_prepare(pl_workers *workers, pl_error *error);
/* Frees the workers' scratch. The workers stay usable. */
void pl_workers_release(pl_workers *workers);
void pl_workers_destroy(pl_workers *workers);

/* Lets the transport advance. The thread that runs a stage calls this often, since MPI moves data
 * only while it is called. */
static inline void pl_keep_transport_moving(const pl_workers *workers) {
    workers->advance_channel(&workers->comm->channel);
}

/* Runs one job. On failure it sets worker->error and returns false. */
typedef bool (*pl_task)(void *context, pl_worker *worker, size_t job);

/* Zeroes the workers' results, and runs the jobs. If several fail, the lowest-numbered job's error
 * is reported, so that the message does not depend on thread scheduling. */
bool pl_share_jobs(pl_workers *workers, size_t count, pl_task task, void *context, pl_error *error);

/* Adds the time since the last call, or since the job began, to a phase. */
void pl_record_time(pl_worker *worker, pl_phase phase);

/* Copies a decoding error from `cause` to `error`, adding the sender's rank if the packet was
 * malformed. Returns false. */
bool pl_blame_packet(int rank, int sender, const pl_error *cause, pl_error *error);

#endif
