/* Keeps what the command writes from being read by users who may not read its source. */
#ifndef CLI_READERS_H
#define CLI_READERS_H

#include <sys/stat.h>

#include "sync/atomic_file.h"
#include "sync/checkpoint.h"

/* Says who may read all of some files, besides their owner. Zero-initialised, it is everyone. */
typedef struct readers {
    enum {
        EVERYONE,
        ONE_GROUP,
        OWNER_ALONE
    } kind;
    uint64_t group; /* A hash of that group, and of the users and groups that an ACL adds to it. */
} readers;

/* These two take away whoever may not read a file or folder, or some file of a checkpoint. */
void narrow_to_path(readers *self, const char *path);
void narrow_to_checkpoint(readers *self, const pl_checkpoint *checkpoint, const char *path);
/* Takes away whoever cannot reach `path` through the folders above it, unless `output` exists. A
 * user can thus share a model from a private home by opening the output once. */
void narrow_to_parents(readers *self, const char *path, const char *output);

/* Sets the umask for what is made at or below `path`, and returns the one to restore. */
mode_t narrow_umask(const readers *allowed, const char *path);
/* Takes all rights to an open file or folder from those who are not allowed. A umask is not enough
 * for one that has copied another's mode, or has inherited a default ACL. Returns the resulting
 * mode, but leaves the file writable by its owner until finish_file sets that mode. */
mode_t limit_access(const readers *allowed, int descriptor);
/* Sets a file's final mode, and flushes it. */
bool finish_file(const pl_store *file, mode_t mode, pl_error *error);
/* Calls pl_atomic_file_open, and then limit_access for *mode. A folder that replaces another keeps
 * that one's mode, since the user's own files are in it. */
bool open_draft(pl_atomic_file *draft, const char *path, bool wants_folder, const readers *allowed,
                mode_t *mode, pl_error *error);

/* True if users can enter the folder who may not read a new file in it. */
bool admits_others(const readers *allowed, const char *folder);
/* Makes a chain's folder if it is missing. Fails if its default ACL, which overrides the umask,
 * would show a new step to anyone who is not allowed. */
bool make_chain_folder(const readers *allowed, const char *path, pl_error *error);

#endif
