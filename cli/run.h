/* The whole command, for the program and for the Python package to call. */
#ifndef CLI_RUN_H
#define CLI_RUN_H

/* What the Python package does for the command. */
typedef struct package_services {
    /* Serves a URL, which it has registered, as a run's from now on. */
    void (*serve_run)(const char *url);
    /* Draws a status report, given as JSON, or with NULL only checks that it could. Returns NULL,
     * or why it cannot. */
    const char *(*plot)(const char *status, const char *path);
} package_services;

/* Returns the exit status, or ends the process with the signal that stopped the command. It sets
 * signal handlers and limits, and uses getopt, so a process can call it only once. `package` may be
 * NULL. */
int run_command(int argc, char **argv, const package_services *package);

#endif
