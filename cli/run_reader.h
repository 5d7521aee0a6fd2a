/* Opens a run for the command. */
#ifndef CLI_RUN_READER_H
#define CLI_RUN_READER_H

#include "commands.h"
#include "run/batch.h"
#include "run/join.h"

/* Opens the run at the request's first path. Destroy *run whether or not this succeeds. A signal
 * then ends any wait for the store. */
bool open_run(const request *asked, pulse_run **run, pl_error *error);

/* With the lock. Sets *latest to the last round, which is at least what it is now. */
bool find_latest_round(pulse_run *run, uint64_t *latest, pl_error *error);

#endif
