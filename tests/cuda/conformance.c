/* The host's trials, on device buffers. */
#include <string.h>

#include "allreduce/choose_algorithm.h"
#include "allreduce/state.h"
#include "comm/call_header.h"
#include "fixture.h"
#include "support/gathering.h"

enum {
    TRIALS = 20
};

/* In every third trial, the last rank uses the host's calls. */
static void run_series(pulse_comm *comm, uint64_t first_seed, int trials, size_t max_count) {
    int ranks = pulse_comm_size(comm);
    for (int i = 0; i < trials; i++) {
        trial plan = random_trial(first_seed + 100 * (uint64_t)ranks + (uint64_t)i, max_count);
        bool stays_home = i % 3 == 2 && ranks > 1 && pulse_comm_rank(comm) == ranks - 1;
        plan.place = stays_home ? &on_host : &on_gpu;
        plan.rounds = 2;
        plan.config.codec = i & 1 ? PULSE_CODEC_FAST : i & 4 ? PULSE_CODEC_AUTO : PULSE_CODEC_SMALL;
        if (i < 8)
            plan.config.algorithm = i & 2 ? PULSE_ALGORITHM_SPLIT : PULSE_ALGORITHM_ALLGATHER;
        run_trial(comm, &plan);
        EXPECT((strcmp(stats_of(comm).isa, "cuda") != 0) == stays_home);
    }
}

static void random_trials(nccl_rank *self) {
    run_series(self->comm, 1000, TRIALS, 40000 / (size_t)self->ranks);
    use_small_windows(self->comm);
    run_series(self->comm, 2000, TRIALS, 4000);
}

static bool over_nccl(void) {
    bool passed = true;
    for (int ranks = 1; ranks <= 4; ranks++)
        passed &= run_on_nccl(ranks, random_trials);
    return passed;
}

static void team_trials(member *self) {
    take_gpu(self->rank);
    run_series(self->comm, 3000, TRIALS, self->ranks == 3 ? 4000 : 15000);
    leave_gpu();
}

static bool over_callbacks(void) {
    return run_team((team){.ranks = 2, .body = team_trials, .transport = BLOCKING_EXCHANGES}) &&
           run_team((team){
               .ranks = 3, .body = team_trials, .transport = STREAMS, .small_windows = true}) &&
           run_team((team){.ranks = 4, .body = team_trials, .any_thread = true});
}

/* Short, and without NCCL, for compute-sanitizer. */
static void each_path(member *self) {
    static const data_kind kinds[] = {DATA_RARE, DATA_TRAINING, DATA_DENSE};
    take_gpu(self->rank);
    for (int i = 0; i < 10; i++) {
        trial plan = plain_trial(9000 + (size_t)i);
        plan.place = &on_gpu;
        plan.rounds = 1;
        plan.data = kinds[i % 3];
        plan.call = (trial_call)(i / 2 % 3);
        plan.lean_ranks = 2;
        use_dither(&plan, i < 6 ? 0 : 1);
        plan.tensors = i % 2 ? 5 : 0;
        plan.config.codec = i % 3 == 1 ? PULSE_CODEC_SMALL : PULSE_CODEC_FAST;
        run_trial(self->comm, &plan);
    }
    leave_gpu();
}

static bool through_every_kernel(void) {
    return run_team((team){.ranks = 2, .body = each_path});
}

/* With each kind of packet, made by a GPU and by a processor. */
static void full_chunks(nccl_rank *self) {
    static const data_kind kinds[] = {DATA_RARE, DATA_TRAINING, DATA_HALF, DATA_DENSE};
    for (int i = 0; i < 16; i++) {
        trial plan = plain_trial(2 * 65536 - (size_t)i % 2);
        plan.seed = (uint64_t)i;
        plan.rounds = 1;
        plan.data = kinds[i % 4];
        plan.call = (trial_call)(i < 12 ? i % 3 : i % 2);
        plan.lean_ranks = 1U << i / 3 % 2;
        use_dither(&plan, i < 12 ? 0 : 1);
        plan.place = i % 12 < 8 && self->rank == 1 ? &on_host : &on_gpu;
        plan.config.codec = i % 12 < 4 ? PULSE_CODEC_SMALL : PULSE_CODEC_FAST;
        plan.config.algorithm = i % 3 ? PULSE_ALGORITHM_ALLGATHER : PULSE_ALGORITHM_SPLIT;
        run_trial(self->comm, &plan);
    }
}

static bool with_full_chunks(void) {
    return run_on_nccl(2, full_chunks);
}

/* Each side reads the other's packed packets, at sizes up to and past what a GPU packs. */
static void packed_both_ways(member *self) {
    static const data_kind kinds[] = {DATA_RARE, DATA_TRAINING, DATA_HALF, DATA_DENSE};
    take_gpu(self->rank);
    self->comm->allreduce->pipeline.forced_effort = PL_CODING_PACKED;
    for (int i = 0; i < 16; i++) {
        trial plan = plain_trial(i % 8 < 4 ? 65536 : 5000);
        plan.seed = (uint64_t)i;
        plan.rounds = 1;
        plan.data = kinds[i % 4];
        use_dither(&plan, i < 8 ? 0 : 1);
        plan.place = self->rank == 1 ? &on_host : &on_gpu;
        plan.config.codec = PULSE_CODEC_AUTO;
        plan.config.algorithm = i % 3 ? PULSE_ALGORITHM_ALLGATHER : PULSE_ALGORITHM_SPLIT;
        run_trial(self->comm, &plan);
        pulse_stats stats = stats_of(self->comm);
        if (i == 1) /* a plain packet would take over 6 bytes for each entry */
            EXPECT(stats.bytes_sent < 4 * stats.entries_sent &&
                   stats.bytes_received < 4 * stats.entries_sent);
    }
    leave_gpu();
}

static bool packed_beside_a_host(void) {
    return run_team((team){.ranks = 2, .body = packed_both_ways});
}

static void *allocate_pinned(size_t size) {
    void *memory = NULL;
    EXPECT_CUDA(cudaHostAlloc(&memory, size, 0));
    return memory;
}

static void release_pinned(void *memory) {
    EXPECT_CUDA(cudaFreeHost(memory));
}

static void offloaded_trials(nccl_rank *self) {
    trial_place offloaded = on_gpu;
    offloaded.allocate_state = allocate_pinned;
    offloaded.release_state = release_pinned;
    for (uint64_t seed = 0, steps = 0; steps < 16; seed++) {
        trial plan = random_trial(seed, steps < 2 ? 300000 : 6000);
        if (plan.call != TRIAL_STEP)
            continue;
        if (++steps == 3)
            use_small_windows(self->comm);
        plan.place = &offloaded;
        plan.rounds = 2;
        run_trial(self->comm, &plan);
    }
}

static bool with_pinned_state(void) {
    return run_on_nccl(2, offloaded_trials);
}

/* Short, and through every barrier and every wait, for the planted faults to break. */
static void one_trial(nccl_rank *self) {
    trial plan = plain_trial(20000);
    plan.place = &on_gpu;
    plan.rounds = 2;
    plan.config.codec = PULSE_CODEC_FAST;
    run_trial(self->comm, &plan);
}

static bool in_brief(void) {
    return run_on_nccl(2, one_trial);
}

static void host_then_gpu(member *self) {
    take_gpu(self->rank);
    trainer host = make_trainer(self->rank, 50001, DATA_TRAINING);
    trainer device = send_trainer(&host);
    EXPECT_OK(trainer_step(&host, self->comm));
    pulse_stats ideal = stats_of(self->comm);
    EXPECT_OK(step_on_gpu(&device, self->comm));
    pulse_stats stats = stats_of(self->comm);
    EXPECT(matches_host(&device, &host));
    EXPECT(stats.bytes_sent < ideal.bytes_sent + ideal.bytes_sent / 50);
    EXPECT(stats.select_seconds > 0 && stats.encode_seconds > 0 && stats.decode_seconds > 0);
    drop_trainer(&device);
    free_trainer(&host);
    leave_gpu();
}

static bool as_few_bytes(void) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.codec = PULSE_CODEC_SMALL;
    config.algorithm = PULSE_ALGORITHM_SPLIT;
    const team three = {.ranks = 3, .body = host_then_gpu, .config = &config};
    bool passed = run_team(three);
    config.dither = 1;
    return run_team(three) && passed;
}

static void *allocate_managed(size_t size) {
    void *memory = NULL;
    EXPECT_CUDA(cudaMallocManaged(&memory, size, cudaMemAttachGlobal));
    return memory;
}

static void managed_trial(nccl_rank *self) {
    trial_place managed = on_gpu;
    managed.allocate = allocate_managed;
    trial plan = plain_trial(5000);
    plan.place = &managed;
    run_trial(self->comm, &plan);
}

static bool in_managed_memory(void) {
    return run_on_nccl(1, managed_trial);
}

/* The rounds in between keep their packets on the device, and the bytes are the host's. */
static void gather_between_rounds(nccl_rank *self) {
    configure(self->comm, PULSE_CODEC_FAST, PULSE_ALGORITHM_AUTO);
    for (uint64_t seed = 0; seed < 4; seed++) {
        EXPECT_OK(gather_and_check(self->comm, seed, seed == 1 ? 3 << 20 : 1000));
        expect_gpu_round_works(self->comm);
    }
}

static bool in_an_allgather(void) {
    return run_on_nccl(1, gather_between_rounds) && run_on_nccl(3, gather_between_rounds);
}

/* Those without NCCL come first, so that trouble with it does not hide how the kernels do. */
const test_case conformance_cases[] = {
    {"exact, through every kernel that needs no NCCL", through_every_kernel},
    {"exact, over callbacks", over_callbacks},
    {"exact, in brief", in_brief},
    {"exact, with 1 to 4 ranks over NCCL", over_nccl},
    {"exact, with full chunks", with_full_chunks},
    {"exact, with packed packets from a GPU and from a processor", packed_beside_a_host},
    {"exact, with the state in pinned host memory", with_pinned_state},
    {"exact, in managed memory", in_managed_memory},
    {"exact, with as few bytes as the host sends", as_few_bytes},
    {"exact, in an all-gather of bytes over NCCL", in_an_allgather},
    {0}};
