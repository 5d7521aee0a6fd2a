#include "sync/atomic_file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/cores.h"

enum {
    ABANDONED_SECONDS = 24 * 3600, /* the age that counts as abandoned if locks cannot tell */
    ATTEMPTS = 16,
    PREFIX_ROOM = 32,
    ACL_ROOM = 8192
};

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status;
    (void)kind;
    (void)place;
    remove(path);
    return 0;
}

static int make_writable(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)place;
    if (kind == FTW_D || kind == FTW_DNR)
        chmod(path, status->st_mode | S_IRWXU);
    return 0;
}

/* Subfolders copy the modes of those that they replace, so they may have to be made writable before
 * they can be emptied. */
static void remove_tree(const char *path) {
    if (remove(path) == 0 || errno == ENOENT)
        return;
    nftw(path, make_writable, 16, FTW_PHYS | FTW_MOUNT);
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

/* Writes the prefix that all of this host's temporary names start with. */
static void host_prefix(char prefix[PREFIX_ROOM]) {
    snprintf(prefix, PREFIX_ROOM, PL_TEMPORARY_PREFIX "%08x-", (unsigned)pl_own_affinity().host);
}

static void remove_if_abandoned(const char *path, bool from_this_host) {
    /* NFS shares a lock with other hosts only if it is on a file that is open for writing. */
    int descriptor = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    bool is_folder = descriptor < 0 && errno == EISDIR;
    if (descriptor < 0 && (is_folder || errno == EACCES))
        descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (descriptor < 0)
        return;
    struct stat status;
    bool is_free = flock(descriptor, LOCK_EX | LOCK_NB) == 0;
    bool is_held = !is_free && errno == EWOULDBLOCK;
    if ((is_free && (from_this_host || !is_folder)) ||
        (!is_held && fstat(descriptor, &status) == 0 &&
         time(NULL) - status.st_mtime > ABANDONED_SECONDS))
        remove_tree(path);
    close(descriptor);
}

static void remove_abandoned(const char *folder, const char *own_prefix) {
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (strncmp(entry->d_name, PL_TEMPORARY_PREFIX, strlen(PL_TEMPORARY_PREFIX)) != 0)
            continue;
        char *path = pl_join(folder, entry->d_name);
        if (path)
            remove_if_abandoned(path, strncmp(entry->d_name, own_prefix, strlen(own_prefix)) == 0);
        free(path);
    }
    if (listing)
        closedir(listing);
}

/* Creates and locks a file or folder, and returns its descriptor or -1. If errno is then EEXIST or
 * ENOENT, a retry under another name may succeed. */
static int create_locked(const char *path, bool is_folder) {
    int descriptor = -1;
    if (!is_folder)
        descriptor = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    else if (mkdir(path, 0777) == 0)
        descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return -1;
    bool was_removed = flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!was_removed && access(path, F_OK) == 0)
        return descriptor;
    close(descriptor);
    errno = ENOENT;
    return -1;
}

static void copy_acl(int descriptor, const char *from, const char *name) {
    char acl[ACL_ROOM];
    ssize_t size = getxattr(from, name, acl, sizeof acl);
    if (size > 0)
        fsetxattr(descriptor, name, acl, (size_t)size, 0);
    else if (size < 0 && errno == ENODATA)
        fremovexattr(descriptor, name);
}

bool pl_copy_access(int descriptor, const char *from, bool stays_writable) {
    struct stat old;
    struct stat own;
    if (stat(from, &old) != 0 || fstat(descriptor, &own) != 0 ||
        (old.st_mode & S_IFMT) != (own.st_mode & S_IFMT))
        return false;
    bool is_folder = S_ISDIR(old.st_mode);
    bool same_group = fchown(descriptor, old.st_uid, old.st_gid) == 0 ||
                      fchown(descriptor, (uid_t)-1, old.st_gid) == 0 || own.st_gid == old.st_gid;
    copy_acl(descriptor, from, "system.posix_acl_access");
    if (is_folder)
        copy_acl(descriptor, from, "system.posix_acl_default");
    /* New contents never become set-user-ID, and no other group gets the old one's rights. */
    mode_t mode = old.st_mode & (is_folder ? 07777 : 0777) & (same_group ? 07777 : 05707);
    fchmod(descriptor, mode | (!stays_writable ? 0 : is_folder ? 0700 : 0600));
    return true;
}

/* Returns a new temporary path in `folder`, from malloc, or NULL. */
static char *temporary_path(const char *folder, const char *prefix) {
    char name[96];
    snprintf(name, sizeof name, "%s%d-%.0f", prefix, (int)getpid(), 1e9 * pl_now());
    return pl_join(folder, name);
}

void pl_abandon(const char *path, const char *folder) {
    char prefix[PREFIX_ROOM];
    host_prefix(prefix);
    char *hidden = temporary_path(folder, prefix);
    if (hidden)
        rename(path, hidden);
    free(hidden);
}

bool pl_atomic_file_open(pl_atomic_file *file, const char *target, bool is_folder,
                         pl_error *error) {
    char *copy = strdup(target);
    *file = (pl_atomic_file){.folder = copy ? strdup(dirname(copy)) : NULL, .is_folder = is_folder};
    free(copy);
    if (!file->folder)
        return pl_no_memory(error);
    char prefix[PREFIX_ROOM];
    host_prefix(prefix);
    remove_abandoned(file->folder, prefix);
    for (int attempt = 1;; attempt++) {
        char *hidden = temporary_path(file->folder, prefix);
        char *path = hidden ? strdup(target) : NULL;
        int descriptor = path ? create_locked(hidden, is_folder) : -1;
        if (descriptor >= 0) {
            pl_copy_access(descriptor, target, true);
            file->hidden = hidden;
            file->store = (pl_store){.path = path, .descriptor = descriptor};
            return true;
        }
        bool gives_up = attempt == ATTEMPTS || (errno != EEXIST && errno != ENOENT);
        if (gives_up)
            pl_fail_on(error, "write", target);
        free(hidden);
        free(path);
        if (gives_up)
            return false;
    }
}

void pl_flush_folder(const char *path) {
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor >= 0) {
        fsync(descriptor);
        close(descriptor);
    }
}

bool pl_atomic_file_flush(pl_atomic_file *file, pl_error *error) {
    if (!file->is_folder)
        pl_copy_access(file->store.descriptor, file->store.path, false);
    return fsync(file->store.descriptor) == 0 || errno == EINVAL || file->is_folder ||
           pl_fail_on(error, "write", file->store.path);
}

bool pl_names_file(const char *path, const struct stat *file) {
    int cause = errno;
    struct stat named;
    bool same =
        lstat(path, &named) == 0 && named.st_dev == file->st_dev && named.st_ino == file->st_ino;
    errno = cause;
    return same;
}

int pl_rename(const char *from, const char *to) {
    struct stat file;
    if (lstat(from, &file) != 0)
        return -1;
    return rename(from, to) == 0 || pl_names_file(to, &file) ? 0 : -1;
}

int pl_hard_link(const char *from, const char *to) {
    if (link(from, to) == 0)
        return 0;
    int cause = errno;
    struct stat file;
    bool is_linked = lstat(from, &file) == 0 && pl_names_file(to, &file);
    errno = cause;
    return is_linked ? 0 : -1;
}

/* Renames `from` unless `to` exists. Mounted object stores have neither RENAME_NOREPLACE nor hard
 * links, so there the check and the rename can race unless the chain's lock prevents it. */
static int rename_if_free(const char *from, const char *to) {
    if (renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE) == 0)
        return 0;
    if (errno == EEXIST)
        return -1;
    if (pl_hard_link(from, to) == 0)
        return 0;
    if (errno == EEXIST || access(to, F_OK) == 0) {
        errno = EEXIST;
        return -1;
    }
    return pl_rename(from, to);
}

bool pl_atomic_file_commit(pl_atomic_file *file, bool replaces, pl_error *error) {
    const char *target = file->store.path;
    int result = (replaces ? pl_rename : rename_if_free)(file->hidden, target);
    if (result != 0 && errno == EEXIST && !replaces)
        return pl_fail(error, PULSE_ERROR_CONFLICT, "%s exists", pl_brief(target));
    if (result != 0)
        return pl_fail_on(error, "write", target);
    pl_flush_folder(file->folder);
    return true;
}

void pl_atomic_file_close(pl_atomic_file *file) {
    if (file->hidden)
        remove_tree(file->hidden);
    pl_store_close(&file->store);
    free(file->folder);
    free(file->hidden);
    *file = (pl_atomic_file){0};
}

bool pl_make_folder(const char *path, pl_error *error) {
    char *partial = strdup(path);
    if (!partial)
        return pl_no_memory(error);
    for (char *slash = strchr(partial, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        if (slash > partial && slash[-1] == ':' && access(partial, F_OK) != 0) {
            free(partial);
            /* The path is not quoted, since a URL may hold credentials. */
            return pl_fail(error, PULSE_ERROR_ARGUMENT,
                           "the path looks like a URL, such as s3://bucket, with a folder in "
                           "front; if it is a directory, make that first");
        }
        mkdir(partial, 0777); /* the final mkdir reports any failure */
        *slash = '/';
    }
    free(partial);
    return mkdir(path, 0777) == 0 || errno == EEXIST || pl_fail_on(error, "make", path);
}
