/* Entry points of pulseloco_cuda.h. pulse_comm_from_nccl is in nccl_connect.c,
 * pulse_cuda_updater_create in update_backend.c, and pulse_cuda_sync_create in sync_backend.c. */
#include "backend.h"
#include "launch_observer.h"
#include "private.h"

static pl_backend *device_backend(pulse_comm *comm, pl_error *error) {
    return (pl_backend *)pl_gpu_of(comm, error);
}

static pl_call on_device(pl_call call, cudaStream_t stream) {
    call.device_backend = device_backend;
    call.stream = stream;
    return call;
}

static pulse_status run(pulse_comm *comm, pl_call call, cudaStream_t stream) {
    const pl_private *core = pulse_private_table(PL_VERSION);
    return core ? core->run_round(comm, on_device(call, stream)) : PULSE_ERROR_MISMATCH;
}

static pulse_status begin(pulse_comm *comm, pl_call call, pulse_round **round,
                          cudaStream_t stream) {
    const pl_private *core = pulse_private_table(PL_VERSION);
    if (!core && round)
        *round = NULL;
    return core ? core->begin_round(comm, on_device(call, stream), round) : PULSE_ERROR_MISMATCH;
}

pulse_status pulse_cuda_allreduce(const float *grad, float *out, const float *theta,
                                  float *residual, size_t count, pulse_op op, pulse_comm *comm,
                                  cudaStream_t stream) {
    const pulse_allreduce_tensor tensor = {grad, out, theta, residual, count};
    return run(comm, pl_allreduce_call(&tensor, 1, false, op), stream);
}

pulse_status pulse_cuda_outer_step(float *theta, float *local, float *momentum, float *residual,
                                   size_t count, float lr, float mu, pulse_comm *comm,
                                   cudaStream_t stream) {
    const pulse_outer_step_tensor tensor = {theta, local, momentum, residual, count};
    return run(comm, pl_step_call(&tensor, 1, false, lr, mu), stream);
}

pulse_status pulse_cuda_allreduce_list(const pulse_allreduce_tensor *tensors, size_t tensor_count,
                                       pulse_op op, pulse_comm *comm, cudaStream_t stream) {
    return run(comm, pl_allreduce_call(tensors, tensor_count, true, op), stream);
}

pulse_status pulse_cuda_outer_step_list(const pulse_outer_step_tensor *tensors, size_t tensor_count,
                                        float lr, float mu, pulse_comm *comm, cudaStream_t stream) {
    return run(comm, pl_step_call(tensors, tensor_count, true, lr, mu), stream);
}

pulse_status pulse_cuda_allreduce_begin(const pulse_allreduce_tensor *tensors, size_t tensor_count,
                                        pulse_op op, pulse_comm *comm, pulse_round **round,
                                        cudaStream_t stream) {
    return begin(comm, pl_allreduce_call(tensors, tensor_count, true, op), round, stream);
}

pulse_status pulse_cuda_outer_step_begin(const pulse_outer_step_tensor *tensors,
                                         size_t tensor_count, float lr, float mu, pulse_comm *comm,
                                         pulse_round **round, cudaStream_t stream) {
    return begin(comm, pl_step_call(tensors, tensor_count, true, lr, mu), round, stream);
}

pulse_status pulse_cuda_check(void) {
    const pl_private *core = pulse_private_table(PL_VERSION);
    if (!core)
        return PULSE_ERROR_MISMATCH;
    pl_error error = {0};
    int device;
    if (pl_find_gpu("", &device, &error))
        pl_load_kernels("", &error);
    return core->report(&error);
}

pulse_status pulse_cuda_set_allocator(pulse_comm *comm, const pulse_cuda_allocator *allocator) {
    const pl_private *core = pulse_private_table(PL_VERSION);
    pulse_status status = core ? core->check_idle(comm) : PULSE_ERROR_MISMATCH;
    if (status != PULSE_OK)
        return status;
    pl_error error = {0};
    pulse_cuda_allocator chosen;
    pl_gpu *gpu =
        pl_read_allocator(allocator, pl_rank_prefix(pulse_comm_rank(comm)).text, &chosen, &error)
            ? pl_gpu_of(comm, &error)
            : NULL;
    if (gpu) {
        pl_gpu_release(gpu);
        gpu->source.allocator = chosen;
    }
    return core->report(&error);
}

bool pulse_cuda_private_observe(const char *version, pulse_comm *comm, pl_observer observer,
                                void *context) {
    pl_gpu *gpu = strcmp(version, PL_VERSION) == 0 && pulse_private_table(version)
                      ? pl_gpu_of(comm, &(pl_error){0})
                      : NULL;
    if (gpu) {
        gpu->queue.observer = observer;
        gpu->queue.observer_context = context;
    }
    return gpu != NULL;
}
