/* Runs the cases whose names hold any of the arguments, or all. Exits with 77, a skip, if there is
 * no GPU; --probe does no more than that. CUDA does not survive a fork, so this process never uses
 * it. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "fixture.h"

static bool in_child(bool (*run)(void)) {
    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        const char *seconds = getenv("GPU_TEST_CASE_SECONDS");
        alarm(seconds ? (unsigned)strtoul(seconds, NULL, 10) : 600);
        exit(!run() || failed_expectations() > 0);
    }
    int status;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

static bool has_gpu(void) {
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0)
        return true;
    pulse_cuda_check();
    printf("SKIP: %s\n", pulse_last_error());
    return false;
}

static bool is_chosen(const char *name, char **words) {
    bool chosen = !words[0];
    for (; *words; words++)
        chosen |= strstr(name, *words) != NULL;
    return chosen;
}

int main(int argc, char **argv) {
    const test_case *const lists[] = {conformance_cases, large_cases,  error_cases,
                                      patch_cases,       update_cases, emulator_cases};
    if (!in_child(has_gpu))
        return 77;
    if (argc > 1 && strcmp(argv[1], "--probe") == 0)
        return 0;
    int ran = 0;
    int failed = 0;
    for (size_t list = 0; list < sizeof lists / sizeof(const test_case *); list++) {
        for (const test_case *each = lists[list]; each->name; each++) {
            if (!is_chosen(each->name, argv + 1))
                continue;
            double start = pl_now();
            bool passed = in_child(each->run);
            printf("%s: %s (%.1f s)\n", passed ? "PASS" : "FAIL", each->name, pl_now() - start);
            ran++;
            failed += !passed;
        }
    }
    printf("%d ran, and %d failed\n", ran, failed);
    return ran == 0 || failed > 0;
}
