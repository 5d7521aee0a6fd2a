/* The interface between a round's pipeline and the work on its elements, which a back end does in
 * host memory (host_backend.c) or on a GPU.
 *
 * Packets are decoded as they arrive, and only masks and sums are kept. So what is held does not
 * grow with the number of ranks, and commit has nothing left that could fail. */
#ifndef PL_BACKEND_H
#define PL_BACKEND_H

#include "allreduce/call.h"
#include "allreduce/plan.h"
#include "codec/codec.h"

enum {
    PL_KEPT_WINDOWS = 64, /* the most that are selected and not yet added up, or not yet sent */
    /* Theta is hashed in blocks of this many words. Such a block is still in a core's L1 cache
     * after the gate has read it, and fits in the registers of one GPU thread block. */
    PL_BLOCK_WORDS = 64
};

/* What a round is to compute. Back ends only read it. */
typedef struct pl_round_spec {
    const pl_kernels *kernels;
    int64_t timeout_ms;
    pl_tensors tensors;
    pl_rule rule;

    /* These are set before the back end's `begin`. */
    pl_plan plan;
    bool packets_on_device; /* packets stay in device memory, and are sent from there */
} pl_round_spec;

/* A stage is the work that is done at one go, on up to three windows. A window number that is out
 * of range means that there is no work of that kind. Each kind of work goes through the windows in
 * order, and a window is selected in an earlier stage than it is added up. */
typedef struct pl_stage {
    size_t select;  /* gate this window, and encode its entries */
    size_t add_up;  /* add up this rank's shard of this window; an owner encodes the sums */
    size_t collect; /* decode the other owners' sums of this window */
    size_t retired; /* this rank's packets of all earlier windows are needed no more */
    /* A pl_coding for the packets that are made, or a number between two for a mixture. */
    double effort;
} pl_stage;

/* Returns the coding for a chunk's packet. The golden ratio spreads a mixture evenly over any run
 * of chunks. */
static inline pl_coding pl_coding_of(double effort, size_t chunk) {
    return (pl_coding)(effort + 0x1p-32 * (uint32_t)(chunk * 0x9E3779B9U));
}

/* The inputs and outputs of a stage. Each array starts at the first chunk of its window or
 * shard. */
typedef struct pl_packets {
    pl_span *entries_in;     /* to add up: each chunk of the shard has one for each rank */
    pl_span *sums_in;        /* to collect: one for each chunk of the window */
    pl_span *entries_out;    /* selected: one for each chunk of the window */
    pl_span *sums_out;       /* added up: one for each chunk of the shard */
    uint32_t *packed_counts; /* see pl_packed_count */
    uint64_t fingerprint;    /* of theta in the window selected */
    uint64_t selected;       /* entries in the window selected */
    uint64_t in_union;       /* entries that any rank has in the shard added up */
} pl_packets;

/* The host cannot look into a packet that stays on the device, and must still make room for it to
 * be unpacked. So each packet of the four lists comes with its entries if it is packed, and else 0.
 */
static inline uint32_t *pl_packed_count(const pl_packets *packets, const pl_span *packet) {
    return packets->packed_counts + (packet - packets->entries_out);
}

typedef enum pl_phase {
    PL_SELECT,
    PL_ENCODE, /* plus the pl_coding */
    PL_DECODE = PL_ENCODE + PL_CODINGS,
    PL_TRANSPORT,
    PL_PHASES
} pl_phase;

/* A back end's function table, which is the first member of its own struct. A round calls the
 * functions from `accept` to `commit` in order, perhaps on different threads. Only commit writes
 * the caller's buffers, and nothing is still reading them when any of these functions returns. */
typedef struct pl_backend {
    const char *name; /* NULL for the host back end */

    /* Runs on the caller's thread. Checks that the buffers are in the right kind of memory, and
     * records the stream. `round` stays valid until the next accept. */
    bool (*accept)(struct pl_backend *self, const pl_round_spec *round, void *stream,
                   pl_error *error);
    /* Called only in an outer step. Gives the fingerprint of kernels/sampling.h. */
    bool (*sample_momentum)(struct pl_backend *self, uint64_t *fingerprint, pl_error *error);
    bool (*begin)(struct pl_backend *self, pl_error *error);
    /* Runs one stage, and adds the time taken to `seconds`, which is indexed by pl_phase. */
    bool (*run)(struct pl_backend *self, pl_stage stage, pl_packets *packets, double *seconds,
                pl_error *error);
    /* Called when communication has ended, however it did. NULL if there is nothing to do. */
    void (*end)(struct pl_backend *self);
    /* Writes the results, and gives the sum of the new residual's squares. Only a device back end
     * can fail here. After PULSE_ERROR_STATE commit may be retried; any other error is fatal. */
    bool (*commit)(struct pl_backend *self, double *squares, pl_error *error);

    /* Fails if a buffer that was passed to a host call is in device memory. NULL in the host back
     * end. */
    bool (*refuse_own_memory)(struct pl_backend *self, const pl_tensors *tensors, pl_error *error);
    /* Frees the memory that rounds reuse. */
    void (*release)(struct pl_backend *self);
    void (*destroy)(struct pl_backend *self);
} pl_backend;

#endif
