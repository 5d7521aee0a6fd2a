#include "readers.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "key_set.h"
#include "paths.h"

static const char ACCESS_ACL[] = "system.posix_acl_access";
static const char DEFAULT_ACL[] = "system.posix_acl_default";

typedef struct acl {
    struct posix_acl_xattr_header header;
    struct posix_acl_xattr_entry entries[1024];
} acl;

/* Hashes who is given a mode's group bits. `size` is what getxattr returned for the list. */
static uint64_t group_key(gid_t group, const acl *list, ssize_t size) {
    size_t count = size > 0 ? ((size_t)size - sizeof list->header) / sizeof *list->entries : 0;
    uint64_t key = count ? 0 : mix_keys(ACL_GROUP, group);
    for (const struct posix_acl_xattr_entry *each = list->entries; count-- > 0; each++) {
        if (each->e_perm & ACL_READ && each->e_tag == ACL_GROUP_OBJ)
            key += mix_keys(ACL_GROUP, group);
        else if (each->e_perm & ACL_READ && each->e_tag & (ACL_USER | ACL_GROUP))
            key += mix_keys(each->e_tag, each->e_id);
    }
    return key;
}

/* `for_folder` has the rights that a reader needs to a folder, as bits of S_IRWXO. */
static void narrow(readers *self, const char *path, mode_t for_folder) {
    struct stat status;
    if (stat(path, &status) != 0)
        return;
    mode_t needed = S_ISDIR(status.st_mode) ? for_folder : S_IROTH;
    bool group_reads = (status.st_mode >> 3 & needed) == needed;
    if (group_reads && (status.st_mode & needed) == needed)
        return;
    acl list;
    uint64_t group =
        group_key(status.st_gid, &list, getxattr(path, ACCESS_ACL, &list, sizeof list));
    bool is_shared = self->kind == EVERYONE || (self->kind == ONE_GROUP && self->group == group);
    *self = (readers){group_reads && is_shared ? ONE_GROUP : OWNER_ALONE, group};
}

void narrow_to_path(readers *self, const char *path) {
    narrow(self, path, S_IROTH | S_IXOTH);
}

/* Returns `path` if it is a folder, and otherwise the nearest one above it that exists. */
static const char *nearest_folder(char copy[PATH_MAX], const char *path) {
    snprintf(copy, PATH_MAX, "%s", path);
    char *folder = copy;
    while (!is_folder(folder) && strcmp(folder, ".") != 0 && strcmp(folder, "/") != 0)
        folder = dirname(folder);
    return folder;
}

void narrow_to_parents(readers *self, const char *path, const char *output) {
    char above[PATH_MAX];
    char place[PATH_MAX];
    if (access(output, F_OK) == 0 || !realpath(nearest_folder(above, output), place) ||
        !realpath(path, above))
        return;
    /* A folder that holds the output too protects it already. */
    while (to_parent(above) && above[0] && !starts_with_folder(place, above))
        narrow(self, above, S_IXOTH);
}

void narrow_to_checkpoint(readers *self, const pl_checkpoint *checkpoint, const char *path) {
    for (size_t i = 0; i < checkpoint->file_count; i++) {
        char full_path[PATH_MAX];
        char target[PATH_MAX];
        struct stat name;
        if (!join_path(full_path, path, checkpoint->files[i].path))
            continue;
        narrow_to_path(self, full_path);
        if (!(checkpoint->files[i].flags & PL_IS_FOLDER) && lstat(full_path, &name) == 0 &&
            S_ISLNK(name.st_mode) && realpath(full_path, target))
            narrow_to_path(self, dirname(target));
    }
}

/* Returns the bits of a mode that must be clear on a file with this group_key. */
static mode_t forbidden_bits(const readers *allowed, uint64_t group) {
    if (allowed->kind == EVERYONE)
        return 0;
    return allowed->kind == ONE_GROUP && allowed->group == group ? S_IRWXO : S_IRWXO | S_IRWXG;
}

/* The same for a new file, whose group and ACL come from the nearest folder that exists. */
static mode_t forbidden_below(const readers *allowed, const char *path) {
    char copy[PATH_MAX];
    const char *folder = nearest_folder(copy, path);
    struct stat status;
    bool gives_group = stat(folder, &status) == 0 && status.st_mode & S_ISGID;
    acl list;
    return forbidden_bits(allowed, group_key(gives_group ? status.st_gid : getegid(), &list,
                                             getxattr(folder, DEFAULT_ACL, &list, sizeof list)));
}

mode_t narrow_umask(const readers *allowed, const char *path) {
    mode_t old = umask(0777);
    umask(old | forbidden_below(allowed, path));
    return old;
}

mode_t limit_access(const readers *allowed, int descriptor) {
    struct stat status;
    acl list;
    if (fstat(descriptor, &status) != 0)
        return S_IRUSR | S_IWUSR;
    ssize_t size = fgetxattr(descriptor, ACCESS_ACL, &list, sizeof list);
    mode_t mode =
        status.st_mode & 07777 & ~forbidden_bits(allowed, group_key(status.st_gid, &list, size));
    fchmod(descriptor, mode | S_IRUSR | S_IWUSR);
    return mode;
}

bool finish_file(const pl_store *file, mode_t mode, pl_error *error) {
    fchmod(file->descriptor, mode);
    return fsync(file->descriptor) == 0 || errno == EINVAL ||
           pl_fail_on(error, "write", file->path);
}

bool open_draft(pl_atomic_file *draft, const char *path, bool wants_folder, const readers *allowed,
                mode_t *mode, pl_error *error) {
    mode_t usual = narrow_umask(allowed, path);
    bool done = pl_atomic_file_open(draft, path, wants_folder, error);
    umask(usual);
    if (done && !wants_folder)
        pl_copy_access(draft->store.descriptor, path, false);
    if (done && !(wants_folder && is_folder(path)))
        *mode = limit_access(allowed, draft->store.descriptor);
    return done;
}

bool admits_others(const readers *allowed, const char *folder) {
    struct stat status;
    return stat(folder, &status) == 0 &&
           status.st_mode & forbidden_below(allowed, folder) & (S_IXGRP | S_IXOTH);
}

bool make_chain_folder(const readers *allowed, const char *path, pl_error *error) {
    bool is_new = !is_folder(path);
    if (!pl_make_folder(path, error))
        return false;
    int folder = is_new ? open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (folder >= 0) {
        limit_access(allowed, folder);
        close(folder);
    }
    return getxattr(path, DEFAULT_ACL, NULL, 0) <= 0 || !admits_others(allowed, path) ||
           pl_fail(error, PULSE_ERROR_CONFLICT,
                   "the default ACL of %s would show the step to users who may not read the "
                   "checkpoint; let them read that, or close the chain's folder to them",
                   pl_brief(path));
}
