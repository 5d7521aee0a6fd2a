/* Rounds between real processes, while something befalls the last rank:
 *
 *     outage stop    it gets SIGSTOP in mid-round
 *     outage cut     its network interface, eth0, goes down in mid-round
 *     outage slow    nothing, but the link is so slow that a message outlasts the timeout
 *
 * MPI cannot end a job whose messages are stuck, so ranks tell their verdicts and abort. */
#include <net/if.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "pulseloco_mpi.h"
#include "support/trainer.h"

enum {
    TIMEOUT_MS = 1500
};

static void set_link(bool up) {
    struct ifreq interface = {.ifr_name = "eth0"};
    int handle = socket(AF_INET, SOCK_DGRAM, 0);
    EXPECT(ioctl(handle, SIOCGIFFLAGS, &interface) == 0);
    interface.ifr_flags =
        (short)(up ? interface.ifr_flags | IFF_UP : interface.ifr_flags & ~IFF_UP);
    EXPECT(ioctl(handle, SIOCSIFFLAGS, &interface) == 0);
    close(handle);
}

static void outlast_the_timeout(pulse_comm *comm) {
    trainer t = make_trainer(pulse_comm_rank(comm), 400000, DATA_DENSE);
    double start = MPI_Wtime();
    EXPECT_OK(trainer_step(&t, comm));
    EXPECT(MPI_Wtime() - start > 2e-3 * TIMEOUT_MS);
    free_trainer(&t);
}

static void suffer_outage(pulse_comm *comm, bool is_cut) {
    bool is_victim = pulse_comm_rank(comm) == pulse_comm_size(comm) - 1;
    trainer t = make_trainer(pulse_comm_rank(comm), 3 << 20, DATA_TRAINING);
    pulse_round *round = NULL;
    /* The victim sends its entries, and has had none from the others to add up. */
    for (int turn = 0; turn < 2; turn++) {
        if (is_victim == (turn == 0))
            EXPECT_OK(trainer_begin(&t, comm, &round));
        MPI_Barrier(MPI_COMM_WORLD);
    }
    if (is_victim && is_cut)
        set_link(false);
    else if (is_victim)
        raise(SIGSTOP);
    double start = MPI_Wtime();
    EXPECT_STATUS(pulse_round_commit(round), PULSE_ERROR_TIMEOUT, "no progress for 1500 ms");
    double waited = MPI_Wtime() - start;
    if (is_victim)
        set_link(true); /* for the launcher */
    EXPECT(waited > 0.5e-3 * TIMEOUT_MS && waited < 5e-3 * TIMEOUT_MS);
    printf("rank %d gave up after %.2f s\n", pulse_comm_rank(comm), waited);
    EXPECT_STATUS(trainer_step(&t, comm), PULSE_ERROR_STATE, "fatal error");
    EXPECT(is_unchanged(&t));
    free_trainer(&t);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    pulse_comm *comm;
    if (argc != 2 || !EXPECT_OK(pulse_comm_from_mpi(MPI_COMM_WORLD, NULL, &comm)))
        return MPI_Abort(MPI_COMM_WORLD, 2);
    pulse_config config = PULSE_CONFIG_INIT;
    config.timeout_ms = TIMEOUT_MS;
    EXPECT_OK(pulse_comm_set_config(comm, &config));
    bool is_slow = strcmp(argv[1], "slow") == 0;
    if (is_slow)
        outlast_the_timeout(comm);
    else
        suffer_outage(comm, strcmp(argv[1], "cut") == 0);
    printf("rank %d %s\n", pulse_comm_rank(comm), failed_expectations() ? "failed" : "passed");
    fflush(stdout);
    pulse_comm_destroy(comm);
    if (is_slow)
        return MPI_Finalize();
    sleep(3); /* until the others have told theirs */
    return MPI_Abort(MPI_COMM_WORLD, 1);
}
