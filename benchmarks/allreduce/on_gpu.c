/* All calls go into the default stream, and are timed until their results are in place. */
#include <stdio.h>
#include <stdlib.h>

#include "contenders.h"
#include "launch_observer.h"
#include "private.h"
#include "pulseloco_cuda.h"
#include "world.h"

enum {
    REPEATS = 5
};

static ncclComm_t nccl;

static void check_cuda(cudaError_t code) {
    if (code != cudaSuccess)
        world_abort(cudaGetErrorString(code));
}

static void check_nccl(ncclResult_t code) {
    char reason[400];
    if (code == ncclSuccess)
        return;
    snprintf(reason, sizeof reason, "NCCL: %s: %s", ncclGetErrorString(code),
             ncclGetLastError(NULL));
    world_abort(reason);
}

static pulse_status connect_ranks(const pulse_config *config, pulse_comm **comm) {
    int gpus = 0;
    if (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0)
        check_cuda(cudaSetDevice(world_rank_on_host() % gpus));
    if (pulse_cuda_check() != PULSE_OK)
        world_abort(pulse_last_error());
    /* NCCL refuses two ranks on one GPU of one host, so such ranks pose as hosts of their own. */
    if (over_ranks(world_rank_on_host() >= gpus, WORLD_MAX) > 0) {
        char host[32];
        snprintf(host, sizeof host, "rank%d", world_rank());
        setenv("NCCL_HOSTID", host, 0);
        if (world_rank() == 0)
            fputs("pulseloco-bench: ranks share a GPU, so they take turns on it, and NCCL sends "
                  "through sockets\n",
                  stderr);
    }
    ncclUniqueId id;
    if (world_rank() == 0)
        check_nccl(ncclGetUniqueId(&id));
    world_broadcast(&id, sizeof id);
    check_nccl(ncclCommInitRank(&nccl, world_size(), id, world_rank()));
    return pulse_comm_from_nccl(nccl, config, comm);
}

static void disconnect(pulse_comm *comm) {
    pulse_comm_destroy(comm);
    check_nccl(ncclCommDestroy(nccl));
}

static void copy(float *to, const float *from, size_t count) {
    check_cuda(from ? cudaMemcpy(to, from, count * sizeof *to, cudaMemcpyDefault)
                    : cudaMemsetAsync(to, 0, count * sizeof *to, NULL));
    check_cuda(cudaStreamSynchronize(NULL));
}

static float *adopt(float *host, size_t count) {
    void *work = NULL;
    if (count > 0) {
        check_cuda(cudaMalloc(&work, count * sizeof *host));
        copy(work, host, count);
    }
    return work;
}

static void disown(float *work) {
    check_cuda(cudaFree(work));
}

static void run_dense(const arena *self) {
    check_nccl(ncclAllReduce(self->work.data.grad, self->work.out, self->count, ncclFloat, ncclSum,
                             nccl, NULL));
    check_cuda(cudaStreamSynchronize(NULL));
}

static pulse_status call_flat(const arena *self) {
    const buffers *b = &self->work;
    return self->settings->fused
               ? pulse_cuda_outer_step(b->theta, b->local, b->out, residual_at(self, 0),
                                       self->count, LR, MU, self->comm, NULL)
               : pulse_cuda_allreduce(b->data.grad, b->out, b->data.theta, b->residual, self->count,
                                      PULSE_SUM, self->comm, NULL);
}

static pulse_status call_list(const arena *self) {
    size_t tensors = self->settings->tensors;
    return self->settings->fused
               ? pulse_cuda_outer_step_list(self->step_list, tensors, LR, MU, self->comm, NULL)
               : pulse_cuda_allreduce_list(self->reduce_list, tensors, PULSE_SUM, self->comm, NULL);
}

/* The copy is timed as one more kernel. */
typedef struct stopwatch {
    cudaEvent_t before;
    cudaEvent_t after;
    int repeat;
    int launches[PL_KERNEL_COUNT + 1];
    double microseconds[PL_KERNEL_COUNT + 1][REPEATS];
} stopwatch;

static void observe(void *context, pl_kernel kernel, bool launched, cudaStream_t stream) {
    stopwatch *watch = context;
    check_cuda(cudaEventRecord(launched ? watch->after : watch->before, stream));
    if (!launched)
        return;
    float milliseconds;
    check_cuda(cudaEventSynchronize(watch->after));
    check_cuda(cudaEventElapsedTime(&milliseconds, watch->before, watch->after));
    watch->microseconds[kernel][watch->repeat] += 1e3 * milliseconds;
    watch->launches[kernel] += watch->repeat == 0;
}

static void print_kernels(const arena *self, stopwatch *watch) {
    static const char *const names[PL_KERNEL_COUNT + 1] = {
        "gate",   "add_up",  "commit", "dither", "commit",  "dither",  "commit",
        "pack",   "measure", "encode", "decode", "union",   "squares", "digest",
        "sample", "gather",  "census", "number", "scatter", "resolve", [PL_KERNEL_COUNT] = "copy"};
    /* How many dense buffers each kernel reads or writes. */
    const int to_select = self->lean ? 2 : 3;
    const int to_commit = self->lean ? 6 : self->settings->fused ? 8 : 4;
    const int streams[PL_KERNEL_COUNT + 1] = {[PL_GATE_KERNEL] = to_select,
                                              [PL_DITHER_KERNEL] = to_select,
                                              [PL_LEAN_DITHER_KERNEL] = to_select,
                                              [PL_LEAN_DITHER_COMMIT_KERNEL] = to_commit,
                                              [PL_DITHER_COMMIT_KERNEL] = to_commit,
                                              [PL_COMMIT_KERNEL] = to_commit,
                                              [PL_KERNEL_COUNT] = 2};
    bool json = self->settings->json;
    double kilobytes = 1e-3 * (double)self->count * sizeof(float);
    double ceiling = 2 * kilobytes / median(watch->microseconds[PL_KERNEL_COUNT], REPEATS);
    if (json)
        printf("\n], \"kernels\": [");
    else
        printf("\n# Rank 0's kernels in one round of %zu bytes, beside a copy on the device\n"
               "%-10s%10s%12s%10s%12s\n",
               self->count * sizeof(float), "# Kernel", "Launches", "Time(us)", "GB/s",
               "Of Copy(%)");
    for (int kernel = 0; kernel <= PL_KERNEL_COUNT; kernel++) {
        if (watch->launches[kernel] == 0)
            continue;
        double time = median(watch->microseconds[kernel], REPEATS);
        double rate = streams[kernel] * kilobytes / time;
        printf(json ? "\n  {\"kernel\": \"%s\", \"launches\": %d, \"us\": %.1f" : "%-10s%10d%12.1f",
               names[kernel], watch->launches[kernel], time);
        if (streams[kernel])
            printf(json ? ", \"gb_per_s\": %.1f, \"percent_of_copy\": %.0f" : "%10.1f%12.0f", rate,
                   100 * rate / ceiling);
        fputs(!json ? "\n" : kernel < PL_KERNEL_COUNT ? "}," : "}", stdout);
    }
}

static void time_kernels(const arena *self, bool speaks) {
    stopwatch watch = {0};
    check_cuda(cudaEventCreateWithFlags(&watch.before, cudaEventDefault));
    check_cuda(cudaEventCreateWithFlags(&watch.after, cudaEventDefault));
    if (!pulse_cuda_private_observe(PL_VERSION, self->comm, observe, &watch))
        world_abort("its kernels cannot be timed, as libpulseloco_cuda is of another version");
    for (; watch.repeat < REPEATS; watch.repeat++) {
        observe(&watch, PL_KERNEL_COUNT, false, NULL);
        check_cuda(cudaMemcpyAsync(self->work.out, self->work.data.grad,
                                   self->count * sizeof(float), cudaMemcpyDeviceToDevice, NULL));
        observe(&watch, PL_KERNEL_COUNT, true, NULL);
        reset(self);
        (self->settings->tensors ? run_list : run_flat)(self);
    }
    pulse_cuda_private_observe(PL_VERSION, self->comm, NULL, NULL);
    check_cuda(cudaEventDestroy(watch.before));
    check_cuda(cudaEventDestroy(watch.after));
    if (speaks)
        print_kernels(self, &watch);
}

const place *const on_gpu = &(const place){.baseline = "ncclAllReduce",
                                           .fused_baseline = "ncclAllReduce alone",
                                           .connect = connect_ranks,
                                           .disconnect = disconnect,
                                           .adopt = adopt,
                                           .disown = disown,
                                           .copy = copy,
                                           .run_dense = run_dense,
                                           .run_flat = call_flat,
                                           .run_list = call_list,
                                           .time_kernels = time_kernels};
