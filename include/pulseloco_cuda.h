/* pulseloco on GPU memory, and over NCCL. Link with pkg-config's pulseloco-cuda.
 *
 * The calls. Each is the call of the same name in pulseloco.h, with device buffers and a stream
 * last, and gives the same bits. They work on any communicator, and ranks that use them may share a
 * round with ranks that use the host-memory calls. Lists of tensors are in host memory.
 *
 * Buffers. Device or managed memory, aligned to a float, and all on one GPU of compute capability
 * 8.0 or later. A communicator is bound to the GPU that it first used. 16-byte alignment is
 * fastest. An outer step's theta, momentum and residual may instead be in pinned host memory, and
 * then pass through the GPU in pieces.
 *
 * Streams. A round starts once the work that is already in `stream` has ended, and runs on streams
 * of its own. The host waits for it, since the sizes of messages depend on the data, so a stream
 * that is capturing a graph is refused. When a call or a commit returns, its results are in place
 * for any stream, and no buffer is in use. The current device is left as it was, unless the process
 * has no context on it: going back there would make one.
 *
 * Errors. PULSE_ERROR_DEVICE says that a rank has no usable GPU, or that a CUDA call failed there.
 * It reaches every rank with nothing changed, like any other error, with one exception: a GPU that
 * faults during commit leaves its buffers in no known state, which is local and fatal. timeout_ms
 * also bounds each wait for `stream` and for a round's kernels. It does not bound the writing of
 * the results, or cudaFree, which waits for the whole GPU whenever the workspace shrinks. */
#ifndef PULSELOCO_CUDA_H
#define PULSELOCO_CUDA_H

#include <cuda_runtime_api.h>
#include <nccl.h>

#include "pulseloco_sync.h"
#include "pulseloco_update.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Local. PULSE_OK if the kernels can run on the current device, or else PULSE_ERROR_DEVICE. */
PULSE_API pulse_status pulse_cuda_check(void);

/* Collective over `nccl`, outside any ncclGroupStart. config may be NULL for the defaults. On
 * failure *comm is NULL.
 *
 * The library splits off a communicator of its own, so its messages never meet the caller's, and
 * after a timeout or an NCCL error it aborts only that one, unless `nccl` was made to share its
 * resources with splits. `nccl` may be destroyed afterwards. The split itself can time out only if
 * `nccl` is nonblocking, and the caller must then abort `nccl`.
 *
 * Nonblocking rounds advance in the background. The host-memory calls of pulseloco.h work on this
 * communicator too. */
PULSE_API pulse_status pulse_comm_from_nccl(ncclComm_t nccl, const pulse_config *config,
                                            pulse_comm **comm);

/* A source of device memory, for a program whose own caching allocator holds all of it. Start from
 * PULSE_CUDA_ALLOCATOR_INIT. The library may call these functions from one of its own threads, with
 * `device` current. They must not use the communicator. */
typedef struct pulse_cuda_allocator {
    size_t size; /* set by PULSE_CUDA_ALLOCATOR_INIT */
    void *context;
    /* Returns memory that is aligned to 16 bytes and ready for work in `stream`, or NULL. That
     * stream may be destroyed with the communicator. So an allocator that caches blocks by stream
     * should allocate on a long-lived stream, and make `stream` wait for it. */
    void *(*allocate)(void *context, size_t size, int device, cudaStream_t stream);
    /* Frees memory that `allocate` returned. No stream is using it any more. */
    void (*release)(void *context, void *memory, size_t size, int device);
} pulse_cuda_allocator;

#define PULSE_CUDA_ALLOCATOR_INIT                                                                  \
    { sizeof(pulse_cuda_allocator), NULL, NULL, NULL }

/* Local, between rounds. Frees the device's workspace, and takes it from `allocator` from now on.
 * The struct is copied. NULL restores cudaMalloc. */
PULSE_API pulse_status pulse_cuda_set_allocator(pulse_comm *comm,
                                                const pulse_cuda_allocator *allocator);

PULSE_API pulse_status pulse_cuda_allreduce(const float *grad, float *out, const float *theta,
                                            float *residual, size_t count, pulse_op op,
                                            pulse_comm *comm, cudaStream_t stream);
PULSE_API pulse_status pulse_cuda_outer_step(float *theta, float *local, float *momentum,
                                             float *residual, size_t count, float lr, float mu,
                                             pulse_comm *comm, cudaStream_t stream);

PULSE_API pulse_status pulse_cuda_allreduce_list(const pulse_allreduce_tensor *tensors,
                                                 size_t tensor_count, pulse_op op, pulse_comm *comm,
                                                 cudaStream_t stream);
PULSE_API pulse_status pulse_cuda_outer_step_list(const pulse_outer_step_tensor *tensors,
                                                  size_t tensor_count, float lr, float mu,
                                                  pulse_comm *comm, cudaStream_t stream);

/* These two begin a nonblocking round; continue with pulse_round_test, wait, commit or abort. On a
 * transport that allows any thread, neither they nor pulse_round_test wait for `stream`. The stream
 * must last until the round ends, because commit waits for it again, so that work in it may read
 * the frozen buffers. If it is capturing a graph by then, commit gives PULSE_ERROR_STATE, and may
 * be called again. */
PULSE_API pulse_status pulse_cuda_allreduce_begin(const pulse_allreduce_tensor *tensors,
                                                  size_t tensor_count, pulse_op op,
                                                  pulse_comm *comm, pulse_round **round,
                                                  cudaStream_t stream);
PULSE_API pulse_status pulse_cuda_outer_step_begin(const pulse_outer_step_tensor *tensors,
                                                   size_t tensor_count, float lr, float mu,
                                                   pulse_comm *comm, pulse_round **round,
                                                   cudaStream_t stream);

/* Makes a pulse_updater whose shards are in device memory, aligned to a float. It is bound to the
 * GPU of its first call's buffers. Any buffer may instead be in pinned host memory, which
 * suits theta, momentum and residual. Every call of pulseloco_update.h then takes such shards, runs
 * after the work that is already in `stream`, and is complete when it returns. `stream` must
 * outlast the calls, which wait for it with no timeout.
 *
 * Updates stay in host memory, where `threads` decode them. They have the entries and the
 * fingerprint that the host would give, though not always its bytes, and any updater reads them.
 *
 * Device memory comes from `allocator`, unless that is NULL, and is kept for later calls. A CUDA
 * call that fails after writing has begun gives PULSE_ERROR_DEVICE, with a message that says that
 * the buffers are in no known state. */
PULSE_API pulse_status pulse_cuda_updater_create(int threads, const pulse_cuda_allocator *allocator,
                                                 cudaStream_t stream, pulse_updater **updater);

/* Makes a pulse_sync whose tensors are on the current device, aligned to their elements. Every call
 * of pulseloco_sync.h then takes such tensors, runs after the work that is already in `stream`, and
 * is complete when it returns. Patches stay in host memory, and have the same bytes as the host
 * would make.
 *
 * It takes 32 MiB of device memory, from `allocator` unless that is NULL, and 32 MiB of pinned
 * memory. A GPU that fails while a patch is written gives PULSE_ERROR_INCOMPLETE. */
PULSE_API pulse_status pulse_cuda_sync_create(int threads, const pulse_cuda_allocator *allocator,
                                              cudaStream_t stream, pulse_sync **sync);

#ifdef __cplusplus
}
#endif

#endif
