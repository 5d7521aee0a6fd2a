/* Checks, lists and writes a patch's chunks on a GPU. Host threads decode the records. The check
 * keeps the places and values that the device finds, within the list budget, so that those records
 * are decoded once and their weights are read once. */
#ifndef PL_CUDA_SYNC_APPLY_H
#define PL_CUDA_SYNC_APPLY_H

#include "sync_staging.h"

/* Runs PL_CHECK, PL_LIST_CHANGES or PL_WRITE_RESULT on at most PL_GPU_BATCH jobs. A failure sets
 * the queue's error, or a job's. */
void pl_apply_on_gpu(pulse_sync *sync, pl_sync_op op, pl_chunk_job *jobs, size_t count);

#endif
