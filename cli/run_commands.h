/* What `pull`, `verify` and `inspect` do with a run. */
#ifndef CLI_RUN_COMMANDS_H
#define CLI_RUN_COMMANDS_H

#include "commands.h"

bool pull_from_run(pulse_sync *sync, const request *asked, pl_error *error);
bool verify_run(pulse_sync *sync, const request *asked, pl_error *error);
bool inspect_run(pulse_sync *sync, const request *asked, pl_error *error);

#endif
