/* The GPU state of a communicator, or of an updater: its stream, its heaps, and the device data of
 * the current round or call. */
#ifndef PL_CUDA_GPU_H
#define PL_CUDA_GPU_H

#include "allreduce/workers.h"
#include "device.h"
#include "heap.h"
#include "transport/link.h"

/* The heaps, which differ in how long their allocations last. */
typedef enum pl_heap_name {
    PL_SCRATCH, /* reset before each part of a stage */
    PL_ROUND,
    PL_PINNED_STAGE,
    PL_PINNED_ROUND,
    /* How much the rest hold depends on timing, so they count as memory in flight. */
    PL_PINNED_STAGING,                  /* the NCCL transport's, for one exchange */
    PL_PINNED_PAYLOAD,                  /* two that stand in for PL_PAYLOAD, if that fails */
    PL_STAGING = PL_PINNED_PAYLOAD + 2, /* as PL_PINNED_STAGING */
    PL_PAYLOAD,                         /* two, which take turns at holding packets that arrive */
    PL_KEPT = PL_PAYLOAD + 2,           /* each has a window's own packets, until it is retired */
    PL_HEAPS = PL_KEPT + PL_KEPT_WINDOWS
} pl_heap_name;

/* A packet that is to be read. */
typedef struct pl_arrival {
    size_t chunk;
    int sender;
    pl_span packet; /* on the device if it came as a device payload, or is this rank's own */
    uint32_t packed_entries; /* its count if it is packed, and the device can unpack it; or 0 */
} pl_arrival;

/* See offload.h. */
typedef struct pl_offload {
    cudaStream_t stream; /* made at its first use */
    bool is_used;        /* some array of this round is in host memory */
    pl_buffer places;    /* for each of the caller's tensors, its `on_host` bits in a byte */
    const pl_gpu_tensor *tables; /* on the device, or NULL if it is not used */
    float *rooms;                /* for each stream, the momentum's, theta's and the residual's */
    size_t room_floats;
} pl_offload;

typedef struct pl_gpu {
    pl_backend base;
    pl_workers *workers; /* NULL in an updater, and while an NCCL communicator is being made */
    pl_source source;    /* its device is -1 until one is opened */
    pl_heap heaps[PL_HEAPS];
    pl_queue queue;
    cudaEvent_t event;
    cudaEvent_t packets_written; /* NCCL's stream waits for this, so that the host need not */
    bool uses_pinned_stage;      /* work in the queue does, so the stage must wait for it */
    bool stuck;                  /* a wait was abandoned, so the GPU may still be using the heaps */
    pl_link *nccl;               /* the communicator's link, if its transfers run on this GPU */

    /* The state of the current round. */
    const pl_round_spec *round;
    bool has_begun; /* from the back end's `begin` to its `end` */
    cudaStream_t callers_stream;
    pl_geometry geometry;
    const pl_gpu_tensor *tensors; /* the host's copies of the geometry's two tables */
    const uint32_t *first_tensors;
    pl_offload offload;
    pl_arithmetic arithmetic;
    const pl_hash_keys *keys;           /* on the device, as are the next three */
    unsigned long long *first_bad;      /* the first element that is out of range */
    uint16_t *sent;                     /* which elements the gate selected, for all slots */
    pl_view *sums;                      /* for each chunk */
    pl_arrival *own;                    /* in host memory: the packets of PL_KEPT_WINDOWS windows */
    size_t kept_until[PL_KEPT_WINDOWS]; /* for each such heap, its window plus 1; or 0 */
    uint64_t selected[PL_KEPT_WINDOWS]; /* the entries of each such window */
    double *squares;                    /* on the device, for each tile */
    pl_mirror square_sums;
    pl_mirror quanta; /* under the dithered rule, for each word */
} pl_gpu;

/* Makes no CUDA call. */
void pl_gpu_init(pl_gpu *gpu, pl_workspace *workspace);
/* Frees the heaps, or leaks them if the GPU is stuck. */
void pl_gpu_release(pl_gpu *gpu);
/* Releases the heaps as pl_gpu_release does, and destroys the stream and the events. */
void pl_gpu_close(pl_gpu *gpu);

/* On first use, loads the kernels and creates the stream on `device`, which must be current. */
bool pl_open_gpu(pl_gpu *gpu, int device);

/* Makes the queue wait for the work that is now in the caller's stream. */
void pl_wait_for_caller(pl_gpu *gpu, pulse_status if_capturing);

/* These allocate from a heap, and give NULL pointers once the queue has failed. The host's side of
 * a mirror lasts for the stage, or with the last of them until the next round. */
void *pl_take_from(pl_gpu *gpu, pl_heap_name heap, size_t size);
pl_mirror pl_take_mirror(pl_gpu *gpu, pl_heap_name heap, size_t size);
pl_mirror pl_take_for_round(pl_gpu *gpu, size_t size);

/* The residual's norm, in three steps: allocate gpu->squares for kernels to write, enqueue their
 * summing, and read the total once the queue has drained. */
void pl_take_squares(pl_gpu *gpu);
void pl_enqueue_squares(pl_gpu *gpu);
double pl_total_squares(const pl_gpu *gpu);

/* True if a wait that began at `start` should be abandoned. A timeout of 0 means none. An interrupt
 * counts only after a grace period, since abandoned work leaks its memory. */
bool pl_out_of_time(double start, int64_t timeout_ms);

/* Waits for the queue, even if it has failed, and returns whether it is healthy. An updater's wait
 * has no deadline and takes no interrupt, since its work writes the caller's buffers. */
bool pl_finish(pl_gpu *gpu);

/* Fills in the XXH3 constants that the kernels hash with. */
void pl_fill_keys(pl_hash_keys *keys);

#endif
