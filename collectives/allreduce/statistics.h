/* Reports a round's statistics, to the log and to pulse_comm_get_stats. */
#ifndef PL_STATISTICS_H
#define PL_STATISTICS_H

#include "pulseloco.h"

/* Logs the statistics of the round that has just been committed. */
void pl_log_commit(pulse_comm *comm);
void pl_log_allgather(pulse_comm *comm);

#endif
