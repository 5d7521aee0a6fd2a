/* PULSESync: lossless patches that bring a copy of a model's weights up to date, bit for bit.
 *
 * Weights. A set of named tensors, in any order. Bits are compared, not values, so -0 and a NaN's
 * payload are changes. The caller owns every buffer, and nothing may write one during a call.
 *
 * All or nothing. Before it writes, a call checks the patch, the weights that it is given, and the
 * weights that it would leave, by 64-bit digests. Those detect damage; they do not authenticate.
 *
 * Threads. One thread at a time may use a pulse_sync. A pulse_patch may be shared. Errors are
 * reported as in pulseloco.h. */
#ifndef PULSELOCO_SYNC_H
#define PULSELOCO_SYNC_H

#include "pulseloco.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Weights --------------------------------------------------------------------------------- */

/* The values are fixed. Give any other type as an integer type of its size, or as bytes. */
typedef enum pulse_dtype {
    PULSE_BF16 = 1,
    PULSE_F16 = 2,
    PULSE_F32 = 3,
    PULSE_F64 = 4,
    PULSE_F8_E4M3 = 5,
    PULSE_F8_E5M2 = 6,
    PULSE_I8 = 7,
    PULSE_U8 = 8,
    PULSE_I16 = 9,
    PULSE_U16 = 10,
    PULSE_I32 = 11,
    PULSE_U32 = 12,
    PULSE_I64 = 13,
    PULSE_U64 = 14,
    PULSE_BOOL = 15,
    /* FP32 masters that stand for their BF16 cast: to nearest, ties to even, and any NaN to 0x7FC0.
     * They are cast as they are read, and cannot be written. */
    PULSE_F32_AS_BF16 = 256
} pulse_dtype;

/* A named tensor. Its data is contiguous, and may have any alignment. Tied weights may be listed
 * under each of their names. */
typedef struct pulse_tensor {
    const char *name; /* unique in its list */
    void *data;       /* ignored if count is 0 */
    size_t count;     /* elements */
    pulse_dtype dtype;
    /* The shape is optional. If a buffer and its published tensor both have one, they must be
     * equal. */
    int ndim;
    const size_t *shape; /* NULL for none; a scalar has ndim 0 and any other pointer */
} pulse_tensor;

/* Holds the threads and scratch memory that calls reuse. pulse_cuda_sync_create makes one for
 * device memory. */
typedef struct pulse_sync pulse_sync;

/* If `threads` is 0, it uses as many as this process has cores, up to 8. PULSELOCO_ISA is read
 * here. On failure *sync is NULL. */
PULSE_API pulse_status pulse_sync_create(int threads, pulse_sync **sync);
PULSE_API void pulse_sync_destroy(pulse_sync *sync);

/* Hashes the tensors' names, types, counts and bits. Their order in the list does not matter. */
PULSE_API pulse_status pulse_sync_digest(pulse_sync *sync, const pulse_tensor *tensors,
                                         size_t count, uint64_t *digest);

/* ---- Patches --------------------------------------------------------------------------------- */

typedef struct pulse_patch pulse_patch;

/* Makes the patch from `base` to `next`, and writes neither. Tensors pair up by name, type and
 * count; the others are added or removed. With base NULL the patch is an *anchor*, which holds all
 * weights and needs no base. The step numbers are only recorded. On failure *patch is NULL.
 *
 * A trainer gives its masters as `next` and a BF16 snapshot as `base`, sends the patch, and only
 * then applies it to the snapshot. */
PULSE_API pulse_status pulse_sync_diff(pulse_sync *sync, const pulse_tensor *base,
                                       size_t base_count, const pulse_tensor *next,
                                       size_t next_count, uint64_t base_step, uint64_t step,
                                       pulse_patch **patch);

/* Applies a patch in place, turning its base into its result. `tensors` must list every tensor of
 * the result, so a tensor that the patch adds needs a buffer. It may also list tensors that the
 * patch removes, which are left alone.
 *
 * These errors leave the tensors unchanged: PULSE_ERROR_WRONG_BASE, PULSE_ERROR_REPEATED,
 * PULSE_ERROR_CORRUPT, and PULSE_ERROR_MISMATCH for a name, type, count or shape that does not fit.
 * Besides its threads' scratch, the call allocates at most a 16th of the weights' size. */
PULSE_API pulse_status pulse_sync_apply(pulse_sync *sync, const pulse_patch *patch,
                                        const pulse_tensor *tensors, size_t count);

/* Receives some of the changes to tensors[tensor]: rising flat indices, and the new values in its
 * type. Both are in host memory, and last only for the call. It runs on the caller's thread, may
 * write these changes into the tensor, and returns 0 to go on. */
typedef int (*pulse_changes_fn)(void *context, size_t tensor, const int64_t *indices,
                                const void *values, size_t count);

/* Makes the same checks as pulse_sync_apply, but then passes the changes to `visit` instead of
 * writing them. A tensor's changes come together and in order, and those of tied weights come under
 * the first of their names in the list. Where the patch stores raw values rather than deltas, every
 * element counts as changed. If `visit` returns non-zero, the call gives PULSE_ERROR_ABORTED. */
PULSE_API pulse_status pulse_sync_walk(pulse_sync *sync, const pulse_patch *patch,
                                       const pulse_tensor *tensors, size_t count,
                                       pulse_changes_fn visit, void *context);

/* Returns the patch's serialised bytes, which every later version will read. They last as long as
 * the patch. */
PULSE_API const void *pulse_patch_bytes(const pulse_patch *patch, size_t *size);

/* These two calls check every byte. They give PULSE_ERROR_CORRUPT for damage or truncation, or
 * PULSE_ERROR_MISMATCH for a newer format. pulse_patch_from_bytes does not copy, so the bytes must
 * outlast the patch. On failure *patch is NULL. */
PULSE_API pulse_status pulse_patch_from_bytes(const void *bytes, size_t size, pulse_patch **patch);
PULSE_API pulse_status pulse_patch_load(const char *path, pulse_patch **patch);

/* Writes the patch to `path`, atomically replacing any file there. The file is on the disk when
 * this returns. */
PULSE_API pulse_status pulse_patch_save(const pulse_patch *patch, const char *path);

/* NULL is ignored. */
PULSE_API void pulse_patch_destroy(pulse_patch *patch);

/* Start from PULSE_PATCH_INFO_INIT. */
typedef struct pulse_patch_info {
    size_t size; /* set by PULSE_PATCH_INFO_INIT */
    uint64_t bytes;
    uint64_t base_step;
    uint64_t step;
    uint64_t base_digest; /* as pulse_sync_digest gives them; 0 in an anchor */
    uint64_t digest;
    uint64_t tensors; /* how many tensors and elements the result has */
    uint64_t elements;
    uint64_t changed; /* changed elements, counting all those of an added tensor */
    int is_anchor;
    int format_version;
} pulse_patch_info;

#define PULSE_PATCH_INFO_INIT                                                                      \
    { sizeof(pulse_patch_info), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0 }

PULSE_API pulse_status pulse_patch_get_info(const pulse_patch *patch, pulse_patch_info *info);

/* Describes one of the result's tensors, with data NULL. Its name and shape last as long as the
 * patch. `changed` may be NULL. */
PULSE_API pulse_status pulse_patch_get_tensor(const pulse_patch *patch, size_t index,
                                              pulse_tensor *tensor, uint64_t *changed);

/* ---- Broadcasts and chains ------------------------------------------------------------------- */

/* Stands for the next step when publishing, the latest when pulling, and an unknown step in a
 * report. */
#define PULSE_ANY_STEP UINT64_MAX

/* What a call did. Start from PULSE_SYNC_REPORT_INIT. A call may be given NULL instead. */
typedef struct pulse_sync_report {
    size_t size;      /* set by PULSE_SYNC_REPORT_INIT */
    uint64_t step;    /* the step that the weights are now at */
    uint64_t patches; /* how many patches and anchors were made, or applied */
    uint64_t anchors;
    uint64_t bytes; /* the total size of those patches and anchors */
} pulse_sync_report;

#define PULSE_SYNC_REPORT_INIT                                                                     \
    { sizeof(pulse_sync_report), PULSE_ANY_STEP, 0, 0, 0 }

/* Collective, between rounds. Leaves every rank with the root's weights. The root gives its new
 * weights and the patch that led to them, or NULL for none. Other ranks give their buffers, and
 * their `patch` is ignored. A rank that lacks the patch's base gets an anchor instead, which it and
 * the root each hold in host memory meanwhile.
 *
 * Receivers forward their shares of the patch to each other, so the root sends each byte once. A
 * failure on any rank is returned by all, with nothing written, as in a round. */
PULSE_API pulse_status pulse_sync_broadcast(pulse_sync *sync, const pulse_patch *patch,
                                            const pulse_tensor *tensors, size_t count, int root,
                                            pulse_comm *comm, pulse_sync_report *report);

/* Start from PULSE_CHAIN_CONFIG_INIT. */
typedef struct pulse_chain_config {
    size_t size;           /* set by PULSE_CHAIN_CONFIG_INIT */
    uint64_t anchor_every; /* entries from one anchor to the next; at least 1 */
    uint64_t keep;         /* if not 0, publishing also prunes to this many steps */
} pulse_chain_config;

#define PULSE_CHAIN_CONFIG_INIT                                                                    \
    { sizeof(pulse_chain_config), 50, 0 }

/* Adds the weights `next` to the chain in a directory, which is made if need be. Here and below,
 * `directory` may instead be a URL that pulse_store_register has been told of. config may be NULL.
 *
 * `snapshot` is NULL, or lists buffers for the same tensors. If the snapshot holds the chain's
 * latest step, this writes a patch, and otherwise an anchor. Once the file is on the disk, the
 * snapshot is updated to the new step. A publisher that restarts can pull into its snapshot first,
 * and so spare the chain an anchor.
 *
 * Steps must rise. Publishing a step again succeeds if the weights are the same, and otherwise
 * gives PULSE_ERROR_CONFLICT. After any failure the chain is intact, and the call may be
 * repeated. If only pruning fails, or writing the file .recent, the call fails but the step stands:
 * the report gives it, and the snapshot holds it.
 *
 * `sync` remembers the last step that it published to each chain. If another run has since added
 * one, the call gives PULSE_ERROR_CONFLICT. To take such a chain over, use a new pulse_sync. */
PULSE_API pulse_status pulse_chain_publish(pulse_sync *sync, const char *directory,
                                           const pulse_tensor *snapshot, const pulse_tensor *next,
                                           size_t count, uint64_t step,
                                           const pulse_chain_config *config,
                                           pulse_sync_report *report);

/* Brings the buffers to a step, from whatever they hold, by the route with the fewest bytes. It
 * goes round missing and damaged files through an anchor. PULSE_ERROR_NOT_FOUND says that there is
 * no such step, or no route to it yet.
 *
 * On failure the buffers are unchanged, or hold the step in the report. The one exception is a file
 * that passes its check and then cannot be read again while it is applied, which gives
 * PULSE_ERROR_INCOMPLETE. */
PULSE_API pulse_status pulse_chain_pull(pulse_sync *sync, const char *directory,
                                        const pulse_tensor *tensors, size_t count, uint64_t step,
                                        pulse_sync_report *report);

/* Gives the chain's latest step, or PULSE_ERROR_NOT_FOUND if there is none yet. It reads no patch,
 * so it suits polling. */
PULSE_API pulse_status pulse_chain_latest(const char *directory, uint64_t *step);

/* Receives a tensor, with data NULL, and its type as safetensors spells it. That also tells what a
 * PULSE_U8 tensor stands for, such as "F8_E8M0". Both last only for the call. Returns 0 to go on.
 */
typedef int (*pulse_tensor_fn)(void *context, const pulse_tensor *tensor, const char *type);

/* Gives a step's digest, as pulse_sync_digest would, and passes each of its tensors to `visit`, so
 * that a worker can make its buffers or slices. Either may be NULL. It reads no weights. If `visit`
 * returns non-zero, the call gives PULSE_ERROR_ABORTED. */
PULSE_API pulse_status pulse_chain_describe(const char *directory, uint64_t step, uint64_t *digest,
                                            pulse_tensor_fn visit, void *context);

/* Removes the files that the latest `keep` steps do not need. It removes only steps older than an
 * anchor that it has read and found intact. */
PULSE_API pulse_status pulse_chain_prune(const char *directory, uint64_t keep);

/* ---- Following a chain while serving --------------------------------------------------------- */

/* A block of a published tensor, and where a worker keeps it. A fused buffer is described by one
 * slice for each tensor in it. A slice with offsets or strides needs a shape, of at most 8
 * dimensions. */
typedef struct pulse_slice {
    /* The name and the type are the published tensor's. The data, count and shape are the
     * block's. */
    pulse_tensor tensor;
    /* The block's first index in each dimension, or NULL if it is the whole tensor. */
    const size_t *offsets;
    /* The shape that `offsets` refer to, which must have the published count. NULL stands for the
     * published shape. */
    const size_t *whole_shape;
    /* The distance in elements between neighbours in each dimension, or NULL if the data is
     * contiguous. */
    const size_t *strides;
} pulse_slice;

/* The chain may have tensors of which the worker takes nothing, as a pipeline stage does. */
#define PULSE_FOLLOWER_SUBSET UINT64_C(1)

/* A pull in two halves, so that an engine pauses only for the writing. */
typedef struct pulse_follower pulse_follower;

/* Copies the list, and reads nothing yet. `sync` and the slices' data must outlast the follower,
 * and a call on the follower counts as a use of `sync`. A name may have several slices. Slices must
 * not share memory, unless they are tied weights. On failure *follower is NULL. */
PULSE_API pulse_status pulse_follower_create(pulse_sync *sync, const char *directory,
                                             const pulse_slice *slices, size_t count,
                                             uint64_t flags, pulse_follower **follower);

/* Fetches, decodes and verifies what takes the slices to a step, from whatever they hold, and keeps
 * the changes in host memory. It only reads the slices, so the engine may serve meanwhile. It drops
 * any changes that were prepared before. The errors are those of pulse_chain_pull, and never
 * PULSE_ERROR_INCOMPLETE. The report describes what a commit would do.
 *
 * After the first commit, a tensor that has slices with offsets must keep its published shape. A
 * step in which it has another gives PULSE_ERROR_MISMATCH, and needs a new follower. */
PULSE_API pulse_status pulse_follower_prepare(pulse_follower *follower, uint64_t step,
                                              pulse_sync_report *report);

/* Writes the prepared changes, while nothing else uses the slices. If any bit of them has changed
 * since they were prepared, it leaves them as they are and gives PULSE_ERROR_WRONG_BASE. Success or
 * failure uses the changes up, and without any it gives PULSE_ERROR_STATE. It allocates nothing and
 * reads no file, so only a GPU's failure can give PULSE_ERROR_INCOMPLETE. */
PULSE_API pulse_status pulse_follower_commit(pulse_follower *follower);

/* NULL is ignored. */
PULSE_API void pulse_follower_destroy(pulse_follower *follower);

/* ---- Object stores --------------------------------------------------------------------------- */

/* Receives the name of one object, without the folder's URL. Returns 0 to go on. */
typedef int (*pulse_listed_fn)(void *listing, const char *name);

/* The calls that reach an object store. Start from PULSE_STORE_INIT.
 *
 * Several threads call them at once. Each does its own retries, and returns PULSE_OK, a status that
 * its comment names, PULSE_ERROR_ARGUMENT if trying again cannot help, as with wrong keys, or
 * PULSE_ERROR_IO for any other failure. An object's `url` is that of its chain or run, a slash and
 * its path there. Error messages quote it, so keep credentials in `context`. */
typedef struct pulse_store {
    size_t size; /* set by PULSE_STORE_INIT */
    void *context;
    /* Passes `listed` the objects directly in a folder, in any order. It may leave out names that
     * sort at or before `after`, and should, since that keeps polling cheap. A missing folder is
     * empty. NULL if the store cannot list, as a web server cannot. */
    pulse_status (*list)(void *context, const char *folder, const char *after,
                         pulse_listed_fn listed, void *listing);
    /* Reads `size` bytes from `offset`, or as many as the object has from there, and sets its whole
     * size. Gives PULSE_ERROR_NOT_FOUND if there is no such object. */
    pulse_status (*read)(void *context, const char *url, uint64_t offset, size_t size, void *buffer,
                         uint64_t *object_size);
    /* Stores the first `size` bytes of an open file, to be read with pread. The object must appear
     * whole or not at all. With `if_absent` an existing object is left, atomically, and gives
     * PULSE_ERROR_CONFLICT; `size` is then at most 16 MiB. NULL if the store is read-only. */
    pulse_status (*put)(void *context, const char *url, int descriptor, uint64_t size,
                        int if_absent);
    /* May give PULSE_ERROR_NOT_FOUND. NULL if the store is read-only. */
    pulse_status (*remove)(void *context, const char *url);
    /* Says why this thread's last call failed. It may be NULL, or return NULL. */
    const char *(*last_error)(void *context);
} pulse_store;

#define PULSE_STORE_INIT                                                                           \
    { sizeof(pulse_store), NULL, NULL, NULL, NULL, NULL, NULL }

/* Makes `store` serve the chains whose URLs start with `prefix`, such as "s3://", in this process.
 * Where several prefixes fit, the longest wins. The struct is copied, and replaces any that had the
 * same prefix; NULL removes that. Calls that are under way may still use the old one. */
PULSE_API pulse_status pulse_store_register(const char *prefix, const pulse_store *store);

#ifdef __cplusplus
}
#endif

#endif
