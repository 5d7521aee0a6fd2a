/* Where a chain's files lie: in a directory (directory.c), or in an object store that the program
 * has registered (object_store.c). */
#ifndef PL_LOCATION_H
#define PL_LOCATION_H

#include "pulseloco_sync.h"
#include "sync/atomic_file.h"

typedef struct pl_location pl_location;

typedef bool (*pl_name_receiver)(void *context, const char *name, pl_error *error);

typedef struct pl_location_ops {
    /* May leave out the names that sort at or before `after`. A missing folder is empty. */
    bool (*list)(const pl_location *at, const char *after, pl_name_receiver receive, void *context,
                 pl_error *error);
    /* Gives PULSE_ERROR_NOT_FOUND for a missing file. Its first `head` bytes will be read next. */
    bool (*open)(const pl_location *at, const char *name, size_t head, pl_store *file,
                 pl_error *error);
    /* Starts a file that nobody sees until `create`. Close it whether or not this succeeds. */
    bool (*draft)(const pl_location *at, const char *name, pl_atomic_file *draft, pl_error *error);
    /* With `if_absent`, an existing file gives PULSE_ERROR_CONFLICT. */
    bool (*create)(const pl_location *at, const char *name, pl_atomic_file *draft, bool if_absent,
                   pl_error *error);
    /* It is no error if the file is missing. */
    bool (*remove)(const pl_location *at, const char *name, pl_error *error);
} pl_location_ops;

struct pl_location {
    const char *path; /* the directory, or the URL */
    const pl_location_ops *ops;
    bool is_remote;
    pulse_store store; /* if it is remote */
};

extern const pl_location_ops pl_directory_ops;
extern const pl_location_ops pl_object_store_ops;

/* True if the text starts with a scheme and "://". */
bool pl_is_url(const char *path);

/* Finds what serves a directory or a URL, and borrows `path`. */
bool pl_locate(const char *path, pl_location *location, pl_error *error);

/* Fails for a store that cannot be published to. Call it before `create` or `remove`. */
bool pl_check_writes(const pl_location *at, pl_error *error);

/* Writes a small file in one call. */
bool pl_create_from(const pl_location *at, const char *name, pl_span bytes, bool if_absent,
                    pl_error *error);

/* Sets the error for a store's call that gave `status`, and returns false. Any status but
 * `expected`, PULSE_ERROR_ABORTED and PULSE_ERROR_ARGUMENT becomes PULSE_ERROR_IO. */
bool pl_store_failed(const pulse_store *store, pulse_status status, pulse_status expected,
                     const char *verb, const char *url, pl_error *error);

#endif
