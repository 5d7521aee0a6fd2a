/* The library's engine: a thread for each request that is running, and one for the alarm. */
#ifndef PL_RUN_THREADS_H
#define PL_RUN_THREADS_H

#include "run/client.h"

extern const pl_engine pl_thread_engine;

#endif
