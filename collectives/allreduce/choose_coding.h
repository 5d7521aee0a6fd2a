/* Chooses how much work to put into packets, for PULSE_CODEC_AUTO. More work means fewer bytes, so
 * a round ends soonest when the wire and the processor are about equally busy. */
#ifndef PL_CHOOSE_CODING_H
#define PL_CHOOSE_CODING_H

#include "allreduce/backend.h"

/* Totals that fade, so that their ratios follow the recent stages. */
typedef struct pl_work_total {
    double plain_bytes; /* of the packets, had they been plain */
    double bytes;
    double seconds;
} pl_work_total;

/* What this rank has measured of its own work. It starts zero-initialised. */
typedef struct pl_coding_costs {
    pl_work_total selecting; /* `bytes` is unused */
    pl_work_total encoding[PL_CODINGS];
} pl_coding_costs;

/* Records a stage that has run, and the time that it took by pl_phase. Its packets must be in host
 * memory. */
void pl_record_costs(pl_coding_costs *costs, const pl_plan *plan, pl_stage stage,
                     const pl_packets *packets, const double *seconds);

/* Returns the effort for a stage. `rate` is that between two ranks, in bytes a second, or 0 if it
 * is not known. `overlap` is from pl_channel_overlap. */
double pl_choose_effort(const pl_coding_costs *costs, const pl_plan *plan, double rate,
                        double overlap);

#endif
