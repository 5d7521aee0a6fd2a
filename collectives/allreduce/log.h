/* The lines that the library logs, when asked to. */
#ifndef PL_LOG_H
#define PL_LOG_H

#include "allreduce/comm.h"

void pl_log_settings(const pulse_comm *comm);
void pl_log_failure(const pulse_comm *comm);
void pl_log_commit(pulse_comm *comm);

#endif
