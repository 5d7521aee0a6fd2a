/* A list of paths, which lie end to end in a memory store, each with its terminating zero. */
#ifndef CLI_PATH_LIST_H
#define CLI_PATH_LIST_H

#include "sync/store.h"

static inline bool add_path(pl_store *list, const char *path, pl_error *error) {
    return pl_store_append(list, path, strlen(path) + 1, error);
}

/* Returns the path after `path`, or the first if that is NULL. Returns NULL at the end. */
static inline const char *next_path(const pl_store *list, const char *path) {
    size_t at = path ? (size_t)(path - (const char *)list->data) + strlen(path) + 1 : 0;
    return at < list->size ? (const char *)list->data + at : NULL;
}

static inline bool has_path(const pl_store *list, const char *path) {
    const char *each = next_path(list, NULL);
    while (each && strcmp(each, path) != 0)
        each = next_path(list, each);
    return each != NULL;
}

#endif
