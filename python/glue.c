/* The two things that the Python package cannot do well through the public API. */
#include "allreduce/comm.h"

/* A transport's `test`, on a status that Python sets, and that is -1 until then. It is called so
 * often that taking the GIL for it would slow training down. */
PULSE_API pulse_status pulse_python_test(void *status, int *done);

/* Collective. Fails a round on all ranks with this rank's sentence. */
PULSE_API pulse_status pulse_python_refuse(pulse_comm *comm, const char *sentence);

pulse_status pulse_python_test(void *status, int *done) {
    int seen = atomic_load((atomic_int *)status);
    *done = seen >= 0;
    return *done ? (pulse_status)seen : PULSE_OK;
}

static bool refuse(pl_engine *engine, void *sentence, pl_error *error) {
    return pl_fail(error, PULSE_ERROR_ARGUMENT, "rank %d: %s", engine->workspace->rank,
                   (const char *)sentence);
}

pulse_status pulse_python_refuse(pulse_comm *comm, const char *sentence) {
    static const pl_backend refusing = {.accept = refuse};
    return pl_run_round(comm, (pl_call){.backend = &refusing, .stream = (void *)sentence});
}
