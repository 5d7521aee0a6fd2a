#include "keep_user_files.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "messages.h"
#include "path_list.h"
#include "paths.h"
#include "sync/atomic_file.h"

enum {
    /* A larger file that cannot be linked is not copied, but moved after the swap. */
    MOST_COPIED_BYTES = 64 << 20,
    /* merge_back walks a folder up to this often, since someone may still be writing to it. */
    PASSES = 4
};

/* In `known`, each file of the checkpoint has its file_key. A file that is copied has original_key
 * and duplicate_key instead. Those include the inode, because a copy and a newer version can have
 * the same size and time. */
static uint64_t original_key(const char *path, const struct stat *status) {
    return mix_keys(file_key(path, status), status->st_ino);
}

/* Identifies the link or copy in the new folder, for as long as nobody writes to it. */
static uint64_t duplicate_key(const char *path, const struct stat *status) {
    return mix_keys(file_key(path, status), ~(uint64_t)status->st_ino);
}

/* Identifies a hard link that carry_over made, whatever has been written to the file since. */
static uint64_t link_key(const char *path, const struct stat *status) {
    return mix_keys(text_key(path), status->st_ino);
}

/* Identifies a subfolder that was made only to hold the user's files. */
static uint64_t made_folder_key(const char *path) {
    return ~text_key(path);
}

/* True if this is one of carry_over's links and the file has another name, so that removing this
 * name loses no data. */
static bool is_shared_link(const key_set *known, const char *path, const struct stat *status) {
    return status->st_nlink > 1 && has_key(known, link_key(path, status));
}

typedef bool (*entry_visitor)(void *context, FTS *tree, FTSENT *entry, pl_error *error);

/* Visits each entry below `folder`. It skips entries that vanish meanwhile, and follows a symbolic
 * link only if the visitor asks for that. */
static bool walk(const char *folder, entry_visitor visit, void *context, pl_error *error) {
    FTS *tree = fts_open((char *[]){(char *)folder, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    if (!tree)
        return pl_fail_on(error, "read", folder);
    bool going = true;
    for (FTSENT *entry; going && (errno = 0, entry = fts_read(tree));) {
        int info = entry->fts_info;
        errno = entry->fts_errno;
        going = info == FTS_DNR || info == FTS_ERR || info == FTS_NS
                    ? errno == ENOENT || pl_fail_on(error, "read", entry->fts_path)
                    : visit(context, tree, entry, error);
    }
    going = going && (errno == 0 || pl_fail_on(error, "read", folder));
    fts_close(tree);
    return going;
}

bool changed_meanwhile(const char *path, bool *changed, pl_error *error) {
    *changed = true;
    return pl_fail(error, PULSE_ERROR_CONFLICT,
                   "%s changed while its replacement was written, and is left as it is; try again",
                   pl_brief(path));
}

typedef struct carry_context {
    const char *new_folder;
    const key_set *replaceable;
    key_set *known;
    bool *changed;
} carry_context;

static bool note_new_entry(void *known, FTS *tree, FTSENT *entry, pl_error *error) {
    (void)tree;
    return entry->fts_info == FTS_DP ||
           add_key(known, file_key(path_below(entry), entry->fts_statp), error);
}

/* Copies a small file where it cannot be linked: some file systems have no hard links, and Linux
 * does not link other users' files. */
static bool copy_file(const FTSENT *entry, const char *to) {
    off_t size = entry->fts_statp->st_size;
    if (entry->fts_info != FTS_F || size > MOST_COPIED_BYTES)
        return false;
    int in = open(entry->fts_path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    int out = in >= 0 ? open(to, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600) : -1;
    bool done = out >= 0 && sendfile(out, in, NULL, (size_t)size) == size &&
                pl_copy_access(out, entry->fts_path, false) && fsync(out) == 0;
    if (out >= 0)
        close(out);
    if (out >= 0 && !done)
        unlink(to);
    if (in >= 0)
        close(in);
    return done;
}

static bool carry_file(const carry_context *self, FTS *tree, FTSENT *entry, const char *to,
                       pl_error *error) {
    const char *path = path_below(entry);
    uint64_t key = file_key(path, entry->fts_statp);
    struct stat there;
    bool is_taken = lstat(to, &there) == 0;
    bool is_blocked = is_taken ? S_ISDIR(there.st_mode) || has_tensors(path) || is_hidden(path)
                               : errno == ENOTDIR;
    if (has_key(self->replaceable, key)) {
        /* A real folder replaces this symbolic link, so it needs the user's files from the link's
         * target. */
        if (entry->fts_info == FTS_SL && is_taken && S_ISDIR(there.st_mode)) {
            entry->fts_pointer = entry;
            fts_set(tree, entry, FTS_FOLLOW);
        }
        return add_key(self->known, key, error);
    }
    if (is_blocked)
        return changed_meanwhile(entry->fts_path, self->changed, error);
    /* A side file of the checkpoint has this path, and replaces the old file. */
    if (is_taken)
        return add_key(self->known, key, error);
    bool is_link = pl_hard_link(entry->fts_path, to) == 0;
    if ((!is_link && !copy_file(entry, to)) || lstat(to, &there) != 0)
        return true; /* merge_back will move the file after the swap. */
    /* A link is identified by `there`, since the name may have gone to another file after the walk
     * looked at it. */
    key = is_link && !entry->fts_parent->fts_pointer ? link_key(path, &there)
                                                     : original_key(path, entry->fts_statp);
    return add_key(self->known, key, error) &&
           add_key(self->known, duplicate_key(path, &there), error);
}

static void copy_folder_access(const char *from, const char *to, bool stays_writable) {
    int folder = open(to, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return;
    pl_copy_access(folder, from, stays_writable);
    if (!stays_writable)
        fsync(folder);
    close(folder);
}

/* A folder's fts_number is set if it was made here and is no part of the checkpoint. Its
 * fts_pointer is set if it was reached through a symbolic link, and so lies outside the folder. */
static bool carry_entry(void *context, FTS *tree, FTSENT *entry, pl_error *error) {
    const carry_context *self = context;
    const char *path = path_below(entry);
    uint64_t key = file_key(path, entry->fts_statp);
    char to[PATH_MAX];
    if (!join_path(to, self->new_folder, path))
        return pl_fail_on(error, "keep", entry->fts_path);
    if (entry->fts_info == FTS_DP) {
        if (!entry->fts_number || !has_key(self->replaceable, key) || rmdir(to) != 0)
            copy_folder_access(entry->fts_path, to, false);
        return true;
    }
    if (entry->fts_info != FTS_D)
        return carry_file(self, tree, entry, to, error);
    if (entry->fts_parent->fts_pointer)
        entry->fts_pointer = entry;
    entry->fts_number = mkdir(to, 0700) == 0;
    if (!entry->fts_number && errno != EEXIST && errno != ENOTDIR)
        return pl_fail_on(error, "keep", entry->fts_path);
    return add_key(self->known, key, error) &&
           (!entry->fts_number || add_key(self->known, made_folder_key(path), error));
}

bool carry_over(const char *folder, const char *new_folder, const key_set *replaceable,
                key_set *known, bool *changed, pl_error *error) {
    bool done =
        walk(new_folder, note_new_entry, known, error) &&
        walk(folder, carry_entry, &(carry_context){new_folder, replaceable, known, changed}, error);
    sort_keys(known);
    return done;
}

static bool is_missing(const char *path) {
    struct stat status;
    return lstat(path, &status) != 0 && (errno == ENOENT || errno == ENOTDIR);
}

typedef struct busy_search {
    const char *other; /* The folder that is not being walked. */
    const key_set *known;
    key_set removed;
    pl_store *busy;
} busy_search;

static bool unlink_if_stale(void *context, FTS *tree, FTSENT *entry, pl_error *error) {
    (void)tree;
    busy_search *self = context;
    const char *path = path_below(entry);
    const struct stat *status = entry->fts_statp;
    char original[PATH_MAX];
    if (!has_key(self->known, link_key(path, status)) || !join_path(original, self->other, path) ||
        pl_names_file(original, status) || unlink(entry->fts_path) != 0)
        return true;
    return add_key(&self->removed, link_key(path, status), error) &&
           add_key(&self->removed, duplicate_key(path, status), error) &&
           add_path(self->busy, path, error);
}

static bool list_if_new(void *context, FTS *tree, FTSENT *entry, pl_error *error) {
    (void)tree;
    const busy_search *self = context;
    const char *path = path_below(entry);
    char to[PATH_MAX];
    return S_ISDIR(entry->fts_statp->st_mode) ||
           has_key(self->known, file_key(path, entry->fts_statp)) ||
           has_key(self->known, link_key(path, entry->fts_statp)) ||
           !join_path(to, self->other, path) || !is_missing(to) ||
           add_path(self->busy, path, error);
}

bool find_busy_files(const char *folder, const char *new_folder, key_set *known, pl_store *busy,
                     pl_error *error) {
    busy_search self = {new_folder, known, .busy = busy};
    bool done = walk(folder, list_if_new, &self, error);
    self.other = folder;
    done = done && walk(new_folder, unlink_if_stale, &self, error);
    sort_keys(&self.removed);
    remove_keys(known, &self.removed);
    free_keys(&self.removed);
    return done;
}

/* Renames a file unless its new name is taken. That is atomic where the file system allows. */
static bool rename_if_free(const char *from, const char *to) {
    return renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE) == 0 ||
           (errno != EEXIST && is_missing(to) && pl_rename(from, to) == 0);
}

void move_busy_files(const char *old, const char *folder, const pl_store *busy) {
    char from[PATH_MAX];
    char to[PATH_MAX];
    for (const char *path = NULL; (path = next_path(busy, path));) {
        if (join_path(from, old, path) && join_path(to, folder, path))
            rename_if_free(from, to);
    }
}

typedef struct merge_context {
    const char *folder;
    const key_set *known;
    bool was_killed;
    bool has_stuck_file;
} merge_context;

/* Renames a file, even if the destination's folder is missing or read-only. */
static bool move(const char *from, const char *to) {
    char copy[PATH_MAX];
    const char *parent = dirname(memcpy(copy, to, strlen(to) + 1));
    struct stat status;
    if (pl_rename(from, to) == 0)
        return true;
    if (!pl_make_folder(parent, &(pl_error){0}) || stat(parent, &status) != 0)
        return false;
    chmod(parent, status.st_mode | S_IWUSR);
    bool moved = pl_rename(from, to) == 0;
    chmod(parent, status.st_mode);
    return moved;
}

static bool move_beside(const char *from, const char *taken) {
    char to[PATH_MAX];
    struct stat status;
    for (int number = 1; snprintf(to, sizeof to, "%s.kept-%d", taken, number) < PATH_MAX;
         number++) {
        if (lstat(to, &status) == 0)
            continue;
        if (!move(from, to))
            return false;
        print_error("%s was written while it was replaced; that version is now %s", taken, to);
        return true;
    }
    return false;
}

/* Visits an entry of the new folder. Here self->folder is the old one. */
static bool drop_if_stale(void *context, FTS *tree, FTSENT *entry, pl_error *error) {
    (void)tree;
    (void)error;
    const merge_context *self = context;
    const char *path = path_below(entry);
    const struct stat *status = entry->fts_statp;
    char old[PATH_MAX];
    if (entry->fts_info == FTS_D || !join_path(old, self->folder, path))
        return true;
    if (entry->fts_info == FTS_DP) {
        if (has_key(self->known, made_folder_key(path)) && is_missing(old))
            rmdir(entry->fts_path);
        return true;
    }
    bool is_shared = is_shared_link(self->known, path, status);
    if (!is_shared && (self->was_killed || !has_key(self->known, duplicate_key(path, status))))
        return true;
    struct stat there;
    bool is_gone = is_missing(old);
    bool is_replaced = is_shared && lstat(old, &there) == 0 && there.st_ino != status->st_ino;
    /* This folder is in use, so the name may have gone to another file after the walk saw it. */
    if ((!is_gone && !is_replaced) || lstat(entry->fts_path, &there) != 0 ||
        duplicate_key(path, &there) != duplicate_key(path, status))
        return true;
    if (is_gone)
        unlink(entry->fts_path);
    else
        move(old, entry->fts_path);
    return true;
}

bool drop_stale_links(const char *old, const char *folder, const key_set *known, bool was_killed,
                      pl_error *error) {
    return walk(folder, drop_if_stale, &(merge_context){old, known, was_killed}, error);
}

/* Removes a file from the leftover folder, or moves it back. Returns false if it must be kept and
 * could not be moved. */
static bool merge_file(const merge_context *self, const FTSENT *entry, const char *to) {
    const char *path = path_below(entry);
    const struct stat *status = entry->fts_statp;
    /* NFS gives this name to a file that was removed while it is open, and removes it later. */
    if (strncmp(entry->fts_name, ".nfs", strlen(".nfs")) == 0)
        return true;
    struct stat there;
    bool is_taken = lstat(to, &there) == 0;
    bool is_free = !is_taken || has_key(self->known, duplicate_key(path, &there)) ||
                   has_key(self->known, original_key(path, &there));
    /* If a file that was carried over is missing, the user has removed or renamed it since. */
    bool was_removed = !is_taken && is_missing(to) && !self->was_killed;
    bool is_outdated =
        is_shared_link(self->known, path, status) ||
        ((is_taken || was_removed) && has_key(self->known, duplicate_key(path, status))) ||
        ((!is_free || was_removed) && has_key(self->known, original_key(path, status)));
    if (is_outdated || has_key(self->known, file_key(path, status)) || pl_names_file(to, status)) {
        unlink(entry->fts_path);
        return true;
    }
    if (!is_taken)
        return rename_if_free(entry->fts_path, to) || (is_missing(to) && move(entry->fts_path, to));
    return is_free ? move(entry->fts_path, to) : move_beside(entry->fts_path, to);
}

static bool merge_entry(void *context, FTS *tree, FTSENT *entry, pl_error *error) {
    merge_context *self = context;
    const char *path = path_below(entry);
    char to[PATH_MAX];
    struct stat there;
    if (!join_path(to, self->folder, path))
        return pl_fail_on(error, "keep", entry->fts_path);
    if (entry->fts_info == FTS_DP)
        rmdir(entry->fts_path);
    else if (entry->fts_info != FTS_D)
        self->has_stuck_file |= !merge_file(self, entry, to);
    else if (!has_key(self->known, file_key(path, entry->fts_statp)) && lstat(to, &there) != 0 &&
             move(entry->fts_path, to))
        fts_set(tree, entry, FTS_SKIP);
    else if ((entry->fts_statp->st_mode & S_IRWXU) != S_IRWXU)
        chmod(entry->fts_path, entry->fts_statp->st_mode | S_IRWXU);
    return true;
}

leftovers merge_back(const char *leftover, const char *folder, const key_set *known,
                     bool was_killed) {
    bool is_safe = false;
    for (int pass = 0; pass < PASSES; pass++) {
        merge_context self = {folder, known, was_killed};
        is_safe = walk(leftover, merge_entry, &self, &(pl_error){0}) && !self.has_stuck_file;
        if (access(leftover, F_OK) != 0 && errno == ENOENT)
            return NOTHING_LEFT;
    }
    return is_safe ? GARBAGE_LEFT : FILES_LEFT;
}
