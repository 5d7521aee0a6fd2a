#include "sync/draft.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/cores.h"

enum {
    ABANDONED_SECONDS = 24 * 3600, /* where there are no locks to tell by */
    ATTEMPTS = 16,
    PREFIX_ROOM = 32
};

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status;
    (void)kind;
    (void)place;
    remove(path);
    return 0;
}

static void remove_tree(const char *path) {
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

/* How the names of this host's drafts start. */
static void name_host(char prefix[PREFIX_ROOM]) {
    snprintf(prefix, PREFIX_ROOM, PL_DRAFT_PREFIX "%08x-", (unsigned)pl_seat_here().host);
}

static void remove_if_abandoned(const char *path, bool from_this_host) {
    /* NFS shows other hosts the locks only of files, and only of those open for writing. */
    int descriptor = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    bool is_folder = descriptor < 0 && errno == EISDIR;
    if (is_folder)
        descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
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

static void sweep(const char *folder, const char *own_prefix) {
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        if (strncmp(entry->d_name, PL_DRAFT_PREFIX, strlen(PL_DRAFT_PREFIX)) != 0)
            continue;
        char *path = pl_join(folder, entry->d_name);
        if (path)
            remove_if_abandoned(path, strncmp(entry->d_name, own_prefix, strlen(own_prefix)) == 0);
        free(path);
    }
    if (listing)
        closedir(listing);
}

/* Returns its descriptor, or -1. With EEXIST or ENOENT, another name may do. */
static int create_locked(const char *path, bool is_folder) {
    int descriptor = -1;
    if (!is_folder)
        descriptor = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    else if (mkdir(path, 0777) == 0)
        descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0)
        return -1;
    bool swept = flock(descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!swept && access(path, F_OK) == 0)
        return descriptor;
    close(descriptor);
    errno = ENOENT;
    return -1;
}

/* What replaces private weights is private too. */
static void inherit_access(int descriptor, const char *target, bool is_folder) {
    struct stat old;
    if (stat(target, &old) != 0 || (is_folder ? !S_ISDIR(old.st_mode) : !S_ISREG(old.st_mode)))
        return;
    bool same_group = fchown(descriptor, old.st_uid, old.st_gid) == 0 ||
                      fchown(descriptor, (uid_t)-1, old.st_gid) == 0;
    fchmod(descriptor, (old.st_mode & (same_group ? 0777 : 0707)) | (is_folder ? 0700 : 0600));
}

bool pl_draft_open(pl_draft *draft, const char *target, bool is_folder, pl_error *error) {
    char *copy = strdup(target);
    *draft = (pl_draft){.folder = copy ? strdup(dirname(copy)) : NULL, .is_folder = is_folder};
    free(copy);
    if (!draft->folder)
        return pl_no_memory(error);
    char prefix[PREFIX_ROOM];
    name_host(prefix);
    sweep(draft->folder, prefix);
    for (int attempt = 1;; attempt++) {
        char name[96];
        snprintf(name, sizeof name, "%s%d-%.0f", prefix, (int)getpid(), 1e9 * pl_now());
        char *hidden = pl_join(draft->folder, name);
        char *path = hidden ? strdup(target) : NULL;
        int descriptor = path ? create_locked(hidden, is_folder) : -1;
        if (descriptor >= 0) {
            inherit_access(descriptor, target, is_folder);
            draft->hidden = hidden;
            draft->store = (pl_store){.path = path, .descriptor = descriptor};
            return true;
        }
        bool hopeless = attempt == ATTEMPTS || (errno != EEXIST && errno != ENOENT);
        if (hopeless)
            pl_fail_on(error, "write", target);
        free(hidden);
        free(path);
        if (hopeless)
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

bool pl_draft_flush(pl_draft *draft, pl_error *error) {
    return fsync(draft->store.descriptor) == 0 || errno == EINVAL || draft->is_folder ||
           pl_fail_on(error, "write", draft->store.path);
}

/* Buckets have neither links nor such renames. There the chain's lock or luck must do. */
static int rename_if_free(const char *from, const char *to) {
    if (renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE) == 0)
        return 0;
    if (errno == EEXIST)
        return -1;
    if (link(from, to) == 0)
        return 0;
    if (errno == EEXIST || access(to, F_OK) == 0) {
        errno = EEXIST;
        return -1;
    }
    return rename(from, to);
}

/* Leaves the old folder at `from`. Where that takes several steps, it is never under a name that
 * would be swept while there is no new one. */
static int swap_folders(const char *from, const char *to) {
    if (renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_EXCHANGE) == 0)
        return 0;
    char *aside;
    if (errno == ENOENT)
        return rename(from, to);
    if (asprintf(&aside, "%s.pulseloco-old-%d", to, (int)getpid()) < 0)
        return -1;
    bool moved = rename(to, aside) == 0;
    int result = moved || errno == ENOENT ? rename(from, to) : -1;
    int cause = errno;
    if (moved)
        rename(aside, result == 0 ? from : to);
    free(aside);
    errno = cause;
    return result;
}

bool pl_draft_publish(pl_draft *draft, bool replaces, pl_error *error) {
    const char *target = draft->store.path;
    struct stat status;
    bool swaps = draft->is_folder && lstat(target, &status) == 0 && S_ISDIR(status.st_mode);
    int result = !replaces ? rename_if_free(draft->hidden, target)
                 : swaps   ? swap_folders(draft->hidden, target)
                           : rename(draft->hidden, target);
    if (result != 0 && errno == EEXIST && !replaces)
        return pl_fail(error, PULSE_ERROR_CONFLICT, "%s exists", pl_brief(target));
    if (result != 0)
        return pl_fail_on(error, "write", target);
    pl_flush_folder(draft->folder);
    return true;
}

void pl_draft_close(pl_draft *draft) {
    if (draft->hidden)
        remove_tree(draft->hidden);
    pl_store_close(&draft->store);
    free(draft->folder);
    free(draft->hidden);
    *draft = (pl_draft){0};
}

bool pl_make_folder(const char *path, pl_error *error) {
    char *partial = strdup(path);
    if (!partial)
        return pl_no_memory(error);
    for (char *slash = strchr(partial, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(partial, 0777); /* the last one will tell */
        *slash = '/';
    }
    free(partial);
    return mkdir(path, 0777) == 0 || errno == EEXIST || pl_fail_on(error, "make", path);
}
