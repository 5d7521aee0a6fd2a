/* DiLoCo with pulseloco: mpirun -n 4 minimal */
#include <math.h>
#include <pulseloco_mpi.h>
#include <stdio.h>

#define N 100000
static float theta[N], local[N], momentum[N], residual[N];

static void check(pulse_status status) {
    if (status != PULSE_OK) {
        fprintf(stderr, "%s\n", pulse_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    pulse_comm *comm;
    check(pulse_comm_from_mpi(MPI_COMM_WORLD, NULL, &comm));
    int rank = pulse_comm_rank(comm);
    for (int i = 0; i < N; i++) /* the same start on every rank */
        theta[i] = local[i] = 0.04F * sinf((float)i);

    for (int round = 1; round <= 5; round++) {
        for (int step = 0; step < 8; step++) /* your optimizer, on this rank's data */
            for (int i = 0; i < N; i++)
                local[i] -= 5e-7F * (cosf((float)(i * (rank + 1))) + local[i]);

        check(pulse_outer_step(theta, local, momentum, residual, N, 0.7F, 0.9F, comm));

        pulse_stats stats = PULSE_STATS_INIT;
        check(pulse_comm_get_stats(comm, &stats));
        if (rank == 0)
            printf("round %d: sent %.1f%% of the entries, in %.0f bytes (a dense ring: %.0f)\n",
                   round, 100.0 * (double)stats.entries_sent / N, (double)stats.bytes_sent,
                   (double)stats.dense_ring_bytes);
    }
    pulse_comm_destroy(comm);
    return MPI_Finalize();
}
