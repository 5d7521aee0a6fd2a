#include "run.h"

#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

#include "commands.h"
#include "json_guard.h"
#include "messages.h"
#include "progress.h"

static int exit_status(pulse_status status) {
    switch (status) {
    case PULSE_OK:
        return 0;
    case PULSE_ERROR_ARGUMENT:
        return 2;
    case PULSE_ERROR_WRONG_BASE:
        return 3;
    case PULSE_ERROR_REPEATED:
        return 4;
    case PULSE_ERROR_CORRUPT:
        return 5;
    case PULSE_ERROR_IO:
        return 6;
    case PULSE_ERROR_NOT_FOUND:
        return 7;
    case PULSE_ERROR_CONFLICT:
        return 8;
    default:
        return 1;
    }
}

/* Raises the limit on open files, because all files of a checkpoint are open at once. */
static void allow_many_files(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

int run_command(int argc, char **argv, const package_services *package) {
    guard_json_memory();
    request asked;
    int status = parse_request(argc, argv, &asked);
    if (status >= 0) {
        pl_store_close(&asked.includes);
        return status;
    }
    asked.package = package;
    allow_many_files();
    /* A write past the size limit then fails, and does not kill the process. */
    signal(SIGXFSZ, SIG_IGN);
    pl_error error = {0};
    pulse_sync *sync = pl_make_sync(asked.threads, &pl_host_sync, &error);
    if (sync) {
        watch_progress(sync, !asked.quiet);
        asked.run(sync, &asked, &error);
    }
    pulse_sync_destroy(sync);
    pl_store_close(&asked.includes);
    clear_progress();
    if (error.status == PULSE_ERROR_ABORTED)
        raise(stop_signal());
    if (fflush(stdout) != 0)
        pl_fail_on(&error, "write", "the standard output");
    if (error.status != PULSE_OK)
        print_error("%s", error.text);
    return exit_status(error.status);
}
