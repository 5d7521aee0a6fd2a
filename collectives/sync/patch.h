/* The patch container: a header, the chunks' records, and an index. patch_read.c opens one, and
 * patch_write.c makes one. docs/patch-format.md has the format. */
#ifndef PL_PATCH_H
#define PL_PATCH_H

#include <stdatomic.h>

#include "sync/checkpoint.h"

enum {
    PL_FORMAT_VERSION = 2, /* the one that is written; all are read */
    PL_IS_ANCHOR = 1,
    /* These bound what a reader allocates. */
    PL_MOST_INDEX_BYTES = 1 << 27,
    PL_MOST_PARTS = 1 << 20,
    PL_MOST_CHUNKS = 1 << 23,
    PL_MOST_EXTENTS = 1 << 23 /* dimensions, over all shapes */
};

/* A patch's first bytes. The stored layout is that of this struct. */
typedef struct pl_header {
    uint8_t magic[8];
    uint32_t version;
    uint32_t flags;
    uint64_t size;
    uint64_t index_size;
    uint64_t base_step;
    uint64_t step;
    uint64_t base_digest;
    uint64_t digest;
    uint64_t index_check;
    uint64_t check;
} pl_header;

_Static_assert(sizeof(pl_header) == 80, "the header is stored, and has no padding");

static const uint8_t PL_MAGIC[8] = {0x89, 'P', 'L', 'S', '\r', '\n', 0x1A, '\n'};

/* Returns what the header's `check` must be. */
uint64_t pl_header_check(const pl_header *header);

/* A tensor or a file that the base has, and the result has not. */
typedef struct pl_removal {
    const char *name;
    bool is_file;
} pl_removal;

struct pulse_patch {
    pl_store store;
    pl_header header;
    pl_checkpoint result;
    pl_removal *removals;
    pl_removal *sorted_removals; /* a sorted copy, for pl_removes to search */
    size_t removal_count;
    const pl_part **tensors; /* the result's parts that are tensors */
    size_t tensor_count;
    pl_record *records;
    size_t record_count;
    size_t *extents;
    uint8_t *index;       /* the decompressed index, which the names point into */
    atomic_bool at_fault; /* set once a record has proved unreadable or malformed */
};

/* True if the records of a patch's part have their digest_change. */
static inline bool pl_has_chunk_digests(const pl_part *part) {
    return part->patch->header.version >= 2 || pl_chunk_count(part) <= 1;
}

/* Returns the patch's name for error messages. */
const char *pl_patch_name(const pl_store *store);

/* Sets the error for a wrong checksum in `where`, and returns false. */
bool pl_damaged(const pl_store *store, const char *where, pl_error *error);

/* pl_read_header does all of pl_parse_header, and also checks the store's size against it. */
bool pl_parse_header(const pl_store *store, pl_header *header, pl_error *error);
bool pl_read_header(const pl_store *store, pl_header *header, pl_error *error);

/* These two check the header and the index, but not the records, and return NULL on failure.
 * pl_patch_from takes ownership of the store, even if it fails. */
pulse_patch *pl_patch_from(pl_store store, pl_error *error);
pulse_patch *pl_patch_open(const char *path, pl_error *error);

/* Says that a chunk's record will be read. Once this has been called, a patch in an object store
 * fetches only such records. */
bool pl_want_record(const pl_part *part, size_t chunk, pl_error *error);

/* Returns a chunk's record after verifying its checksum, or NULL. `room` must hold
 * PL_MOST_RECORD_BYTES. */
const uint8_t *pl_read_record(const pl_part *part, size_t chunk, uint8_t *room, pl_error *error);
bool pl_check_records(const pulse_patch *patch, pl_error *error);
/* Sets the error for a record that has a good checksum but does not decode to its digest, and
 * returns false. */
bool pl_malformed_record(const pl_part *part, pl_error *error);

uint64_t pl_changed_elements(const pl_part *part);
bool pl_removes(const pulse_patch *patch, const char *name, bool is_file);

/* Checks that `own` has every part of the patch's base, and names the first that it lacks. `own`
 * must have its digests. */
bool pl_check_base(const pulse_patch *patch, const pl_checkpoint *own, pl_error *error);
/* These two set PULSE_ERROR_WRONG_BASE and PULSE_ERROR_REPEATED respectively, and return false. */
bool pl_wrong_base(const pulse_patch *patch, const pl_part *part, const char *clause,
                   pl_error *error);
bool pl_repeated(const pulse_patch *patch, pl_error *error);

#endif
