/* Maps a worker's slices onto the chunks of the published tensors.
 *
 * A chunk's deltas can be decoded only against the whole of the old chunk. So where the worker
 * holds only some of a chunk, the rest is kept in host memory, as its *margin*. */
#ifndef PL_SLICE_MAP_H
#define PL_SLICE_MAP_H

#include "sync/patch.h"
#include "sync/segment.h"

typedef struct pl_slice {
    pl_part part; /* owns its name and its shape */
    int ndim;
    size_t sizes[PL_STRIDED_DIMENSIONS];
    size_t offsets[PL_STRIDED_DIMENSIONS];
    size_t whole[PL_STRIDED_DIMENSIONS];
    bool has_offsets;
    bool has_whole;
    pl_strides memory;
    const struct pl_slice *twin; /* the slice that it is tied to, and that writes for both */

    /* Where it lies in the published tensor, once it is mapped. The last stride is 1. */
    pl_strides place;
    uint64_t start;
} pl_slice;

/* A published tensor of which the worker takes something. */
typedef struct pl_mapped_tensor {
    pl_slice *slices;
    size_t slice_count;
    pl_part part; /* as it is published; borrows the first slice's name */
    size_t shape[PL_STRIDED_DIMENSIONS];
    struct pl_mapped_chunk *chunks;
    bool lacks_chunks; /* some chunk has no segment */
} pl_mapped_tensor;

typedef struct pl_mapped_chunk {
    const pl_mapped_tensor *tensor;
    size_t number;
    pl_segment *segments;    /* the largest first */
    const pl_slice **slices; /* one for each segment */
    size_t segment_count;
    /* What the first segment leaves out, end to end. It has no view, and its data is NULL until a
     * commit has filled it. */
    pl_segment margin;
    /* The chunk's share of its tensor's digest: as last committed, and as prepared so far. */
    uint64_t digest;
    uint64_t next_digest;
} pl_mapped_chunk;

typedef struct pl_slice_map {
    pl_slice *slices; /* by name */
    size_t slice_count;
    pl_mapped_tensor *tensors; /* by name */
    size_t tensor_count;

    /* These are NULL until the slices are mapped. */
    pl_mapped_chunk *chunks;
    size_t chunk_count;
    pl_segment *segments;
    const pl_slice **segment_slices;
    size_t segment_count;
} pl_slice_map;

/* Checks and copies a caller's slices. Free the map whether or not this succeeds. It is in
 * slices.c. */
bool pl_accept_slices(pulse_sync *sync, const pulse_slice *slices, size_t count, pl_slice_map *map,
                      pl_error *error);
void pl_free_slices(pl_slice_map *map);

/* Drops dimensions of size 1, except the last if `keeps_last`, and merges those that continue each
 * other. */
pl_strides pl_make_strides(int ndim, const size_t *sizes, const size_t *strides, bool keeps_last);

/* Cuts the slices into segments, for the tensors of `published`. If they do not fit, gives
 * PULSE_ERROR_MISMATCH. */
bool pl_map_slices(pl_slice_map *map, const pl_checkpoint *published, pl_error *error);
/* Frees the segments, their edits and the margins. */
void pl_unmap_slices(pl_slice_map *map);
/* True if the part has the type, count and shape that the tensor was mapped for. */
bool pl_is_mapped_for(const pl_mapped_tensor *tensor, const pl_part *part);
/* Returns NULL if the worker takes nothing of that name. */
pl_mapped_tensor *pl_find_mapped(const pl_slice_map *map, const char *name);

/* Copies between a whole chunk's elements and contiguous copies of one segment and of what that
 * leaves out. Either copy may be NULL. With an `index` past the segments, all is left out. */
void pl_split_chunk(const pl_mapped_chunk *chunk, size_t index, const uint8_t *elements,
                    uint8_t *segment, uint8_t *rest);
/* The reverse, for the first segment and the margin. */
void pl_join_chunk(const pl_mapped_chunk *chunk, const uint8_t *segment, const uint8_t *margin,
                   uint8_t *elements);

#endif
