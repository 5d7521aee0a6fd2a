/* What a warm round of the standard workload costs on a GPU, by the emulator's counts: two ranks,
 * over NCCL, with PULSE_CODEC_FAST. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "allreduce/state.h"
#include "base/bytes.h"
#include "emulator/emulator.h"
#include "fixture.h"
#include "kernels/launch.h"

static const char usage[] =
    "usage: costs [--allreduce | --lean [--offload]] [--dither] [--chunk-words N] [--check] "
    "ELEMENTS[K|M]\n"
    "Prints the counts of the second of two outer steps, or all-reduces.\n"
    "--offload keeps theta and the momentum in pinned host memory.\n"
    "--chunk-words shrinks chunks to N words of 64 elements.\n"
    "--check fails if a count is over its limit. It takes traffic and bytes from ELEMENTS, and\n"
    "the rest from as many small chunks as 32 Mi elements have large ones, and ten times as "
    "many.\n";

enum {
    RANKS = 2,
    STANDARD_ELEMENTS = 32 << 20,
    STANDARD_CHUNKS = STANDARD_ELEMENTS / (PL_CHUNK_WORDS * PL_WORD),
    SMALL_CHUNK_WORDS = 2,
    /* Bytes for each element. Selection reads 12, and a step's commit reads 16 and writes 16. An
     * all-reduce's reads 8 and writes 8. A lean step neither reads nor writes a residual. */
    STEP_TRAFFIC = 44,
    ALLREDUCE_TRAFFIC = 28,
    LEAN_TRAFFIC = 32,
    OFFLOADED_BUS_TRAFFIC = 20, /* theta to select, and theta and the momentum both ways */

    MOST_LAUNCHES = 24,
    MOST_WAITS = 8,
    MOST_BUS_BYTES = (64 << 10) - 1,
    MOST_GROWTH = 3 /* of launches and waits, at ten times the size */
};

typedef struct workload {
    bool allreduce;
    bool lean;
    bool offload;
    bool dither;
    size_t elements;
    size_t chunk_words;
    data_kind data;
    bool skips_accesses;
} workload;

typedef struct costs {
    emulator_counts all;
    emulator_kernel_counts kernels[PL_KERNEL_COUNT];
    size_t small_codec_bytes;
} costs;

/* What the ranks' processes are to run, and the memory in which they answer. */
static workload current;
static costs *results;

static void subtract_accesses(emulator_accesses *from, emulator_accesses earlier) {
    from->requested_bytes -= earlier.requested_bytes;
    from->transactions -= earlier.transactions;
    from->traffic_bytes -= earlier.traffic_bytes;
}

static costs costs_since(const costs *earlier) {
    costs now = {emulator_count()};
    now.all.allocations -= earlier->all.allocations;
    now.all.launches -= earlier->all.launches;
    now.all.nccl_groups -= earlier->all.nccl_groups;
    now.all.host_waits -= earlier->all.host_waits;
    now.all.bus_bytes -= earlier->all.bus_bytes;
    now.all.sent_bytes -= earlier->all.sent_bytes;
    subtract_accesses(&now.all.global, earlier->all.global);
    for (unsigned k = 0; k < PL_KERNEL_COUNT; k++) {
        now.kernels[k] = emulator_count_kernel(k);
        now.kernels[k].launches -= earlier->kernels[k].launches;
        now.kernels[k].blocks -= earlier->kernels[k].blocks;
        now.kernels[k].bus_bytes -= earlier->kernels[k].bus_bytes;
        subtract_accesses(&now.kernels[k].global, earlier->kernels[k].global);
    }
    return now;
}

static void use_codec(pulse_comm *comm, pulse_codec codec) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.codec = codec;
    config.dither = current.dither ? 1 : 0;
    config.timeout_ms = 3600000; /* the emulator runs a kernel within one call */
    EXPECT_OK(pulse_comm_set_config(comm, &config));
}

static trainer buffers_to_use(const trainer *all) {
    trainer used = *all;
    used.residual = current.lean ? NULL : all->residual;
    return used;
}

static float *pin(const float *host) {
    void *pinned = NULL;
    EXPECT_CUDA(cudaHostAlloc(&pinned, current.elements * sizeof(float), 0));
    memcpy(pinned, host, current.elements * sizeof(float));
    return pinned;
}

static void unpin(float *pinned, float *device) {
    EXPECT_CUDA(cudaMemcpy(device, pinned, current.elements * sizeof(float), cudaMemcpyDefault));
    EXPECT_CUDA(cudaFreeHost(pinned));
}

static costs round_on_gpu(pulse_comm *comm, const trainer *host, trainer *device, bool accesses) {
    *device = send_trainer(host);
    trainer used = buffers_to_use(device);
    if (current.offload) {
        used.theta = pin(host->theta);
        used.momentum = pin(host->momentum);
    }
    EXPECT_CUDA(cudaStreamSynchronize(own_stream));
    const costs before = costs_since(&(costs){0});
    emulator_count_accesses(accesses);
    EXPECT_OK(current.allreduce
                  ? pulse_cuda_allreduce(device->grad, device->out, device->theta, device->residual,
                                         device->count, PULSE_MEAN, comm, own_stream)
                  : step_on_gpu(&used, comm));
    EXPECT_CUDA(cudaStreamSynchronize(own_stream));
    emulator_count_accesses(false);
    const costs spent = costs_since(&before);
    if (current.offload) {
        unpin(used.theta, device->theta);
        unpin(used.momentum, device->momentum);
    }
    return spent;
}

static void run_rank(nccl_rank *self) {
    pl_limits *limits = &self->comm->allreduce->pipeline.limits;
    limits->exchange_words = limits->exchange_words / limits->chunk_words * current.chunk_words;
    limits->chunk_words = current.chunk_words;
    trainer host = make_trainer(self->rank, current.elements, current.data);
    trainer device;
    costs *own = &results[self->rank];

    use_codec(self->comm, PULSE_CODEC_FAST);
    round_on_gpu(self->comm, &host, &device, false);
    drop_trainer(&device);
    *own = round_on_gpu(self->comm, &host, &device, !current.skips_accesses);

    use_codec(self->comm, PULSE_CODEC_SMALL);
    trainer used = buffers_to_use(&host);
    EXPECT_OK(current.allreduce ? trainer_allreduce(&used, self->comm)
                                : trainer_step(&used, self->comm));
    own->small_codec_bytes = stats_of(self->comm).bytes_sent;
    EXPECT(matches_host(&device, &host));
    drop_trainer(&device);
    free_trainer(&host);
}

static double traffic_ratio(const costs *own) {
    return (double)own->all.global.traffic_bytes / (double)current.elements /
           (current.allreduce ? ALLREDUCE_TRAFFIC
            : current.lean    ? LEAN_TRAFFIC
                              : STEP_TRAFFIC);
}

static double bus_traffic(const costs *own) {
    return (double)own->all.bus_bytes / (double)current.elements;
}

static double bytes_ratio(const costs *own) {
    return (double)own->all.sent_bytes / (double)own->small_codec_bytes;
}

static void print_kernels(const costs *own) {
    size_t copied = own->all.global.traffic_bytes;
    printf("  %-22s %8s %8s %12s %12s %12s %9s %9s\n", "kernel", "launches", "blocks", "requested",
           "transactions", "traffic", "/element", "PCIe");
    for (const emulator_kernel_counts *k = own->kernels; k < own->kernels + PL_KERNEL_COUNT; k++) {
        copied -= k->global.traffic_bytes;
        if (k->launches > 0)
            printf("  %-22s %8zu %8zu %12zu %12zu %12zu %9.3f %9zu\n", k->name, k->launches,
                   k->blocks, k->global.requested_bytes, k->global.transactions,
                   k->global.traffic_bytes,
                   (double)k->global.traffic_bytes / (double)current.elements, k->bus_bytes);
    }
    printf("  %-66s %12zu %9.3f\n", "copies and memsets", copied,
           (double)copied / (double)current.elements);
}

static void print_costs(void) {
    printf("%s with %s: %zu elements, in chunks of up to %zu\n",
           current.allreduce ? "An all-reduce"
           : current.lean    ? "A lean step"
                             : "An outer step",
           current.dither ? "dither=1" : "the gate", current.elements,
           current.chunk_words * PL_WORD);
    for (int rank = 0; rank < RANKS; rank++) {
        const costs *own = &results[rank];
        const emulator_counts *all = &own->all;
        printf("rank %d: %zu launches, %zu NCCL groups, %zu host waits, %zu allocations\n", rank,
               all->launches, all->nccl_groups, all->host_waits, all->allocations);
        printf("  sent: %zu bytes, %.3f times the small codec's %zu\n", all->sent_bytes,
               bytes_ratio(own), own->small_codec_bytes);
        if (current.skips_accesses)
            continue;
        printf("  PCIe: %zu bytes, %.3f for each element\n", all->bus_bytes, bus_traffic(own));
        printf("  global memory: %zu bytes requested, %zu transactions\n",
               all->global.requested_bytes, all->global.transactions);
        printf("  traffic: %zu bytes, %.3f times what the arithmetic needs\n",
               all->global.traffic_bytes, traffic_ratio(own));
        if (rank == 0)
            print_kernels(own);
    }
    putchar('\n');
}

static void measure(workload wanted) {
    current = wanted;
    fflush(stdout);
    if (!run_on_nccl(RANKS, run_rank)) {
        puts("FAIL: the round failed, or its result is not the host's");
        exit(1);
    }
    print_costs();
}

static bool is_within(int rank, const char *what, double value, double least, double most) {
    bool within = value >= least && value <= most;
    if (!within)
        printf("FAIL: rank %d: %s: %g, which is not from %g to %g\n", rank, what, value, least,
               most);
    return within;
}

/* A small chunk needs denser data for its packet to be packed, as a large one's is. */
static workload in_small_chunks(workload like, size_t chunks) {
    like.elements = chunks * SMALL_CHUNK_WORDS * PL_WORD;
    like.chunk_words = SMALL_CHUNK_WORDS;
    like.data = DATA_HALF;
    return like;
}

static bool meets_offloaded_limits(void) {
    const double state = OFFLOADED_BUS_TRAFFIC;
    bool passed = true;
    for (int r = 0; r < RANKS; r++)
        passed &= is_within(r, "PCIe bytes an element", bus_traffic(&results[r]), state,
                            state + (double)MOST_BUS_BYTES / (double)current.elements);
    return passed;
}

/* The lower bounds fail a counter that has gone blind. */
static bool meets_limits(workload given) {
    bool passed = true;
    for (int r = 0; r < RANKS; r++) {
        passed &= is_within(r, "traffic ratio", traffic_ratio(&results[r]), 0.9, 1.1);
        passed &=
            is_within(r, "bytes ratio", bytes_ratio(&results[r]), 0.5, given.dither ? 1.5 : 1.8);
    }

    /* Launches and waits depend on the number of chunks. What crosses PCIe may depend on their size
     * too, and that part is extrapolated. */
    double for_size[RANKS] = {0};
    if (given.elements != STANDARD_ELEMENTS || given.chunk_words != PL_CHUNK_WORDS) {
        const emulator_counts full[RANKS] = {results[0].all, results[1].all};
        measure(in_small_chunks(given, pl_ceil_div(given.elements, given.chunk_words * PL_WORD)));
        for (int r = 0; r < RANKS; r++)
            for_size[r] = PL_MAX((double)full[r].bus_bytes - (double)results[r].all.bus_bytes, 0) *
                          STANDARD_ELEMENTS / (double)given.elements;
        /* The traffic ratio holds at other sizes only if more chunks do not raise it. */
        const double fewer_chunks = traffic_ratio(&results[0]);
        measure(in_small_chunks(given, STANDARD_CHUNKS));
        passed &= is_within(0, "traffic ratio with many chunks, against that with few",
                            traffic_ratio(&results[0]) / fewer_chunks, 0.1, 1.02);
    }
    for (int r = 0; r < RANKS; r++) {
        const emulator_counts *all = &results[r].all;
        passed &= is_within(r, "launches", (double)all->launches, 1, MOST_LAUNCHES);
        passed &= is_within(r, "host waits", (double)all->host_waits, 1, MOST_WAITS);
        passed &=
            is_within(r, "PCIe bytes", (double)all->bus_bytes + for_size[r], 1, MOST_BUS_BYTES);
    }

    const emulator_counts standard[RANKS] = {results[0].all, results[1].all};
    given.skips_accesses = true;
    measure(in_small_chunks(given, 10 * STANDARD_CHUNKS));
    for (int r = 0; r < RANKS; r++) {
        const emulator_counts *all = &results[r].all;
        passed &= is_within(r, "launches at ten times the size", (double)all->launches, 1,
                            MOST_GROWTH * (double)standard[r].launches);
        passed &= is_within(r, "host waits at ten times the size", (double)all->host_waits, 1,
                            MOST_GROWTH * (double)standard[r].host_waits);
    }
    return passed;
}

/* Returns 0 for anything but a number below 2^32, with or without K or M. */
static size_t parse_size(const char *text) {
    char *end;
    size_t number = strtoull(text, &end, 10);
    unsigned shift = *end == 'K' ? 10 : *end == 'M' ? 20 : 0;
    return end[shift > 0] || number > UINT32_MAX >> shift ? 0 : number << shift;
}

int main(int argc, char **argv) {
    static const struct option options[] = {{"allreduce", no_argument, NULL, 'a'},
                                            {"lean", no_argument, NULL, 'l'},
                                            {"offload", no_argument, NULL, 'o'},
                                            {"dither", no_argument, NULL, 'd'},
                                            {"chunk-words", required_argument, NULL, 'w'},
                                            {"check", no_argument, NULL, 'c'},
                                            {0}};
    workload given = {.chunk_words = PL_CHUNK_WORDS, .data = DATA_TRAINING};
    bool checks = false;
    bool understood = true;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        given.allreduce |= option == 'a';
        given.lean |= option == 'l';
        given.offload |= option == 'o';
        given.dither |= option == 'd';
        given.chunk_words = option == 'w' ? parse_size(optarg) : given.chunk_words;
        checks |= option == 'c';
        understood &= option != '?';
    }
    given.elements = optind + 1 == argc ? parse_size(argv[optind]) : 0;
    understood &= given.lean ? !given.allreduce : !given.offload;
    if (!understood || given.elements == 0 || given.chunk_words == 0 ||
        given.chunk_words > PL_CHUNK_WORDS) {
        fputs(usage, stderr);
        return 2;
    }
    if (!emulator_count_accesses(false)) {
        puts("SKIP: only a build with GCC counts accesses");
        return 77;
    }
    results = mmap(NULL, RANKS * sizeof *results, PROT_READ | PROT_WRITE,
                   MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (results == MAP_FAILED)
        abort();
    measure(given);
    return checks && !(given.offload ? meets_offloaded_limits() : meets_limits(given));
}
