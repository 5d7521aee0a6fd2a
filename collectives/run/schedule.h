/* What schedule.c shares with leaving.c. It all needs the client's lock. */
#ifndef PL_RUN_SCHEDULE_H
#define PL_RUN_SCHEDULE_H

#include "run/site.h"

/* Whether any fragment has some of these steps. */
bool pl_has_any(const pulse_run *run, const uint64_t *steps);
bool pl_has_offer(const pulse_run *run, int fragment);
/* The site must first have applied any round that took its last update. */
bool pl_may_select(const pulse_run *run, int fragment);

/* Makes the open round due, for a site that has applied all before it. */
pl_task pl_plan_own_round(pulse_run *run, pl_rank_message *order);
/* Fails once no round has come for the timeout. */
pl_task pl_wait_for_round(pulse_run *run, const pl_rank_message *order, pl_error *error);

#endif
