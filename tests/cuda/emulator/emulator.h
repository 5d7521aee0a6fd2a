/* A stand-in for a GPU, the CUDA runtime and NCCL, for tests only. It is stricter than they are:
 *
 * - Nothing in a stream runs until the host asks after that stream.
 * - Device memory starts as garbage, and the host cannot touch it.
 * - Blocks, warps and lanes run in an order that is drawn from EMULATOR_SEED, each as far as it
 * can.
 * - Nearly every call makes a context on the calling thread's current device.
 * - Memory may be neither allocated nor freed while NCCL waits for another rank.
 * - A send must be grouped, and ends only when a receive of the same size has taken it.
 * - A thread may neither end nor use another communicator between a nonblocking NCCL call and the
 *   next call that uses its communicator, since NCCL 2.23 to 2.26.1 would crash.
 * - A communicator that NCCL_COMM_BLOCKING=1 has made blocking may not send or receive.
 *
 * EMULATOR_FAULT plants a fault: "barrier N" drops the kernels' Nth __syncthreads, and the name of
 * cudaStreamQuery, cudaStreamSynchronize or cudaStreamWaitEvent makes that call do nothing. */
#ifndef EMULATOR_H
#define EMULATOR_H

#include <cuda_runtime_api.h>
#include <stdbool.h>

enum {
    EMULATED_DEVICES = 2
};

/* Accesses to global memory, which is device or managed memory, in bytes and 32-byte sectors.
 * NCCL's own are left out. An atomic operation is a read and a write. */
typedef struct emulator_accesses {
    size_t requested_bytes; /* the sum over all threads' loads and stores */
    /* Distinct sectors in each warp-wide access. Lanes run one by one here, so such an access is
     * taken to be each lane's nth use of one load or store since the warp last met. */
    size_t transactions;
    /* 32 for each distinct sector that a block reads, and for each that it writes: what would move
     * if each block had a perfect cache of its own. Copies and memsets add their sectors too. */
    size_t traffic_bytes;
} emulator_accesses;

/* For this process, so far. */
typedef struct emulator_counts {
    size_t allocations; /* device and pinned */
    size_t live_bytes;
    size_t launches; /* of kernels, without NCCL's */
    size_t nccl_groups;
    /* Calls that found kernels, copies, memsets or NCCL work unfinished, and returned with them
     * finished. So a polling loop is one wait, and a query of an idle stream is none. */
    size_t host_waits;
    /* Over PCIe: copies between the host and a device, NCCL's transfers of pinned memory, and,
     * while accesses are counted, the distinct bytes of each warp-wide access to pinned memory. */
    size_t bus_bytes;
    size_t sent_bytes; /* through NCCL */
    emulator_accesses global;
} emulator_counts;

emulator_counts emulator_count(void);

/* One kernel's share of the counts. */
typedef struct emulator_kernel_counts {
    const char *name;
    size_t launches;
    size_t blocks;
    size_t bus_bytes;
    emulator_accesses global;
} emulator_kernel_counts;

/* `kernel` is a pl_kernel. */
emulator_kernel_counts emulator_count_kernel(unsigned kernel);

/* Accesses are counted only for work that is enqueued while this is on, which makes kernels slower.
 * Returns false if they cannot be counted, since the compiler was not GCC. */
bool emulator_count_accesses(bool on);

/* A bit for each device on which this process has a context. */
unsigned emulator_contexts(void);

/* After `spared` calls of a function, the next `times` give `code`. "" is any CUDA function that
 * starts something. Returns how many failures the last such order still had to give. */
int emulator_fail(const char *function, int spared, int times, int code);

/* While a stream is stalled, nothing in it runs. */
void emulator_stall(cudaStream_t stream, bool stalled);

/* While this is set, ncclCommDestroy does not return. */
void emulator_hang_in_destroy(bool hangs);

/* Flips a bit in the next message of at least this size that NCCL sends. */
void emulator_damage(size_t min_size);

#endif
