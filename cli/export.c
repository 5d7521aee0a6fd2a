#include "export.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "progress.h"
#include "source.h"
#include "sync/draft.h"

static const char *find_stranger(FTS *tree, const pl_checkpoint *checkpoint, is_obsolete obsolete,
                                 void *context) {
    for (const FTSENT *entry; (entry = fts_read(tree));) {
        const char *path = path_below(entry);
        if (!pl_has_file(checkpoint, path) && !is_model_file(path) && !obsolete(context, path))
            return path;
    }
    return NULL;
}

static bool is_mount_point(const char *folder, const struct stat *status) {
    struct statx more;
    struct stat above;
    char *parent = pl_join(folder, "..");
    bool differs = parent && stat(parent, &above) == 0 && above.st_dev != status->st_dev;
    free(parent);
    /* Only newer kernels tell of a mount from the same file system. */
    return differs || (statx(AT_FDCWD, folder, 0, 0, &more) == 0 &&
                       more.stx_attributes & STATX_ATTR_MOUNT_ROOT);
}

bool check_target(const pl_checkpoint *checkpoint, const char *target, is_obsolete obsolete,
                  void *context, pl_error *error) {
    const pulse_status bad = PULSE_ERROR_CONFLICT;
    bool wants_folder = checkpoint->files->flags & PL_IS_FOLDER;
    struct stat status;
    if (stat(target, &status) != 0)
        return true;
    if (wants_folder ? !S_ISDIR(status.st_mode) : !S_ISREG(status.st_mode))
        return pl_fail(error, bad, "the checkpoint is a %s, and %s is not",
                       wants_folder ? "folder" : "single file", pl_brief(target));
    if (wants_folder && (lies_in(".", target) || is_mount_point(target, &status)))
        return pl_fail(error, bad,
                       "%s cannot be replaced at once, as it %s; name a folder inside it",
                       pl_brief(target),
                       lies_in(".", target) ? "holds the current folder" : "is a mount point");
    if (!wants_folder || !obsolete)
        return true;
    FTS *tree = fts_open((char *[]){(char *)target, NULL},
                         FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    if (!tree)
        return pl_fail_on(error, "read", target);
    const char *stranger = find_stranger(tree, checkpoint, obsolete, context);
    if (stranger)
        pl_fail(
            error, bad,
            "%s holds \"%s\", which is no part of the checkpoint and would be lost; move it, or "
            "add --force",
            pl_brief(target), pl_brief(stranger));
    fts_close(tree);
    return !stranger;
}

static bool write_parts(pulse_sync *sync, const pl_part *parts, size_t count, pl_store *out,
                        pl_error *error) {
    pl_pair *pairs = calloc(count + 1, sizeof *pairs);
    if (!pairs)
        return pl_no_memory(error);
    for (uint64_t i = 0, offset = 0; i < count; offset += pl_part_bytes(&parts[i++]))
        pairs[i] = (pl_pair){.part = &parts[i], .out = out, .offset = offset};
    bool done = pl_sweep(sync, PL_DIGEST, pairs, count, NULL, NULL, error);
    for (size_t i = 0; done && i < count; i++) {
        if (pairs[i].digest == parts[i].digest || (!parts[i].patch && parts[i].digest == 0))
            continue;
        done = parts[i].patch ? pl_malformed_record(&parts[i], error)
                              : pl_fail(error, PULSE_ERROR_IO, "%s changed while it was read",
                                        pl_brief(parts[i].file->path));
    }
    free(pairs);
    return done;
}

/* Names are made afresh inside a folder that has only what was written here, so none is a link. */
static bool write_file(pulse_sync *sync, const pl_draft *draft, const pl_file *file,
                       const pl_part *parts, pl_error *error) {
    int root = draft->store.descriptor;
    pl_store out = {.path = pl_join(draft->store.path, file->path), .descriptor = -1};
    if (!out.path)
        return pl_no_memory(error);
    bool done;
    if (file->flags & PL_IS_FOLDER) {
        done = mkdirat(root, file->path, 0777) == 0 || pl_fail_on(error, "make", out.path);
    } else {
        out.descriptor = openat(root, file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                                file->flags & PL_IS_EXECUTABLE ? 0777 : 0666);
        done = (out.descriptor >= 0 || pl_fail_on(error, "write", out.path)) &&
               write_parts(sync, parts, file->parts, &out, error) &&
               (fsync(out.descriptor) == 0 || pl_fail_on(error, "write", out.path));
    }
    pl_store_close(&out);
    return done;
}

static bool write_folder(pulse_sync *sync, const pl_checkpoint *checkpoint, const pl_draft *draft,
                         pl_error *error) {
    const pl_part *parts = checkpoint->parts;
    for (size_t i = 1; i < checkpoint->file_count; parts += checkpoint->files[i++].parts)
        if (!write_file(sync, draft, &checkpoint->files[i], parts, error))
            return false;
    for (size_t i = 1; i < checkpoint->file_count; i++) {
        char *path = checkpoint->files[i].flags & PL_IS_FOLDER
                         ? pl_join(draft->hidden, checkpoint->files[i].path)
                         : NULL;
        if (path)
            pl_flush_folder(path);
        free(path);
    }
    return true;
}

bool export_checkpoint(pulse_sync *sync, const pl_checkpoint *checkpoint, const char *target,
                       pl_error *error) {
    begin_phase(target ? "writing" : "checking", checkpoint);
    if (!target)
        return write_parts(sync, checkpoint->parts, checkpoint->count, NULL, error);
    bool wants_folder = checkpoint->files->flags & PL_IS_FOLDER;
    /* A link to a folder stays. One to a file is replaced, since caches share what it points to. */
    char *real = wants_folder ? realpath(target, NULL) : NULL;
    pl_draft draft;
    bool done = pl_draft_open(&draft, real ? real : target, wants_folder, error) &&
                (wants_folder ? write_folder(sync, checkpoint, &draft, error)
                              : write_parts(sync, checkpoint->parts, checkpoint->count,
                                            &draft.store, error)) &&
                pl_draft_flush(&draft, error) && pl_draft_publish(&draft, true, error);
    pl_draft_close(&draft);
    free(real);
    return done;
}
