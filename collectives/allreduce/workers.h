/* Shares numbered jobs among an engine's threads. */
#ifndef PL_WORKERS_H
#define PL_WORKERS_H

#include "allreduce/engine.h"

/* On failure it sets worker->error. */
typedef bool (*pl_task)(void *context, pl_worker *worker, size_t job);

/* Zeroes the workers' results, and runs the jobs. The earliest job's failure is told, so that the
 * sentence does not depend on the threads. */
bool pl_share_jobs(pl_engine *engine, size_t count, pl_task task, void *context, pl_error *error);

/* Books the time since the last call, or since the job began, to a phase. */
void pl_lap(pl_worker *worker, pl_phase phase);

/* Passes on why a packet could not be decoded, and names its sender if it was malformed. */
bool pl_blame_packet(const pl_engine *engine, int sender, const pl_error *cause, pl_error *error);

#endif
