/* What only the emulator can count, or make fail. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "emulator/emulator.h"
#include "faults/malloc_faults.h"
#include "updaters.h"

enum {
    COUNT = 3000
};

typedef struct both {
    trainer host;
    trainer device;
} both;

static both make_both(int rank, size_t count) {
    both made = {.host = make_trainer(rank, count, DATA_TRAINING)};
    made.device = send_trainer(&made.host);
    return made;
}

static void free_both(both *self) {
    drop_trainer(&self->device);
    free_trainer(&self->host);
}

static void shorten_timeout(pulse_comm *comm, int64_t timeout_ms) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.timeout_ms = timeout_ms;
    config.codec = PULSE_CODEC_FAST;
    EXPECT_OK(pulse_comm_set_config(comm, &config));
}

static emulator_counts count_round(pulse_comm *comm, size_t count, size_t tensors) {
    both t = make_both(pulse_comm_rank(comm), count);
    pulse_outer_step_tensor *list = allocate(tensors, sizeof *list);
    for (size_t i = 0, at = 0; i < tensors; i++, at += count / tensors)
        list[i] = (pulse_outer_step_tensor){t.device.theta + at, t.device.local + at,
                                            t.device.momentum + at, t.device.residual + at,
                                            count / tensors};
    emulator_counts before = emulator_count();
    EXPECT_OK(pulse_cuda_outer_step_list(list, tensors, 0.7F, 0.9F, comm, own_stream));
    emulator_counts after = emulator_count();
    free(list);
    free_both(&t);
    return (emulator_counts){.allocations = after.allocations - before.allocations,
                             .launches = after.launches - before.launches,
                             .bus_bytes = after.bus_bytes - before.bus_bytes,
                             .sent_bytes = after.sent_bytes - before.sent_bytes};
}

static void count_costs(nccl_rank *self) {
    const size_t count = 250000;
    for (int fast = 0; fast < 2; fast++) {
        configure(self->comm, fast ? PULSE_CODEC_FAST : PULSE_CODEC_SMALL, PULSE_ALGORITHM_SPLIT);
        emulator_counts many = count_round(self->comm, count, 1000);
        count_round(self->comm, count, 1);
        emulator_counts flat = count_round(self->comm, count, 1);
        EXPECT(flat.allocations == 0);
        EXPECT(flat.launches == many.launches);
        EXPECT(flat.sent_bytes == stats_of(self->comm).bytes_sent);
        /* With the fast codec, not even packets leave the device. */
        EXPECT_THAT(flat.bus_bytes < count * sizeof(float) / (fast ? 50 : 2), "%zu bytes crossed",
                    flat.bus_bytes);
    }
    EXPECT(stats_of(self->comm).workspace_bytes >= emulator_count().live_bytes);
    EXPECT_OK(pulse_comm_release_workspace(self->comm));
    EXPECT(emulator_count().live_bytes == 0);
}

static bool costs_are_low(void) {
    return run_on_nccl(2, count_costs);
}

static void elsewhere(nccl_rank *self) {
    both t = make_both(0, COUNT);
    cudaStream_t home = own_stream;
    take_gpu(1);
    both foreign = make_both(0, COUNT);
    EXPECT_STATUS(step_on_gpu(&foreign.device, self->comm), PULSE_ERROR_ARGUMENT,
                  "local is on GPU 1, and this call works on GPU 0");
    EXPECT_STATUS(step_on_gpu(&t.device, self->comm), PULSE_ERROR_DEVICE, "cudaEventRecord");
    leave_gpu();
    own_stream = home;
    EXPECT_STATUS(pulse_cuda_allreduce(t.device.out, t.device.out, NULL, NULL, COUNT + 1, PULSE_SUM,
                                       self->comm, own_stream),
                  PULSE_ERROR_ARGUMENT, "grad ends before its count");
    EXPECT_OK(step_on_gpu(&t.device, self->comm));
    int current = -1;
    EXPECT(cudaGetDevice(&current) == cudaSuccess && current == 1);
    free_both(&foreign);
    free_both(&t);
}

static bool other_gpus_are_left_alone(void) {
    return run_on_nccl(1, elsewhere);
}

typedef struct errand {
    nccl_rank *self;
    both *trainers;
    cudaStream_t stream;
    int number;
} errand;

/* Each call is the first thing that a thread does, so it starts on GPU 0. */
static void *run_errand(void *argument) {
    const errand *job = argument;
    pulse_comm **comm = &job->self->comm;
    own_stream = job->stream;
    pulse_round *round;
    if (job->number == 0) {
        pulse_comm_destroy(*comm);
    } else if (job->number == 1) {
        EXPECT_OK(pulse_comm_from_nccl(job->self->nccl, NULL, comm));
    } else if (job->number == 2) {
        EXPECT_OK(trainer_step(&job->trainers->host, *comm));
    } else if (job->number == 3) {
        EXPECT_OK(begin_on_gpu(&job->trainers->device, *comm, &round));
        EXPECT_OK(pulse_round_commit(round));
    } else if (job->number == 4) {
        EXPECT_OK(pulse_comm_release_workspace(*comm));
    } else if (job->number == 5) { /* a communicator that learns its GPU from the buffers */
        pulse_transport transport = PULSE_TRANSPORT_INIT;
        transport.ranks = 1;
        pulse_comm *alone;
        EXPECT_OK(pulse_comm_from_transport(&transport, NULL, &alone));
        EXPECT_OK(step_on_gpu(&job->trainers->device, alone));
        pulse_comm_destroy(alone);
    } else if (job->self->rank == 1) { /* a timeout, which aborts the NCCL communicator */
        shorten_timeout(*comm, 100);
        EXPECT_STATUS(step_on_gpu(&job->trainers->device, *comm), PULSE_ERROR_TIMEOUT, "100 ms");
    }
    return NULL;
}

static void on_new_threads(nccl_rank *self) {
    both t = make_both(self->rank, COUNT);
    for (errand job = {self, &t, own_stream, 0}; job.number <= 6; job.number++) {
        pthread_t thread;
        EXPECT(pthread_create(&thread, NULL, run_errand, &job) == 0 &&
               pthread_join(thread, NULL) == 0);
        EXPECT_THAT(emulator_contexts() == 1U << self->rank, "call %d made a context", job.number);
    }
    free_both(&t);
}

static bool no_context_on_gpu_0(void) {
    return run_on_nccl(2, on_new_threads);
}

static void no_driver(nccl_rank *self) {
    both t = make_both(self->rank, COUNT);
    emulator_fail("cudaGetDeviceCount", 0, self->rank, cudaErrorInsufficientDriver);
    EXPECT_STATUS(step_on_gpu(&t.device, self->comm), PULSE_ERROR_DEVICE,
                  "rank 1: there is no usable GPU, as NVIDIA's driver is missing");
    EXPECT(matches_host(&t.device, &t.host));
    emulator_fail("cudaFuncGetAttributes", 0, 1, cudaErrorNoKernelImageForDevice);
    EXPECT_STATUS(pulse_cuda_check(), PULSE_ERROR_DEVICE, "compute capability 8.0");
    emulator_fail("cudaFuncGetAttributes", 0, 1, cudaErrorUnsupportedPtxVersion);
    EXPECT_STATUS(pulse_cuda_check(), PULSE_ERROR_DEVICE, "cannot compile their PTX; update");
    emulator_fail("cudaFuncGetAttributes", 1, 1, cudaErrorMemoryAllocation);
    EXPECT_STATUS(pulse_cuda_check(), PULSE_ERROR_MEMORY, "could not be loaded: out of memory");
    EXPECT_OK(pulse_cuda_check());
    pulse_comm *comm;
    emulator_fail("ncclCommSplit", 0, 1, ncclSystemError);
    EXPECT_STATUS(pulse_comm_from_nccl(self->nccl, NULL, &comm), PULSE_ERROR_TRANSPORT,
                  "ncclCommSplit");
    free_both(&t);
    expect_gpu_round_works(self->comm);
}

static bool a_missing_gpu_is_reported(void) {
    return run_on_nccl(2, no_driver);
}

/* Rank 0 stays on the host, so that every CUDA call is rank 1's. */
static void fail_each_call(member *self) {
    static int refusals;
    static bool all_tried;
    take_gpu(self->rank);
    configure(self->comm, PULSE_CODEC_SMALL, PULSE_ALGORITHM_SPLIT);
    for (int spared = 0; !all_tried; spared++) {
        both t = make_both(self->rank, COUNT);
        team_barrier(self);
        if (self->rank == 1)
            emulator_fail("", spared, 1, cudaErrorUnknown);
        pulse_round *round;
        EXPECT_OK(self->rank == 1 ? begin_on_gpu(&t.device, self->comm, &round)
                                  : trainer_begin(&t.host, self->comm, &round));
        pulse_status status = pulse_round_wait(round);
        if (status != PULSE_OK)
            EXPECT_STATUS(status, PULSE_ERROR_DEVICE, "rank 1: ");
        EXPECT_OK(pulse_round_abort(round));
        if (self->rank == 1) {
            all_tried = emulator_fail("", 0, 0, 0) > 0;
            refusals += status != PULSE_OK;
            EXPECT(all_tried == (status == PULSE_OK) && cudaGetLastError() == cudaSuccess);
        }
        team_barrier(self);
        EXPECT(matches_host(&t.device, &t.host));
        free_both(&t);
        EXPECT_OK(pulse_comm_release_workspace(self->comm));
    }
    EXPECT(refusals > 60);
    expect_gpu_round_works(self->comm);
    leave_gpu();
}

static bool any_call_may_fail(void) {
    return run_team((team){.ranks = 2, .body = fail_each_call}) &&
           EXPECT(emulator_count().live_bytes == 0);
}

static void break_transport(nccl_rank *self, const char *function, int spared, int code,
                            const char *words) {
    both t = make_both(self->rank, COUNT);
    shorten_timeout(self->comm, self->rank == 1 ? 60000 : 500);
    emulator_fail(function, spared, self->rank, code);
    if (self->rank == 1)
        EXPECT_STATUS(step_on_gpu(&t.device, self->comm), PULSE_ERROR_TRANSPORT, words);
    else
        EXPECT_STATUS(step_on_gpu(&t.device, self->comm), PULSE_ERROR_TIMEOUT, "no progress");
    EXPECT_STATUS(step_on_gpu(&t.device, self->comm), PULSE_ERROR_STATE, "fatal");
    EXPECT(matches_host(&t.device, &t.host));
    free_both(&t);
    nccl_rank_barrier();
    pulse_comm_destroy(self->comm);
    EXPECT(emulator_count().live_bytes == 0);
    EXPECT_OK(pulse_comm_from_nccl(self->nccl, NULL, &self->comm));
}

static void transport_failures(nccl_rank *self) {
    break_transport(self, "ncclGroupEnd", 2, ncclRemoteError, "NCCL failed: remote process exited");
    /* The first two copies are for the momentum's sample, and the third is the transport's. */
    break_transport(self, "cudaMemcpyAsync", 2, cudaErrorUnknown, "cudaMemcpyAsync");
    expect_gpu_round_works(self->comm);
}

static bool nccl_may_fail(void) {
    return run_on_nccl(2, transport_failures);
}

/* As DDP does between rounds, on the same thread. */
static void reduce_on_own_comm(const nccl_rank *self) {
    float value = 1;
    float *device = on_gpu.allocate(sizeof value);
    on_gpu.copy(device, &value, sizeof value);
    EXPECT(ncclAllReduce(device, device, 1, ncclFloat, ncclSum, self->nccl, own_stream) ==
           ncclSuccess);
    on_gpu.copy(&value, device, sizeof value);
    EXPECT(value == (float)self->ranks);
    on_gpu.release(device);
}

static void alternate_with_caller(nccl_rank *self) {
    both t = make_both(self->rank, COUNT);
    reduce_on_own_comm(self);
    EXPECT_OK(step_on_gpu(&t.device, self->comm));
    reduce_on_own_comm(self);
    pulse_round *round;
    EXPECT_OK(begin_on_gpu(&t.device, self->comm, &round));
    EXPECT_OK(pulse_round_commit(round));
    reduce_on_own_comm(self);
    if (self->rank == 0) {
        shorten_timeout(self->comm, 100);
        EXPECT_STATUS(step_on_gpu(&t.device, self->comm), PULSE_ERROR_TIMEOUT, "100 ms");
    }
    nccl_rank_barrier();
    reduce_on_own_comm(self);
    free_both(&t);
}

static bool the_callers_collectives_work(void) {
    return run_on_nccl(2, alternate_with_caller);
}

static void force_blocking(nccl_rank *self) {
    pulse_comm_destroy(self->comm);
    setenv("NCCL_COMM_BLOCKING", "1", 1);
    EXPECT_STATUS(pulse_comm_from_nccl(self->nccl, NULL, &self->comm), PULSE_ERROR_ARGUMENT,
                  "NCCL_COMM_BLOCKING=1");
    EXPECT(emulator_count().live_bytes == 0);
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    EXPECT_OK(pulse_comm_from_nccl(self->nccl, NULL, &self->comm));
    expect_gpu_round_works(self->comm);
}

static bool forced_blocking_is_refused(void) {
    return run_on_nccl(2, force_blocking);
}

static void damage(nccl_rank *self) {
    both t = make_both(self->rank, 20000);
    for (int i = 0; i < 4; i++) {
        configure(self->comm, i & 1 ? PULSE_CODEC_FAST : PULSE_CODEC_SMALL,
                  i & 2 ? PULSE_ALGORITHM_SPLIT : PULSE_ALGORITHM_ALLGATHER);
        emulator_damage(self->rank == 1 ? 400 : 0);
        EXPECT_STATUS(step_on_gpu(&t.device, self->comm), PULSE_ERROR_CORRUPT,
                      "a message from rank 1 was damaged");
        EXPECT(matches_host(&t.device, &t.host));
    }
    free_both(&t);
    expect_gpu_round_works(self->comm);
}

static bool damage_is_found(void) {
    return run_on_nccl(3, damage);
}

static void stall(nccl_rank *self) {
    both t = make_both(self->rank, COUNT);
    shorten_timeout(self->comm, self->rank == 1 ? 1000 : 60000);
    nccl_rank_barrier();
    emulator_stall(own_stream, self->rank == 1);
    size_t launches = emulator_count().launches;
    EXPECT_STATUS(step_on_gpu(&t.device, self->comm), PULSE_ERROR_TIMEOUT,
                  "rank 1: the GPU made no progress for 1000 ms");
    EXPECT_STATUS(step_on_gpu(&t.device, self->comm), PULSE_ERROR_STATE, "fatal");
    EXPECT(self->rank == 0 || emulator_count().launches == launches);
    pulse_comm_destroy(self->comm);
    self->comm = NULL;
    emulator_stall(own_stream, false);
    EXPECT(matches_host(&t.device, &t.host));
    free_both(&t);
}

static bool a_stuck_stream_times_out(void) {
    return run_on_nccl(2, stall);
}

/* As when the caller's own collective waits for the same dead peer. */
static void stall_beside_absence(nccl_rank *self) {
    if (self->rank == 1)
        return;
    both t = make_both(self->rank, COUNT);
    cudaStream_t other;
    EXPECT_CUDA(cudaStreamCreateWithFlags(&other, cudaStreamNonBlocking));
    shorten_timeout(self->comm, 200);
    emulator_stall(other, true);
    EXPECT_STATUS(step_on_gpu(&t.device, self->comm), PULSE_ERROR_TIMEOUT, "200 ms");
    pulse_comm_destroy(self->comm);
    self->comm = NULL;
    emulator_stall(other, false);
    EXPECT(matches_host(&t.device, &t.host));
    free_both(&t);
}

static bool other_stuck_work_is_no_hang(void) {
    return run_on_nccl(2, stall_beside_absence);
}

static void hang_in_destroy(nccl_rank *self) {
    expect_gpu_round_works(self->comm);
    emulator_hang_in_destroy(true);
    pulse_comm_destroy(self->comm);
    self->comm = NULL;
    /* Freeing would wait for the whole GPU too. */
    EXPECT(emulator_count().live_bytes > 0);
}

static bool destroying_has_a_deadline(void) {
    return run_on_nccl(1, hang_in_destroy);
}

static void fault_in_commit(nccl_rank *self) {
    both t = make_both(self->rank, COUNT);
    emulator_fail("cudaStreamSynchronize", 0, 1, cudaErrorIllegalAddress);
    EXPECT_STATUS(step_on_gpu(&t.device, self->comm), PULSE_ERROR_DEVICE, "in no known state");
    EXPECT_STATUS(step_on_gpu(&t.device, self->comm), PULSE_ERROR_STATE, "during commit");
    free_both(&t);
}

static bool a_fault_in_commit_is_fatal(void) {
    return run_on_nccl(1, fault_in_commit);
}

static bool only_changes_cross(void) {
    pulse_sync *sync;
    take_gpu(0);
    if (!EXPECT_OK(pulse_cuda_sync_create(1, NULL, own_stream, &sync)))
        return false;
    weights host = model_weights((size_t[]){200000, 0});
    weights base = send_weights(&host);
    train_weights(&host, 1, 0.01);
    weights next = send_weights(&host);
    emulator_counts before = emulator_count();
    pulse_patch *patch = diff_weights(sync, &base, &next);
    EXPECT_OK(apply_to(sync, patch, &base));
    emulator_counts after = emulator_count();
    EXPECT(after.allocations == before.allocations);
    EXPECT(after.bus_bytes - before.bus_bytes < tensor_bytes(host.tensors) / 4);
    emulator_fail("cudaLaunchKernel", 0, 1, cudaErrorUnknown);
    EXPECT_STATUS(apply_to(sync, patch, &base), PULSE_ERROR_DEVICE, "cudaLaunchKernel");
    EXPECT(holds_weights(&base, &host));
    pulse_patch_destroy(patch);
    pulse_sync_destroy(sync);
    emulator_fail("cudaMalloc", 0, 1, cudaErrorMemoryAllocation);
    EXPECT_STATUS(pulse_cuda_sync_create(1, NULL, own_stream, &sync), PULSE_ERROR_MEMORY,
                  "device memory");
    drop_weights(&base);
    drop_weights(&next);
    free_weights(&host);
    return emulator_count().live_bytes == 0;
}

/* Fails each CUDA call of a diff and of an apply in turn. */
static bool patching_may_fail(void) {
    pulse_sync *sync;
    take_gpu(0);
    if (!EXPECT_OK(pulse_cuda_sync_create(1, NULL, own_stream, &sync)))
        return false;
    weights base = model_weights((size_t[]){COUNT, 70, 0});
    weights next = copy_weights(&base);
    train_weights(&next, 1, 0.05);
    weights new = send_weights(&next);
    int spared = 0;
    for (bool has_failed = true; has_failed; spared++) {
        weights old = send_weights(&base);
        pulse_patch *patch = NULL;
        emulator_fail("", spared, 1, cudaErrorUnknown);
        pulse_status status =
            pulse_sync_diff(sync, old.tensors, old.count, new.tensors, new.count, 0, 1, &patch);
        status = status ? status : apply_to(sync, patch, &old);
        has_failed = emulator_fail("", 0, 0, cudaSuccess) == 0;
        EXPECT(has_failed == (status != PULSE_OK));
        EXPECT(status == PULSE_ERROR_INCOMPLETE || holds_weights(&old, status ? &base : &next));
        pulse_patch_destroy(patch);
        drop_weights(&old);
    }
    pulse_sync_destroy(sync);
    drop_weights(&new);
    free_weights(&base);
    free_weights(&next);
    return spared > 20;
}

/* Returns whether the call had as many CUDA calls as were spared. */
static bool fail_an_update(update_call call, bool offloads, int spared) {
    twins *pair = make_twins(COUNT, offloads, NULL);
    const pulse_update update = host_update(pair);
    emulator_fail("", spared, 1, cudaErrorUnknown);
    pulse_status status = call_updater(&pair->device, call, update);
    bool has_failed = emulator_fail("", 0, 0, cudaSuccess) == 0;
    EXPECT(status == (has_failed ? PULSE_ERROR_DEVICE : PULSE_OK));
    if (has_failed && strstr(pulse_last_error(), "in no known state"))
        send_twin(pair);
    if (has_failed) {
        EXPECT(twins_match(pair));
        EXPECT_OK(call_updater(&pair->device, call, update));
    }
    EXPECT_OK(call_updater(&pair->host, call, update));
    EXPECT(twins_match(pair));
    free_twins(pair);
    return has_failed;
}

/* A new thread starts on GPU 0. */
static void *update_from_elsewhere(void *argument) {
    const errand *job = argument;
    const trainer *t = &job->trainers->device;
    const pulse_shard shard = {"w", t->theta, t->local, t->momentum, t->residual, 1, &t->count};
    pulse_updater *updater;
    pulse_selection made;
    EXPECT_OK(pulse_cuda_updater_create(1, NULL, job->stream, &updater));
    EXPECT_OK(pulse_select(updater, NULL, 0, NULL, &made));
    EXPECT_OK(pulse_select(updater, &shard, 1, NULL, &made));
    EXPECT(made.entries > 0);
    pulse_updater_destroy(updater);
    return NULL;
}

static bool an_updater_follows_its_buffers(void) {
    take_gpu(1);
    both t = make_both(0, COUNT);
    pthread_t thread;
    EXPECT(pthread_create(&thread, NULL, update_from_elsewhere, &(errand){NULL, &t, own_stream}) ==
               0 &&
           pthread_join(thread, NULL) == 0);
    free_both(&t);
    leave_gpu();
    return emulator_contexts() == 1U << 1;
}

static bool updating_may_fail(void) {
    take_gpu(0);
    for (int i = 0; i < 2 * UPDATE_CALLS; i++) {
        int spared = 0;
        while (fail_an_update((update_call)(i / 2), i % 2, spared))
            spared++;
        EXPECT(spared > 5);
    }
    leave_gpu();
    return emulator_count().live_bytes == 0;
}

static pulse_status use_everything(ncclComm_t nccl, both *t, const weights *device) {
    pulse_comm *comm;
    pulse_sync *sync = NULL;
    pulse_patch *patch = NULL;
    pulse_status status = pulse_comm_from_nccl(nccl, NULL, &comm);
    status = status ? status : pulse_cuda_sync_create(1, NULL, own_stream, &sync);
    status = status ? status
                    : pulse_sync_diff(sync, NULL, 0, device->tensors, device->count, 0, 1, &patch);
    status = status ? status : apply_to(sync, patch, device);
    status = status ? status : step_on_gpu(&t->device, comm);
    pulse_patch_destroy(patch);
    pulse_sync_destroy(sync);
    pulse_comm_destroy(comm);
    return status;
}

static void starve(nccl_rank *self) {
    both t = make_both(0, COUNT);
    weights host = model_weights((size_t[]){COUNT, 0});
    weights device = send_weights(&host);
    malloc_faults plan = {.only = "libpulseloco_cuda"};
    for (;; plan.at++) {
        plan.seen = 0;
        inject_malloc_faults(&plan);
        pulse_status status = use_everything(self->nccl, &t, &device);
        inject_malloc_faults(NULL);
        if (!has_failed_malloc(&plan) || !EXPECT_STATUS(status, PULSE_ERROR_MEMORY, "memory"))
            break;
        EXPECT(matches_host(&t.device, &t.host) && holds_weights(&device, &host));
    }
    EXPECT(plan.at > 5);
    drop_weights(&device);
    free_weights(&host);
    free_both(&t);
}

static bool host_memory_may_fail(void) {
    return run_on_nccl(1, starve);
}

const test_case emulator_cases[] = {
    {"emulated: few launches, no dense copies, and no allocation once warm", costs_are_low},
    {"emulated: only a patch's changes cross the bus", only_changes_cross},
    {"emulated: other GPUs are left alone", other_gpus_are_left_alone},
    {"emulated: new threads make no context on GPU 0", no_context_on_gpu_0},
    {"emulated: an updater works on its buffers' GPU alone", an_updater_follows_its_buffers},
    {"emulated: a missing GPU is reported", a_missing_gpu_is_reported},
    {"emulated: any CUDA call may fail", any_call_may_fail},
    {"emulated: a failed patch changes nothing, or says so", patching_may_fail},
    {"emulated: an updater that fails changes nothing, or says so", updating_may_fail},
    {"emulated: any allocation on the host may fail", host_memory_may_fail},
    {"emulated: NCCL may fail", nccl_may_fail},
    {"emulated: the caller's own collectives work between rounds", the_callers_collectives_work},
    {"emulated: NCCL_COMM_BLOCKING=1 is refused", forced_blocking_is_refused},
    {"emulated: damage is found", damage_is_found},
    {"emulated: a stuck stream times out", a_stuck_stream_times_out},
    {"emulated: other stuck work does not hold up a timeout", other_stuck_work_is_no_hang},
    {"emulated: destroying an NCCL communicator has a deadline", destroying_has_a_deadline},
    {"emulated: a fault in commit is fatal", a_fault_in_commit_is_fatal},
    {0}};
