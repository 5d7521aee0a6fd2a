/* Describes a checkpoint, the base or result of a patch: tensors, and perhaps the files that hold
 * them.
 *
 * A *part* is a tensor, or a stretch of a file that is no tensor, such as a header. A file is its
 * parts end to end, so nothing here knows any file format. */
#ifndef PL_CHECKPOINT_H
#define PL_CHECKPOINT_H

#include "kernels/kernels.h"
#include "pulseloco_sync.h"
#include "sync/store.h"

enum {
    PL_NO_TENSOR = 0, /* the dtype of a part that is not a tensor */
    PL_LAST_DTYPE = PULSE_BOOL,
    PL_CHUNK_BYTES = 1 << 20, /* the unit of encoding */
    PL_BLOCK_BYTES = 1 << 14, /* the unit of hashing */
    /* A short block is padded with zeros to a multiple of this many bytes. */
    PL_PADDING = 512,
    PL_MOST_DIMENSIONS = 64
};

/* What the bytes of a U8 tensor stand for. A label takes no part in digests or in matching, so such
 * a tensor is the same whether or not its writer knew the type. */
typedef enum pl_type_label {
    PL_NO_LABEL,
    PL_F8_E8M0,
    PL_F8_E4M3FNUZ,
    PL_F8_E5M2FNUZ,
    PL_F4,  /* two elements in each byte of the last dimension */
    PL_C64, /* the shape has one more dimension, for an element's 8 bytes */
    PL_LAST_LABEL = PL_C64,
    /* The Python package gives a label as the dtype PULSE_U8 | label << PL_LABEL_SHIFT. */
    PL_LABEL_SHIFT = 16
} pl_type_label;

typedef enum pl_record_coding {
    PL_SAME,
    PL_DELTAS,
    PL_RAW
} pl_record_coding;

/* Where and how a patch stores one chunk. */
typedef struct pl_record {
    uint64_t offset;
    uint64_t check;
    /* What the chunk adds to its part's digest, less what the base's chunk adds to the base's. It
     * is valid if pl_has_chunk_digests. */
    uint64_t digest_change;
    uint32_t size;
    uint32_t changed;
    pl_record_coding coding;
} pl_record;

typedef struct pl_part {
    const char *name;
    unsigned dtype;
    pl_type_label label;
    size_t count;
    int ndim; /* -1 for no shape */
    const size_t *shape;
    uint64_t digest; /* valid once its checkpoint's has_digests is set */

    /* Set for a part in memory. */
    uint8_t *data;
    bool is_master; /* `data` is FP32, and is cast to BF16 as it is read */
    /* Set for a part in a file. */
    const pl_store *file;
    uint64_t offset;
    /* Set for a part in a patch. If has_base is set, the part can be read only once `base` is. */
    const pulse_patch *patch;
    const pl_record *records;
    bool has_base;
    uint64_t base_digest;
    const struct pl_part *base;
} pl_part;

enum {
    PL_IS_FOLDER = 1,
    PL_IS_EXECUTABLE = 2
};

typedef struct pl_file {
    const char *path; /* below the checkpoint's folder; "" is the checkpoint itself */
    unsigned flags;
    size_t parts; /* how many; they follow the previous file's in the checkpoint's `parts` */
} pl_file;

typedef struct pl_checkpoint {
    pl_part *parts;
    size_t count;
    pl_file *files; /* none for tensors in memory */
    size_t file_count;
    pl_part **by_name;
    bool has_digests;
    bool tensors_only;        /* lookups ignore the parts that are not tensors */
    const char **paths;       /* the files' paths, sorted */
    uint64_t unlisted_digest; /* what tensors that are not among `parts` add to the digest */
} pl_checkpoint;

pl_layout pl_layout_of(unsigned dtype);
/* Returns the type's name as safetensors spells it. */
const char *pl_dtype_name(unsigned dtype);
/* The same for a tensor, going by its label if it has one. */
const char *pl_type_name(const pl_part *part);

static inline uint64_t pl_part_bytes(const pl_part *part) {
    return (uint64_t)part->count * pl_layout_of(part->dtype).width;
}

static inline size_t pl_chunk_count(const pl_part *part) {
    return pl_ceil_div(pl_part_bytes(part), PL_CHUNK_BYTES);
}

static inline size_t pl_chunk_bytes(const pl_part *part, size_t chunk) {
    return PL_MIN(pl_part_bytes(part) - chunk * PL_CHUNK_BYTES, PL_CHUNK_BYTES);
}

static inline size_t pl_padded(size_t size) {
    return pl_ceil_div(size, PL_PADDING) * PL_PADDING;
}

bool pl_shape_fits(const size_t *shape, int ndim, size_t count);
/* True if the part has no label, or has a type and a shape that its label allows. */
bool pl_label_fits(const pl_part *part);

/* Makes a part of a caller's tensor, borrowing its name and shape. Error messages call the tensor
 * `label`[`index`]. */
bool pl_part_from(const pulse_tensor *tensor, const char *label, size_t index, pl_part *part,
                  pl_error *error);

/* Validates a caller's tensor list and makes a checkpoint of it, borrowing its names and shapes.
 * Error messages call the list `label`. */
bool pl_checkpoint_from(const pulse_tensor *tensors, size_t count, const char *label,
                        pl_checkpoint *checkpoint, pl_error *error);

/* Builds the sorted arrays that lookups by name need. Fails with `status` if two parts have the
 * same name. */
bool pl_sort_parts(pl_checkpoint *checkpoint, pulse_status status, pl_error *error);
/* Frees the checkpoint's arrays, but not the names, shapes or data that they point to. */
void pl_checkpoint_free(pl_checkpoint *checkpoint);

/* Finds the part with the same name as `part`, or returns NULL. A tensor matches only a tensor, and
 * a non-tensor only a non-tensor. */
pl_part *pl_find_namesake(const pl_checkpoint *checkpoint, const pl_part *part);
/* Finds the part with the same name, type and count as `part`, or returns NULL. */
pl_part *pl_find_match(const pl_checkpoint *checkpoint, const pl_part *part);

/* True if the shapes are equal, or if either part has none. A tensor of an unknown type is read as
 * bytes, and so has none. */
bool pl_has_shape_of(const pl_part *part, const pl_part *other);
/* These give PULSE_ERROR_MISMATCH for what matching by type and count misses: another label, and
 * for the last two another shape, in which the published elements would land in the wrong places.
 */
bool pl_check_label(const pl_part *published, const pl_part *own, pl_error *error);
bool pl_check_shape(const pl_part *published, const pl_part *own, pl_error *error);
bool pl_check_shapes(const pl_checkpoint *published, const pl_checkpoint *own, pl_error *error);
bool pl_has_file(const pl_checkpoint *checkpoint, const char *path);
size_t pl_tensor_count(const pl_checkpoint *checkpoint);
/* Combines the tensors' digests, ignoring the other parts. */
uint64_t pl_weights_digest(const pl_checkpoint *checkpoint);
/* True if `own` has the same weights as `wanted`. If `own` has files, the shapes must match too,
 * and if both have files, so must those. */
bool pl_holds(const pl_checkpoint *own, const pl_checkpoint *wanted);

/* A part's name for error messages, such as: tensor "a.weight", or file "config.json". */
typedef struct pl_title {
    char text[128];
} pl_title;

pl_title pl_title_of(const pl_part *part);

#endif
