/* Declares the parsed command line, and the function that runs each subcommand. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

#include "sync/pipeline.h"

typedef struct request request;
typedef bool (*command)(pulse_sync *sync, const request *asked, pl_error *error);

struct request {
    command run;
    const struct package_services *package; /* NULL in the native program */
    const char *paths[2];                   /* A path that was left out is NULL. */
    const char *output;
    const char *base;
    pl_store includes; /* The patterns of --include, as a path list. The caller closes it. */
    uint64_t step;     /* This and base_step are PULSE_ANY_STEP unless they were given. */
    uint64_t base_step;
    uint64_t round; /* Likewise. */
    uint64_t rounds;
    const char *plot;
    pulse_chain_config chain;
    double interval;
    int threads;
    bool follow;
    bool force;
    bool json;
    bool quiet;
};

/* Returns -1 if the command should run, and otherwise the status to exit with. */
int parse_request(int argc, char **argv, request *asked);

bool run_diff(pulse_sync *sync, const request *asked, pl_error *error);
bool run_apply(pulse_sync *sync, const request *asked, pl_error *error);
bool run_inspect(pulse_sync *sync, const request *asked, pl_error *error);
bool run_publish(pulse_sync *sync, const request *asked, pl_error *error);
bool run_pull(pulse_sync *sync, const request *asked, pl_error *error);
bool run_prune(pulse_sync *sync, const request *asked, pl_error *error);
bool run_status(pulse_sync *sync, const request *asked, pl_error *error);
bool run_verify(pulse_sync *sync, const request *asked, pl_error *error);

#endif
