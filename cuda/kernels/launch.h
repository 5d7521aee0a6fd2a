/* The constants and argument structs that the host and the kernels share.
 *
 * A warp works on a *warp tile* of 512 elements, as four rows of 128 in which each lane has four
 * neighbours. A block works on a *tile* of eight warp tiles. A launch covers a list of chunks, or
 * of items that each name a chunk, with `tiles` blocks for each. Kernels pass a warp tile's
 * selected entries to each other through a *slot* of scratch, numbered block * 8 + warp. A *word*
 * is 64 elements. */
#ifndef PL_CUDA_LAUNCH_H
#define PL_CUDA_LAUNCH_H

#include <stdint.h>

#include "codec/packing_fit.h"
#include "codec/plain.h"
#include "kernels/exponent_bucket.h"
#include "kernels/strides.h"
#include "kernels/sync_launch.h"

enum {
    PL_LANES = 32,
    PL_ROWS = 4,
    PL_ROW = 4 * PL_LANES,
    PL_HELD = 4 * PL_ROWS, /* elements of one lane */
    PL_WARP_TILE = PL_ROWS * PL_ROW,
    PL_WARPS = 8,
    PL_THREADS = PL_WARPS * PL_LANES,
    PL_TILE = PL_WARPS * PL_WARP_TILE,
    PL_CHUNK_WARP_TILES = 128,
    PL_LIMITS = 3,
    /* A packed packet must fit a block's shared memory. That is enough for a fifth of a chunk's
     * elements under the gate, and beyond that a plain packet is little larger. */
    PL_MOST_PACKED_BYTES = 36 << 10
};

/* These two enums number the arrays and the forms of a round as the host does. */
enum {
    PL_GPU_INPUT,
    PL_GPU_OUTPUT,
    PL_GPU_THETA,
    PL_GPU_RESIDUAL,
    PL_GPU_ARRAYS
};

enum {
    PL_GPU_LOSSLESS,
    PL_GPU_GATED,
    PL_GPU_STEP
};

/* An entry of the tensor table. The table omits empty tensors, and ends with an entry without
 * arrays that stands for the padding. */
typedef struct pl_gpu_tensor {
    float *arrays[PL_GPU_ARRAYS];
    uint64_t first;
    uint64_t end;
    uint64_t on_host; /* a bit for each array that is in pinned host memory */
} pl_gpu_tensor;

/* XXH3's constants, as its long form uses them. */
typedef struct pl_hash_keys {
    uint64_t stripes[24]; /* stripe n uses eight from n on, and the scrambler the last eight */
    uint64_t last_stripe[8];
    uint64_t merge[8];
    uint64_t start[8];
} pl_hash_keys;

/* A validated packet, indexed so that any warp can find its own entries. */
typedef struct pl_view {
    const uint8_t *positions;
    const float *values;
    uint32_t kind;
    uint32_t starts[PL_CHUNK_WARP_TILES + 1]; /* entries before each warp tile */
} pl_view;

typedef enum pl_packet_status {
    PL_VALID_PACKET,
    PL_BAD_HEAD,
    PL_BAD_SIZE,
    PL_BAD_INDEX,
    PL_BAD_COUNT
} pl_packet_status;

/* One packet's inputs and results in a launch. The host zeroes the results first. */
typedef struct pl_item {
    uint64_t chunk;
    uint8_t *packet;
    uint32_t size;
    uint32_t count;
    uint32_t source; /* the position, in an earlier launch, of the slots that hold its entries */
    uint8_t head[PL_HEAD_BOUND];

    /* The next six fields are for the modelled codec. `values`, `weights` and `ordinals` have an
     * element for each entry. */
    float *values;
    float *weights;
    uint16_t *ordinals;
    uint8_t *sample; /* a distance exponent for each row */
    uint8_t limits[PL_LIMITS];
    uint32_t ends[PL_LIMITS + 1]; /* where each subset ends in `ordinals` */

    unsigned long long *digest;

    uint32_t found;              /* how many elements the ordinals matched */
    uint32_t members[PL_LIMITS]; /* how many elements each class has */
} pl_item;

/* A packet to decode. It ends at a multiple of 16 bytes. */
typedef struct pl_packet_ref {
    const uint8_t *data;
    uint32_t size;
    /* Where its entries go if it is packed. The next one's tells their count, or 0 if it is not. */
    uint32_t first_entry;
} pl_packet_ref;

/* The packet that is chosen for a chunk. */
typedef struct pl_packet_size {
    uint32_t count;
    uint32_t size : 31;
    uint32_t is_packed : 1;
} pl_packet_size;

/* What a launch tells the host of all its chunks together. */
typedef struct pl_totals {
    unsigned long long fingerprint;
    unsigned long long other;         /* as in pl_tally */
    unsigned long long first_invalid; /* its index << 8 | its pl_packet_status, or all ones */
} pl_totals;

/* What a tile tells measure_kernel. */
typedef struct pl_tally {
    uint64_t hash;
    uint32_t count;
    /* add_up_kernel: entries that any rank sent. The kernels that select: warps that saw a value
     * out of range. */
    uint32_t other;
} pl_tally;

/* Where a round's elements lie, and how they are cut into chunks. */
typedef struct pl_geometry {
    const pl_gpu_tensor *tensors;
    const uint32_t *first_tensors; /* the tensor of each chunk's first element, and one more */
    /* The first `longer` chunks have `words` + 1 words, and chunk `last` has `last_words`. */
    uint64_t words;
    uint64_t longer;
    uint64_t last;
    uint32_t last_words;
    uint32_t tiles; /* in each chunk */
} pl_geometry;

typedef struct pl_arithmetic {
    uint32_t form;
    uint32_t unit; /* the last mantissa bit that is sent */
    float gate_scale;
    float divisor;
    float lr;
    float mu;
    uint32_t adds_own; /* the sums lack this rank's own entries */
    uint32_t is_lean;  /* the step has no residual */
    /* The rest are for the dithered rule. */
    uint32_t dither; /* a pl_dither_code */
    uint32_t first_counter;
    uint8_t *quanta; /* for each word of the round; dither_kernel writes them */
} pl_arithmetic;

/* The selected entries of every warp tile in a launch. Each field's comment gives its length per
 * slot. */
typedef struct pl_slots {
    uint16_t *bits;   /* PL_LANES, where bit 4 * row + k is a lane's element */
    uint16_t *counts; /* one */
    float *values;    /* PL_WARP_TILE, packed */
} pl_slots;

/* Each kernel takes one of the structs below. All pointers are to device memory. */

typedef struct pl_gate_args {
    pl_geometry geometry;
    pl_arithmetic arithmetic;
    const pl_hash_keys *keys;
    uint64_t first_chunk;
    pl_slots selected;
    pl_tally *tallies;             /* for each block */
    unsigned long long *first_bad; /* the first element that is out of range */
    /* The rest are for an updater's select. */
    double *squares; /* of the new residual, for each block */
    uint32_t writes; /* 0 in a dry run */
} pl_gate_args;

typedef struct pl_check_args {
    pl_geometry geometry;
    unsigned long long *first_bad; /* NULL makes add_residual_kernel write, instead of check */
} pl_check_args;

/* One update's entries in one chunk. A step's last list also has the step's settings, and a step
 * with no entries in a chunk has an empty list there. */
typedef struct pl_step_list {
    const float *values; /* followed by their places in the chunk, which are uint16_t and rise */
    uint32_t count;
    float scale;
    uint16_t is_own;
    uint16_t ends_step;
    float divisor;
    float lr;
    float mu;
} pl_step_list;

/* Each chunk must lie within one tensor, here, in add_residual_kernel and in digest_theta_kernel.
 */
typedef struct pl_step_args {
    pl_geometry geometry;
    uint64_t first_chunk;
    const uint32_t *first_lists; /* for each chunk of the launch, and one more */
    const pl_step_list *lists;
    float progress_scale; /* rebase_kernel's */
} pl_step_args;

/* Where a shard lies in its whole tensor, and its digest. */
typedef struct pl_shard_digest {
    pl_strides place;
    uint64_t first; /* its first element's index there */
    unsigned long long sum;
} pl_shard_digest;

typedef struct pl_digest_theta_args {
    pl_geometry geometry;
    uint64_t first_chunk;
    pl_shard_digest *digests; /* for each entry of the tensor table */
} pl_digest_theta_args;

typedef struct pl_add_up_args {
    pl_geometry geometry;
    uint64_t first_chunk;
    uint32_t ranks;
    const pl_view *views; /* for each chunk and rank */
    pl_slots sums;
    pl_tally *tallies; /* for each block */
} pl_add_up_args;

typedef struct pl_encode_args {
    pl_geometry geometry;
    uint64_t first_chunk;
    pl_slots slots;
    const pl_tally *tallies;
    const pl_hash_keys *keys; /* NULL if the tallies have no hashes */
    pl_totals *totals;
    pl_packet_size *sizes; /* for each chunk */
    pl_packing *packings;  /* likewise, or NULL for plain packets only */
    /* For encode_kernel: where in `packets` each chunk's padded packet starts. */
    const uint32_t *offsets;
    uint8_t *packets;
} pl_encode_args;

typedef struct pl_decode_args {
    pl_geometry geometry;
    uint64_t first_chunk;
    uint32_t senders; /* views for each chunk */
    uint32_t first_skipped;
    uint32_t skipped;             /* views that have no packet */
    const pl_packet_ref *packets; /* and one more */
    pl_view *views;
    uint16_t *indices;
    float *values;
    pl_totals *totals;
} pl_decode_args;

typedef struct pl_union_args {
    pl_geometry geometry;
    uint64_t first_chunk;
    const uint16_t *sent; /* the gate's bits, from the first chunk on */
    const pl_view *views; /* the peer's */
    pl_totals *totals;
} pl_union_args;

typedef struct pl_sum_args {
    const double *terms;
    uint64_t count;
    double *sums; /* for each block */
} pl_sum_args;

typedef struct pl_commit_args {
    pl_geometry geometry;
    pl_arithmetic arithmetic;
    uint64_t first_chunk;
    const uint16_t *sent; /* the gate's bits, from the first chunk on */
    const pl_view *sums;  /* for each chunk of the round */
    double *squares;      /* for each block */
} pl_commit_args;

typedef struct pl_packet_args {
    pl_geometry geometry;
    pl_item *items;
    pl_slots slots; /* the slots that each item's `source` refers to */
} pl_packet_args;

typedef struct pl_model_args {
    pl_geometry geometry;
    pl_item *items;
    pl_slots slots;
    uint16_t *members; /* PL_LIMITS for each slot */
    uint32_t *sets;    /* for each item and subset, a bit for each element */
} pl_model_args;

typedef struct pl_digest_args {
    uint32_t tiles; /* for each item */
    const pl_hash_keys *keys;
    const pl_item *items;
} pl_digest_args;

typedef struct pl_sample_args {
    uint32_t tiles; /* blocks for each tensor */
    const pl_gpu_tensor *tensors;
    unsigned long long *fingerprint;
} pl_sample_args;

/* Each kernel's number, function and argument. */
#define PL_FOR_KERNELS(X)                                                                          \
    X(PL_GATE_KERNEL, gate_kernel, pl_gate_args)                                                   \
    X(PL_ADD_UP_KERNEL, add_up_kernel, pl_add_up_args)                                             \
    X(PL_COMMIT_KERNEL, commit_kernel, pl_commit_args)                                             \
    X(PL_DITHER_KERNEL, dither_kernel, pl_gate_args)                                               \
    X(PL_DITHER_COMMIT_KERNEL, dither_commit_kernel, pl_commit_args)                               \
    X(PL_LEAN_DITHER_KERNEL, lean_dither_kernel, pl_gate_args)                                     \
    X(PL_LEAN_DITHER_COMMIT_KERNEL, lean_dither_commit_kernel, pl_commit_args)                     \
    X(PL_PACK_KERNEL, pack_kernel, pl_packet_args)                                                 \
    X(PL_MEASURE_KERNEL, measure_kernel, pl_encode_args)                                           \
    X(PL_ENCODE_KERNEL, encode_kernel, pl_encode_args)                                             \
    X(PL_DECODE_KERNEL, decode_kernel, pl_decode_args)                                             \
    X(PL_UNION_KERNEL, union_kernel, pl_union_args)                                                \
    X(PL_SQUARES_KERNEL, squares_kernel, pl_sum_args)                                              \
    X(PL_DIGEST_KERNEL, digest_kernel, pl_digest_args)                                             \
    X(PL_SAMPLE_KERNEL, sample_kernel, pl_sample_args)                                             \
    X(PL_GATHER_KERNEL, gather_kernel, pl_model_args)                                              \
    X(PL_CENSUS_KERNEL, census_kernel, pl_model_args)                                              \
    X(PL_NUMBER_KERNEL, number_kernel, pl_model_args)                                              \
    X(PL_SCATTER_KERNEL, scatter_kernel, pl_model_args)                                            \
    X(PL_RESOLVE_KERNEL, resolve_kernel, pl_model_args)                                            \
    X(PL_CHECK_LOCAL_KERNEL, check_local_kernel, pl_check_args)                                    \
    X(PL_SELECT_KERNEL, select_kernel, pl_gate_args)                                               \
    X(PL_DITHER_SELECT_KERNEL, dither_select_kernel, pl_gate_args)                                 \
    X(PL_STEP_KERNEL, step_kernel, pl_step_args)                                                   \
    X(PL_REBASE_KERNEL, rebase_kernel, pl_step_args)                                               \
    X(PL_ADD_RESIDUAL_KERNEL, add_residual_kernel, pl_check_args)                                  \
    X(PL_DIGEST_THETA_KERNEL, digest_theta_kernel, pl_digest_theta_args)                           \
    PL_FOR_SYNC_KERNELS(X)

#define PL_KERNEL_NUMBER(number, function, args) number,
typedef enum pl_kernel {
    PL_FOR_KERNELS(PL_KERNEL_NUMBER) PL_KERNEL_COUNT
} pl_kernel;

#ifdef __cplusplus
extern "C" {
#endif

/* Returns the function to pass to cudaLaunchKernel. Launch it with blocks of PL_THREADS threads. */
const void *pl_kernel_function(pl_kernel kernel);

#ifdef __cplusplus
}
#endif

#endif
