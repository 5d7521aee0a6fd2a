/* Exports the pulseloco command, for __main__.py to run. */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

#include "../cli/run.h"
#include "glue.h"

/* Python ignores SIGPIPE, and its sockets rely on that. The native command dies of it when nobody
 * reads its output any more. This does each where it belongs. */
static void die_if_output_is_closed(int number) {
    int saved_errno = errno;
    struct pollfd outputs[] = {{.fd = STDOUT_FILENO}, {.fd = STDERR_FILENO}};
    if (poll(outputs, 2, 0) > 0 &&
        ((outputs[0].revents | outputs[1].revents) & (POLLERR | POLLHUP))) {
        signal(number, SIG_DFL);
        raise(number);
    }
    errno = saved_errno;
}

int pulse_python_main(int argc, char **argv, pulse_python_serve_run serve_run,
                      pulse_python_plot plot) {
    const struct sigaction action = {.sa_handler = die_if_output_is_closed, .sa_flags = SA_RESTART};
    sigaction(SIGPIPE, &action, NULL);
    return run_command(argc, argv, &(package_services){serve_run, plot});
}
