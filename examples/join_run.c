/* An MPI job as one site of a run: mpirun -n 2 join_run FOLDER NAME [OUTER_STEPS]
 *
 * Start other jobs on the same folder at any time, with other names and any number of ranks. */
#include <math.h>
#include <pulseloco_mpi.h>
#include <pulseloco_run.h>
#include <stdio.h>
#include <stdlib.h>

#define N 100000
static float theta[N], local[N], momentum[N], residual[N];

static void check(pulse_status status) {
    if (status != PULSE_OK) {
        fprintf(stderr, "%s\n", pulse_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

/* Stands for your optimizer. Returns the loss. */
static double train(size_t first, size_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++) {
        float error = local[i] - 0.04F * cosf((float)(first + i));
        local[i] -= 0.01F * error;
        squares += error * error;
    }
    return squares / (double)count;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s FOLDER NAME [OUTER_STEPS]\n", argv[0]);
        return 2;
    }
    MPI_Init(&argc, &argv);
    pulse_comm *comm;
    check(pulse_comm_from_mpi(MPI_COMM_WORLD, NULL, &comm));
    const size_t rank = (size_t)pulse_comm_rank(comm), ranks = (size_t)pulse_comm_size(comm);
    const size_t whole = N, first = N * rank / ranks, count = N * (rank + 1) / ranks - first;
    for (size_t i = 0; i < count; i++) /* each rank has a part of the weights */
        theta[i] = local[i] = 0.04F * sinf((float)(first + i));

    const pulse_run_tensor tensor = {
        {"weight", theta, local, momentum, residual, 1, &count, &first, &whole}};
    pulse_run_model model = PULSE_RUN_MODEL_INIT;
    model.tensors = &tensor;
    model.tensor_count = 1;
    check(pulse_updater_create(0, &model.updater));
    pulse_run_config config = PULSE_RUN_CONFIG_INIT;
    config.every = 8;
    config.overlap = 4;
    pulse_run *run;
    check(pulse_run_join(argv[1], argv[2], &config, &model, comm, &run));

    const pulse_run_report *report = pulse_run_get_report(run);
    while (report->steps < (argc > 3 ? strtoull(argv[3], NULL, 10) : 50)) {
        int is_due;
        check(pulse_run_record(run, "loss", train(first, count)));
        check(pulse_run_count_step(run, &is_due));
        if (is_due)
            check(pulse_run_advance(run, &model, PULSE_RUN_AS_DUE));
    }
    check(pulse_run_advance(run, &model, PULSE_RUN_FINISH));
    if (rank == 0)
        printf("%s finished at outer step %d, and the first weight is %a\n", argv[2],
               (int)report->steps, (double)theta[0]);

    pulse_run_destroy(run);
    pulse_updater_destroy(model.updater);
    pulse_comm_destroy(comm);
    return MPI_Finalize();
}
