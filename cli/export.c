#include "export.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "copy_parts.h"
#include "folder_swap.h"
#include "keep_user_files.h"
#include "origin.h"
#include "overwrite.h"
#include "paths.h"
#include "progress.h"
#include "sync/atomic_file.h"

typedef struct writer {
    pulse_sync *sync;
    destination *out;
    const pl_checkpoint *result;
    origin origin;
    replaceable old;
    pl_atomic_file temporary;
    mode_t mode; /* The final mode of a single file. */
} writer;

static bool write_contents(const writer *self, const pl_file *file, const pl_part *parts,
                           pl_store *to, pl_error *error) {
    if (!write_parts(self->sync, parts, file->parts, to, error))
        return false;
    if (fsync(to->descriptor) != 0 && errno != EINVAL)
        return pl_fail_on(error, "write", to->path);
    /* If the weights came from memory, the side files are the worker's, and get no origin. */
    if (self->out->chain && (self->out->stack->last->result.file_count > 0 || !file->path[0] ||
                             has_tensors(file->path)))
        record_origin(to->descriptor, file->path, self->origin);
    return true;
}

/* A file takes the owner and mode of the one that it replaces, and a new shard takes those of an
 * old shard. If root makes anything else, the folder's owner gets it. Returns as limit_access does,
 * except for a folder that replaces another. */
static mode_t give_access(const writer *self, const pl_file *file, const pl_store *to) {
    bool is_subfolder = file->flags & PL_IS_FOLDER;
    bool is_heir = pl_copy_access(to->descriptor, to->path, is_subfolder) ||
                   (has_tensors(file->path) && self->old.shard &&
                    pl_copy_access(to->descriptor, self->old.shard, is_subfolder));
    struct stat folder;
    if (!is_heir && geteuid() == 0 && stat(self->temporary.store.path, &folder) == 0)
        (void)!fchown(to->descriptor, folder.st_uid, folder.st_gid);
    return is_heir && is_subfolder ? 0 : limit_access(&self->out->readers, to->descriptor);
}

/* The executable bit is the only part of the mode that a patch records. */
static mode_t with_executable(mode_t mode, bool is_executable) {
    if (is_executable == ((mode & S_IXUSR) != 0))
        return mode;
    return is_executable ? (mode & 0666) | S_IXUSR | (mode & 0444) >> 2 : mode & 0666;
}

/* The temporary folder holds only what this process has written, so no path in it can lead through
 * a symbolic link. */
static bool write_file(const writer *self, const pl_file *file, const pl_part *parts,
                       pl_error *error) {
    int root = self->temporary.store.descriptor;
    bool is_subfolder = file->flags & PL_IS_FOLDER;
    bool is_executable = file->flags & PL_IS_EXECUTABLE;
    pl_store to = {.path = pl_join(self->temporary.store.path, file->path), .descriptor = -1};
    if (!to.path)
        return pl_no_memory(error);
    mode_t usual = narrow_umask(&self->out->readers, to.path);
    if (!is_subfolder)
        to.descriptor = openat(root, file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                               is_executable ? 0777 : 0666);
    else if (mkdirat(root, file->path, 0777) == 0)
        to.descriptor = openat(root, file->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    umask(usual);
    bool done = to.descriptor >= 0 || pl_fail_on(error, "write", to.path);
    mode_t mode = done ? give_access(self, file, &to) : 0;
    if (done && !is_subfolder && (done = write_contents(self, file, parts, &to, error)))
        fchmod(to.descriptor, with_executable(mode, is_executable));
    pl_store_close(&to);
    return done;
}

static bool write_folder(writer *self, pl_error *error) {
    const pl_checkpoint *result = self->result;
    const pl_part *parts = result->parts;
    for (size_t i = 1; i < result->file_count; parts += result->files[i++].parts)
        if (!yields_to_worker(&self->old, result->files[i].path) &&
            !write_file(self, &result->files[i], parts, error))
            return false;
    for (size_t i = 1; i < result->file_count; i++) {
        char *path = result->files[i].flags & PL_IS_FOLDER
                         ? pl_join(self->temporary.hidden, result->files[i].path)
                         : NULL;
        if (path)
            pl_flush_folder(path);
        free(path);
    }
    return pl_atomic_file_flush(&self->temporary, error) &&
           swap_folder(&self->temporary, &self->old.files, &self->out->changed, error);
}

static bool write_single_file(writer *self, pl_error *error) {
    const char *path = self->out->path;
    if (!write_contents(self, self->result->files, self->result->parts, &self->temporary.store,
                        error) ||
        !finish_file(&self->temporary.store, self->mode, error))
        return false;
    struct stat now;
    bool exists = lstat(path, &now) == 0;
    if (exists && !self->out->force && !has_key(&self->old.files, file_key("", &now)))
        return changed_meanwhile(path, &self->out->changed, error);
    bool done = pl_atomic_file_commit(&self->temporary, exists || self->out->force, error);
    self->out->changed = error->status == PULSE_ERROR_CONFLICT;
    return done;
}

bool write_output(pulse_sync *sync, destination *out, pl_error *error) {
    writer self = {sync, out, &out->stack->result.checkpoint};
    if (out->chain)
        self.origin = (origin){chain_key(out->chain->directory), out->stack->last->header.step,
                               out->stack->last->header.digest};
    bool wants_folder = self.result->files->flags & PL_IS_FOLDER;
    /* A symbolic link to a folder stays, and its target is replaced. A link to a file is itself
     * replaced, because caches share the file that it points to. */
    char real[PATH_MAX];
    const char *path = wants_folder && realpath(out->path, real) ? real : out->path;
    bool done = check_overwrite(sync, out, &self.old, error) &&
                open_draft(&self.temporary, path, wants_folder, &out->readers, &self.mode, error);
    if (done) {
        begin_phase("writing", self.result);
        done = (wants_folder ? write_folder : write_single_file)(&self, error);
    }
    pl_atomic_file_close(&self.temporary);
    free_replaceable(&self.old);
    return done;
}
