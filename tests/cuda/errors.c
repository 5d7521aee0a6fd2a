/* Failures that hardware can be made to show too. */
#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "allreduce/state.h"
#include "base/bytes.h"
#include "fixture.h"
#include "transport/exchange.h"

enum {
    COUNT = 6000
};

/* Only rank 1 makes the spoilt call. */
static void expect_refusal(nccl_rank *self, const trainer *host, trainer spoilt,
                           pulse_status status, const char *words) {
    trainer device = send_trainer(host);
    trainer given = device;
    if (self->rank == 1) {
        given.local = spoilt.local ? spoilt.local : given.local;
        given.count = spoilt.count ? spoilt.count : given.count;
    }
    EXPECT_STATUS(step_on_gpu(&given, self->comm), status, words);
    EXPECT(matches_host(&device, host));
    drop_trainer(&device);
    expect_gpu_round_works(self->comm);
}

static void bad_buffers(nccl_rank *self) {
    const pulse_status bad = PULSE_ERROR_ARGUMENT;
    trainer host = make_trainer(self->rank, COUNT, DATA_TRAINING);
    trainer other = send_trainer(&host);
    float *pinned;
    EXPECT_CUDA(cudaHostAlloc((void **)&pinned, COUNT * sizeof(float), 0));
    expect_refusal(self, &host, (trainer){.local = host.local}, bad,
                   "rank 1: local is host memory");
    expect_refusal(self, &host, (trainer){.local = pinned}, bad, "rank 1: local is host memory");
    expect_refusal(self, &host, (trainer){.local = (void *)((char *)other.local + 2)}, bad,
                   "rank 1: local is not aligned");
    expect_refusal(self, &host, (trainer){.count = COUNT - 1}, PULSE_ERROR_MISMATCH, "5999");
    EXPECT_STATUS(trainer_step(self->rank == 1 ? &other : &host, self->comm), bad,
                  "rank 1: local is device memory");
    EXPECT(is_unchanged(&host));
    EXPECT(cudaGetLastError() == cudaSuccess);
    EXPECT_CUDA(cudaFreeHost(pinned));
    drop_trainer(&other);
    free_trainer(&host);
}

static bool bad_buffers_are_named(void) {
    return run_on_nccl(2, bad_buffers);
}

static void spoil(nccl_rank *self, size_t array, size_t i, float value, pulse_status status,
                  const char *words) {
    trainer host = make_trainer(self->rank, COUNT, DATA_TRAINING);
    if (self->rank == 1)
        host.theta[array * COUNT + i] = host.theta[array * COUNT + COUNT - 1] = value;
    expect_refusal(self, &host, (trainer){0}, status, words);
    free_trainer(&host);
}

static void bad_values(nccl_rank *self) {
    for (int small = 0; small < 2; small++) {
        configure(self->comm, small ? PULSE_CODEC_FAST : PULSE_CODEC_SMALL, PULSE_ALGORITHM_AUTO);
        spoil(self, 1, 4321, NAN, PULSE_ERROR_RANGE, "rank 1: local[4321] is NaN");
        spoil(self, 0, 0, -INFINITY, PULSE_ERROR_RANGE, "rank 1: theta[0] is infinite");
        spoil(self, 3, 5998, 0x1p100F, PULSE_ERROR_RANGE, "rank 1: residual[5998] is too large");
        spoil(self, 0, 5999, 0.5F, PULSE_ERROR_MISMATCH, "theta differs between ranks: rank 1");
        spoil(self, 2, 0, 0.5F, PULSE_ERROR_MISMATCH, "momentum differs between ranks: rank 1");
        use_small_windows(self->comm);
    }
}

static bool bad_values_are_named(void) {
    return run_on_nccl(3, bad_values);
}

static void end_capture(void) {
    cudaGraph_t graph;
    EXPECT_CUDA(cudaStreamEndCapture(own_stream, &graph));
    EXPECT_CUDA(cudaGraphDestroy(graph));
}

static void capture(nccl_rank *self) {
    trainer host = make_trainer(self->rank, COUNT, DATA_TRAINING);
    trainer device = send_trainer(&host);
    EXPECT_CUDA(cudaStreamBeginCapture(own_stream, cudaStreamCaptureModeGlobal));
    EXPECT_STATUS(step_on_gpu(&device, self->comm), PULSE_ERROR_ARGUMENT, "capturing a CUDA graph");
    end_capture();

    pulse_round *round;
    EXPECT_OK(begin_on_gpu(&device, self->comm, &round));
    EXPECT_OK(pulse_round_wait(round));
    EXPECT_CUDA(cudaStreamBeginCapture(own_stream, cudaStreamCaptureModeGlobal));
    EXPECT_STATUS(pulse_round_commit(round), PULSE_ERROR_STATE, "capturing a CUDA graph");
    end_capture();
    EXPECT(matches_host(&device, &host));
    EXPECT_OK(pulse_round_commit(round));
    EXPECT_OK(trainer_step(&host, self->comm));
    EXPECT(matches_host(&device, &host));
    drop_trainer(&device);
    free_trainer(&host);
}

static bool capture_is_refused(void) {
    return run_on_nccl(2, capture);
}

static void steps(nccl_rank *self) {
    trainer host = make_trainer(self->rank, COUNT, DATA_TRAINING);
    trainer device = send_trainer(&host);
    trainer reader = send_trainer(&host);
    pulse_round *round;
    EXPECT_OK(begin_on_gpu(&device, self->comm, &round));
    EXPECT_STATUS(pulse_cuda_set_allocator(self->comm, NULL), PULSE_ERROR_STATE, "a round is open");
    EXPECT_OK(pulse_round_wait(round));
    EXPECT_OK(pulse_round_abort(round));
    EXPECT(matches_host(&device, &host));

    EXPECT_OK(begin_on_gpu(&device, self->comm, &round));
    EXPECT_OK(pulse_round_wait(round));
    on_gpu.copy(reader.theta, device.theta, COUNT * sizeof(float));
    EXPECT_OK(pulse_round_commit(round));
    EXPECT(matches_host(&reader, &host));
    EXPECT(!matches_host(&device, &host));
    drop_trainer(&reader);
    drop_trainer(&device);
    free_trainer(&host);
}

static bool commit_comes_last(void) {
    return run_on_nccl(2, steps);
}

typedef struct pool {
    size_t budget; /* allocations that will succeed */
    size_t calls;
    size_t live_bytes;
} pool;

static void *take(void *context, size_t size, int device, cudaStream_t stream) {
    pool *own = context;
    int current = -1;
    EXPECT(cudaGetDevice(&current) == cudaSuccess && current == device && stream);
    if (own->calls++ >= own->budget)
        return NULL;
    own->live_bytes += size;
    return on_gpu.allocate(size);
}

static void give(void *context, void *memory, size_t size, int device) {
    (void)device;
    ((pool *)context)->live_bytes -= size;
    on_gpu.release(memory);
}

/* Rank 1 runs out at each allocation in turn. */
static void run_out(nccl_rank *self, pulse_codec codec) {
    configure(self->comm, codec, PULSE_ALGORITHM_SPLIT);
    trainer host = make_trainer(self->rank, 30000, DATA_HALF);
    trainer device = send_trainer(&host);
    pool own = {0};
    const pulse_cuda_allocator allocator = {sizeof allocator, &own, take, give};
    size_t budget = 0;
    for (pulse_status status = PULSE_ERROR_MEMORY; status == PULSE_ERROR_MEMORY; budget++) {
        EXPECT(matches_host(&device, &host));
        EXPECT_OK(pulse_cuda_set_allocator(self->comm, &allocator));
        EXPECT(own.live_bytes == 0);
        own = (pool){.budget = self->rank == 1 ? budget : SIZE_MAX};
        status = step_on_gpu(&device, self->comm);
        if (status != PULSE_OK)
            EXPECT_STATUS(status, PULSE_ERROR_MEMORY, "rank 1: out of device memory");
    }
    EXPECT(budget > 4 && own.live_bytes > 0);
    EXPECT(stats_of(self->comm).workspace_bytes > own.live_bytes);
    EXPECT_OK(pulse_cuda_set_allocator(self->comm, NULL));
    EXPECT(own.live_bytes == 0);
    EXPECT_OK(trainer_step(&host, self->comm));
    EXPECT(matches_host(&device, &host));
    drop_trainer(&device);
    free_trainer(&host);
}

static void allocators(nccl_rank *self) {
    run_out(self, PULSE_CODEC_FAST);
    run_out(self, PULSE_CODEC_SMALL);
    pulse_cuda_allocator allocator = PULSE_CUDA_ALLOCATOR_INIT;
    allocator.allocate = take;
    EXPECT_STATUS(pulse_cuda_set_allocator(self->comm, &allocator), PULSE_ERROR_ARGUMENT,
                  "release is NULL");
    EXPECT_STATUS(pulse_cuda_set_allocator(NULL, NULL), PULSE_ERROR_ARGUMENT, "comm is NULL");
}

static bool memory_runs_out(void) {
    return run_on_nccl(2, allocators);
}

static void limits(nccl_rank *self) {
    trainer host = make_trainer(self->rank, 30000, DATA_DENSE);
    trainer device = send_trainer(&host);
    pulse_config config = plain_trial(0).config;
    config.codec = PULSE_CODEC_FAST;
    size_t limit = 1000;
    for (pulse_status status = PULSE_ERROR_MEMORY; status == PULSE_ERROR_MEMORY; limit += 100000) {
        EXPECT(matches_host(&device, &host));
        config.workspace_limit = self->rank == 1 ? limit : 0;
        EXPECT_OK(pulse_comm_set_config(self->comm, &config));
        status = step_on_gpu(&device, self->comm);
        if (status != PULSE_OK)
            EXPECT_STATUS(status, PULSE_ERROR_MEMORY, "rank 1: the round needs more than");
    }
    EXPECT(limit > 500000);
    EXPECT(self->rank == 0 || stats_of(self->comm).workspace_bytes <= config.workspace_limit);
    EXPECT_OK(pulse_comm_release_workspace(self->comm));
    EXPECT(stats_of(self->comm).workspace_bytes == 0);
    drop_trainer(&device);
    free_trainer(&host);
}

static bool the_limit_holds(void) {
    return run_on_nccl(2, limits);
}

static void absence(nccl_rank *self) {
    trainer host = make_trainer(self->rank, COUNT, DATA_TRAINING);
    trainer device = send_trainer(&host);
    pulse_config config = PULSE_CONFIG_INIT;
    config.timeout_ms = 300;
    EXPECT_OK(pulse_comm_set_config(self->comm, &config));
    if (self->rank == 0) {
        EXPECT_STATUS(step_on_gpu(&device, self->comm), PULSE_ERROR_TIMEOUT, "300 ms");
        EXPECT_STATUS(step_on_gpu(&device, self->comm), PULSE_ERROR_STATE, "300 ms");
    }
    EXPECT(matches_host(&device, &host));
    drop_trainer(&device);
    free_trainer(&host);
    nccl_rank_barrier();

    /* The caller's own communicator is still good. */
    pulse_comm_destroy(self->comm);
    if (EXPECT_OK(pulse_comm_from_nccl(self->nccl, NULL, &self->comm)))
        expect_gpu_round_works(self->comm);
}

static bool an_absent_rank_times_out(void) {
    return run_on_nccl(2, absence);
}

static void bad_creation(nccl_rank *self) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.mantissa_bits = self->rank == 1 ? 24 : 23;
    pulse_comm *comm = self->comm;
    EXPECT_STATUS(pulse_comm_from_nccl(self->nccl, &config, &comm), PULSE_ERROR_ARGUMENT, "rank 1");
    EXPECT(!comm);
    EXPECT_STATUS(pulse_comm_from_nccl(NULL, NULL, &comm), PULSE_ERROR_ARGUMENT, "is NULL");
    EXPECT_STATUS(pulse_comm_from_nccl(self->nccl, NULL, NULL), PULSE_ERROR_ARGUMENT, "is NULL");
}

static bool bad_creation_is_refused(void) {
    return run_on_nccl(2, bad_creation);
}

typedef struct forgery {
    rng random;
    bool armed;
    int refused;
} forgery;

/* Changes a byte of rank 1's packet, and makes the message's checksum fit. */
static bool forge(void *context, transit *passing) {
    enum {
        HEADERS = 2 * sizeof(pl_batch_header),
        BODY = HEADERS + 8,
        PACKET =
            BODY + 5 + 16 + 2 /* past the message's prefix, its metadata and the packet's size */
    };
    forgery *plan = context;
    if (passing->from != 1 || passing->size < PACKET + 130 || !plan->armed)
        return true;
    size_t reach = random_below(&plan->random, 3) ? 100 : passing->size - PACKET;
    size_t at = PACKET + random_below(&plan->random, random_below(&plan->random, 4) ? reach : 6);
    passing->data[at] ^= (uint8_t)(1 << random_below(&plan->random, 8));
    const uint64_t words[] = {XXH3_64bits(passing->data + BODY, passing->size - BODY),
                              passing->number, 1};
    pl_store64(passing->data + HEADERS, XXH3_64bits(words, sizeof words));
    return true;
}

/* Rank 0 reads the same forged packet with its processor, and then with its GPU. */
static void read_forgeries(member *self) {
    static const data_kind kinds[] = {DATA_RARE, DATA_TRAINING, DATA_HALF};
    static const pulse_codec chosen_codecs[] = {PULSE_CODEC_SMALL, PULSE_CODEC_FAST};
    forgery *plan = self->context;
    take_gpu(self->rank);
    for (uint64_t seed = 0; seed < 240; seed++) {
        const pulse_codec codec = seed >= 120 ? PULSE_CODEC_AUTO : chosen_codecs[seed % 2];
        configure(self->comm, codec, PULSE_ALGORITHM_AUTO);
        self->comm->allreduce->pipeline.forced_effort = PL_CODING_PACKED;
        data_kind kind = kinds[seed % 3];
        trainer host = make_trainer(self->rank, kind == DATA_RARE ? 20000 : 3000, kind);
        trainer device = send_trainer(&host);
        pulse_status statuses[2];
        for (int on_device = 0; on_device < 2; on_device++) {
            if (self->rank == 1)
                *plan = (forgery){{seed}, true, plan->refused};
            trainer fresh = make_trainer(self->rank, host.count, kind);
            statuses[on_device] = !on_device        ? trainer_step(&host, self->comm)
                                  : self->rank == 1 ? trainer_step(&fresh, self->comm)
                                                    : step_on_gpu(&device, self->comm);
            free_trainer(&fresh);
        }
        if (statuses[1] != PULSE_OK)
            EXPECT_STATUS(statuses[1], PULSE_ERROR_CORRUPT, "a packet from rank 1 is malformed");
        /* A GPU also refuses an entry that is listed outside the class that it is in. */
        EXPECT(statuses[0] == statuses[1] ||
               (codec == PULSE_CODEC_SMALL && statuses[0] == PULSE_OK));
        if (self->rank == 0 && statuses[1] == PULSE_OK && codec == PULSE_CODEC_AUTO)
            EXPECT(matches_host(&device, &host));
        if (self->rank == 1)
            plan->refused += statuses[1] != PULSE_OK;
        drop_trainer(&device);
        free_trainer(&host);
    }
    leave_gpu();
}

static bool forged_packets_are_safe(void) {
    forgery plan = {0};
    return run_team(
               (team){.ranks = 2, .body = read_forgeries, .context = &plan, .tamper = forge}) &&
           EXPECT(plan.refused > 80 && plan.refused < 240);
}

const test_case error_cases[] = {
    {"errors: bad buffers are named", bad_buffers_are_named},
    {"errors: bad values are named", bad_values_are_named},
    {"errors: a capturing stream is refused", capture_is_refused},
    {"errors: commit comes after the caller's reads, and abort writes nothing", commit_comes_last},
    {"errors: device memory runs out", memory_runs_out},
    {"errors: the workspace limit holds", the_limit_holds},
    {"errors: an absent rank times out", an_absent_rank_times_out},
    {"errors: a bad communicator is refused", bad_creation_is_refused},
    {"errors: forged packets are safe", forged_packets_are_safe},
    {0}};
