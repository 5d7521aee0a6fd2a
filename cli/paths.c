#include "paths.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "sync/location.h"

bool is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

/* Hidden files, such as the ._NAME files that macOS leaves, are not safetensors whatever their
 * extension. */
bool has_tensors(const char *path) {
    const char *name = basename(path);
    const char *extension = strrchr(name, '.');
    return name[0] != '.' && extension && strcmp(extension, ".safetensors") == 0;
}

bool is_hidden(const char *path) {
    static const char cache[] = "__pycache__";
    for (const char *name = path; *name; name += strspn(name, "/")) {
        size_t length = strcspn(name, "/");
        if (name[0] == '.' || (length == strlen(cache) && strncmp(name, cache, length) == 0))
            return true;
        name += length;
    }
    return false;
}

bool is_chain(const char *path) {
    return pl_is_url(path) || is_folder(path);
}

bool starts_with_folder(const char *path, const char *folder) {
    size_t length = folder[1] ? strlen(folder) : 0;
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || path[length] == 0);
}

bool lies_in(const char *path, const char *folder) {
    char inner[PATH_MAX];
    char outer[PATH_MAX];
    return realpath(path, inner) && realpath(folder, outer) && starts_with_folder(inner, outer);
}

bool join_path(char joined[PATH_MAX], const char *folder, const char *path) {
    bool needs_slash = folder[0] && path[0] && folder[strlen(folder) - 1] != '/';
    if (snprintf(joined, PATH_MAX, "%s%s%s", folder, needs_slash ? "/" : "", path) < PATH_MAX)
        return true;
    errno = ENAMETOOLONG;
    return false;
}

bool to_parent(char *path) {
    char *slash = strrchr(path, '/');
    if (slash)
        *slash = 0;
    return slash != NULL;
}

bool unlist_path(char path[PATH_MAX], const char *listed) {
    size_t length = strlen(listed);
    bool is_subfolder = listed[length - 1] == '/';
    snprintf(path, PATH_MAX, "%.*s", (int)length - is_subfolder, listed);
    return is_subfolder;
}

const char *path_below(const FTSENT *entry) {
    const FTSENT *top = entry;
    while (top->fts_level > 1)
        top = top->fts_parent;
    return entry->fts_level == 0 ? "" : entry->fts_path + top->fts_pathlen - top->fts_namelen;
}
