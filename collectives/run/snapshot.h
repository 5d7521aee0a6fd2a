/* Snapshots of theta and the momentum, from which a site catches up without replaying the log.
 *
 * Each rank of the writing site uploads its own shards, in *parts* that are PULSESync anchors, and
 * then an *index* of them. A snapshot exists once all its ranks' indexes do. */
#ifndef PL_RUN_SNAPSHOT_H
#define PL_RUN_SNAPSHOT_H

#include <inttypes.h>

#include "kernels/kernels.h"
#include "run/buffers.h"

enum {
    PL_PART_ELEMENTS = 1 << 20 /* unless one row has more */
};

typedef struct pl_snapshot_name {
    uint64_t round;
    uint64_t tag; /* the writer's */
    uint64_t process;
    uint64_t rank;
    uint64_t ranks;
} pl_snapshot_name;

static inline pl_path pl_index_path(const pl_snapshot_name *name) {
    return pl_make_path("snapshots/%010" PRIu64 "-%016" PRIx64 "-%" PRIu64 "-%" PRIu64 "-%" PRIu64
                        ".json",
                        name->round, name->tag, name->process, name->rank, name->ranks);
}

static inline pl_path pl_part_path(const pl_snapshot_name *name, size_t part) {
    return pl_make_path("snapshots/%010" PRIu64 "/%016" PRIx64 "-%" PRIu64 "-%" PRIu64 "-%zu",
                        name->round, name->tag, name->process, name->rank, part);
}

/* ---- Writing (snapshot_write.c) -------------------------------------------------------------- */

typedef struct pl_snapshot_writer {
    pl_client *client;
    pl_snapshot_name name;
    pl_store copy;    /* a temporary file, so that training can go on with no more memory */
    json_t *index;    /* NULL unless one is being written */
    uint64_t *starts; /* where each part starts in the copy, and then where the last ends */
    size_t parts;
    size_t started;
    size_t ended;
    uint64_t bytes;
    bool has_finished;
} pl_snapshot_writer;

/* Without the lock. Copies this rank's share. `position` has the round's "count" and "log_bytes".
 */
bool pl_copy_snapshot(pl_snapshot_writer *writer, const pl_manifest *manifest, pl_model *model,
                      const pl_buffers *buffers, pl_snapshot_name name, const json_t *position,
                      pl_error *error);
/* With the lock. Uploads the copy in the background, and sets has_finished. */
void pl_upload_snapshot(pl_snapshot_writer *writer, pl_client *client);
/* No request of the writer's may be under way. */
void pl_free_snapshot_writer(pl_snapshot_writer *writer);

/* ---- Reading (snapshot_read.c) --------------------------------------------------------------- */

/* Accepts exactly the paths that pl_index_path makes. */
bool pl_read_index_path(const char *path, pl_snapshot_name *name);

/* With the lock. Returns the names of all whole snapshots, from malloc, with the latest first. */
pl_snapshot_name *pl_list_snapshots(pl_client *client, size_t *count, pl_error *error);

/* With the lock. Reads a snapshot's indexes, and joins them into one, with the "path" of each part.
 * Gives PULSE_ERROR_CORRUPT or PULSE_ERROR_NOT_FOUND if it cannot be used. */
json_t *pl_fetch_index(pl_client *client, const pl_manifest *manifest, pl_snapshot_name name,
                       pl_error *error);

/* Gives a part's `count` values of theta and then as many of the momentum, or else the buffers. */
bool pl_decode_part(pulse_sync *sync, const json_t *part, pl_span bytes, float *values,
                    size_t count, pl_error *error);

/* With the lock (snapshot_check.c). Reads all of a snapshot, and compares its theta with the
 * digests in the rounds that follow. Errors are as in pl_fetch_index. */
bool pl_check_snapshot(pl_client *client, const pl_manifest *manifest, const pl_kernels *kernels,
                       const json_t *index, pl_error *error);

/* A rank's shards of a snapshot, in host memory. */
typedef struct pl_loaded_snapshot {
    float **theta; /* for each tensor */
    float **momentum;
    float *buffers;
    float *memory;
} pl_loaded_snapshot;

/* Collective, without the lock. The first rank gives the index, and downloads each part for all.
 * With `in_place`, it reads straight into the model, which a failure then leaves in between. Errors
 * are as in pl_fetch_index. Free the result whether or not this succeeds. */
bool pl_load_snapshot(pl_client *client, pl_ranks *ranks, const pl_manifest *manifest,
                      const pl_model *model, const json_t *index, bool in_place,
                      pl_loaded_snapshot *loaded, pl_error *error);
void pl_free_loaded_snapshot(pl_loaded_snapshot *loaded);

#endif
