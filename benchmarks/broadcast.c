/* broadcast-bench: times pulse_sync_broadcast over MPI, on one thread a rank. Rank 0 sends a patch
 * that changes 1% of a BF16 checkpoint, and the other ranks apply it.
 *
 * Each rank's time runs from when it leaves a barrier. On a long link, ranks leave one up to half a
 * round trip apart. The times are not corrected for that, since real hosts share no clock. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "checkpoint.h"
#include "pulseloco_mpi.h"

enum {
    ROOT = 0,
    WARMUP_TURNS = 2, /* in which TCP finds the link's speed */
    TURNS = 5,
    DEFAULT_MIB = 64,
    MAX_MIB = 1 << 16
};

static const double SHARE_CHANGED = 0.01;

typedef struct bench {
    int rank;
    int ranks;
    pulse_comm *comm;
    pulse_sync *sync;
    size_t count;
    uint16_t *base;
    uint16_t *weights; /* on the root the patch's result, and elsewhere what is to be patched */
    pulse_tensor tensors[TENSORS]; /* of `weights` */
    uint64_t digest;               /* of the patch's result */
    pulse_patch *patch;            /* NULL except on the root */
} bench;

/* In seconds, over all ranks. */
typedef struct timing {
    double mean;
    double slowest;
} timing;

static void require(bool holds, const char *reason) {
    if (!holds) {
        fprintf(stderr, "broadcast-bench: %s\n", reason);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void check(pulse_status status) {
    require(status == PULSE_OK, pulse_last_error());
}

/* Every rank draws the same two checkpoints, and so knows what digest to expect. */
static void make_checkpoints(bench *b) {
    b->base = allocate_touched(b->count, sizeof *b->base);
    b->weights = allocate_touched(b->count, sizeof *b->weights);
    workload data = make_workload(b->count, ROOT, SHARE_CHANGED);
    cast_checkpoints(&data, b->count, b->base, b->weights);
    free_workload(&data);
    list_tensors(b->weights, b->count, PULSE_BF16, b->tensors);
    check(pulse_sync_digest(b->sync, b->tensors, TENSORS, &b->digest));
    if (b->rank == ROOT) {
        pulse_tensor base[TENSORS];
        list_tensors(b->base, b->count, PULSE_BF16, base);
        check(pulse_sync_diff(b->sync, base, TENSORS, b->tensors, TENSORS, 0, 1, &b->patch));
    }
}

static timing time_turn(const bench *b) {
    if (b->rank != ROOT)
        memcpy(b->weights, b->base, b->count * sizeof *b->weights);
    pulse_sync_report report = PULSE_SYNC_REPORT_INIT;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = pl_now();
    check(pulse_sync_broadcast(b->sync, b->patch, b->tensors, TENSORS, ROOT, b->comm, &report));
    double own = pl_now() - start;

    double total;
    double slowest;
    MPI_Allreduce(&own, &total, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    MPI_Allreduce(&own, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    uint64_t digest;
    check(pulse_sync_digest(b->sync, b->tensors, TENSORS, &digest));
    require(digest == b->digest, "a rank has the wrong weights");
    require(report.anchors == 0, "an anchor was sent in place of the patch");
    return (timing){total / b->ranks, slowest};
}

static void print_result(const bench *b, double mean, double slowest) {
    pulse_patch_info info = PULSE_PATCH_INFO_INIT;
    check(pulse_patch_get_info(b->patch, &info));
    printf("# pulse_sync_broadcast of a patch to %zu MiB of BF16. Times are medians of %d turns.\n",
           b->count * sizeof *b->weights >> 20, TURNS);
    printf("%5s%12s%14s%16s%19s\n", "ranks", "changed %", "patch bytes", "mean rank, ms",
           "slowest rank, ms");
    printf("%5d%12.2f%14zu%16.2f%19.2f\n", b->ranks,
           100 * (double)info.changed / (double)info.elements, (size_t)info.bytes, 1e3 * mean,
           1e3 * slowest);
}

static void measure(bench *b) {
    check(pulse_comm_from_mpi(MPI_COMM_WORLD, NULL, &b->comm));
    check(pulse_sync_create(1, &b->sync));
    make_checkpoints(b);
    for (int turn = 0; turn < WARMUP_TURNS; turn++)
        time_turn(b);
    double means[TURNS];
    double slowest[TURNS];
    for (int turn = 0; turn < TURNS; turn++) {
        timing took = time_turn(b);
        means[turn] = took.mean;
        slowest[turn] = took.slowest;
    }
    if (b->rank == ROOT)
        print_result(b, median(means, TURNS), median(slowest, TURNS));
    pulse_patch_destroy(b->patch);
    pulse_sync_destroy(b->sync);
    pulse_comm_destroy(b->comm);
    free(b->base);
    free(b->weights);
}

/* Returns the checkpoint's size in MiB, or 0 if the arguments are wrong. */
static size_t parse_size(int argc, char **argv) {
    if (argc == 1)
        return DEFAULT_MIB;
    char *end;
    long mib = strtol(argv[1], &end, 10);
    return argc == 2 && !*end && mib >= 1 && mib <= MAX_MIB ? (size_t)mib : 0;
}

int main(int argc, char **argv) {
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    bench b = {.count = (parse_size(argc, argv) << 20) / sizeof(uint16_t)};
    MPI_Comm_rank(MPI_COMM_WORLD, &b.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &b.ranks);
    bool usable = b.count > 0 && b.ranks > 1;
    if (usable)
        measure(&b);
    else if (b.rank == ROOT)
        fprintf(stderr,
                "usage: mpirun -n RANKS broadcast-bench [MIB]\n"
                "RANKS is 2 or more. MIB is the checkpoint's size, from 1 to %d (%d).\n",
                MAX_MIB, DEFAULT_MIB);
    MPI_Finalize();
    return usable ? 0 : 2;
}
