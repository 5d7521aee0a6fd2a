/* Keeps the stores that the program has registered, and finds the one for a chain. */
#include "sync/location.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/sized_struct.h"

typedef struct registration {
    struct registration *next;
    pulse_store store;
    char prefix[];
} registration;

static registration *registered;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) {
    pthread_mutex_lock(&mutex);
}

static void unlock(void) {
    pthread_mutex_unlock(&mutex);
}

/* A child must not inherit the mutex from a thread that it lacks. */
static void guard_forks(void) {
    pthread_atfork(lock, unlock, unlock);
}

static void enter(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    lock();
}

/* Returns 0 unless the text starts with a scheme and then `separator`. */
static size_t scheme_before(const char *separator, const char *text) {
    size_t length =
        strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+-.");
    return strncmp(text + length, separator, strlen(separator)) == 0 ? length : 0;
}

static size_t scheme_length(const char *path) {
    return scheme_before("://", path);
}

bool pl_is_url(const char *path) {
    return scheme_length(path) > 0;
}

/* Path libraries turn s3://bucket into s3:/bucket, and may put a folder in front of that. Further
 * down a path, a name such as "s3:" is therefore taken for a folder only if that exists. */
static bool resembles_url(const char *path) {
    if (scheme_before(":/", path + strspn(path, " \t\r\n")) > 0)
        return true;
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        const size_t length = scheme_before(":/", slash + 1);
        if (length == 0)
            continue;
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%.*s", (int)(slash + length + 2 - path), path);
        if (access(folder, F_OK) != 0)
            return true;
    }
    return false;
}

pulse_status pulse_store_register(const char *prefix, const pulse_store *store) {
    if (!prefix || !pl_is_url(prefix))
        return pl_refuse(PULSE_ERROR_ARGUMENT,
                         "prefix must start with a scheme, as \"s3://\" does");
    pl_error error = {0};
    if (store && !PL_CHECK_SIZE(store, PULSE_STORE_INIT, &error))
        return pl_report(&error);
    if (store && !store->read)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "the store's read is NULL");
    registration *added = store ? malloc(sizeof *added + strlen(prefix) + 1) : NULL;
    if (store && !added)
        return pl_refuse(PULSE_ERROR_MEMORY, "out of memory");

    enter();
    registration **link = &registered;
    while (*link && strcmp((*link)->prefix, prefix) != 0)
        link = &(*link)->next;
    registration *replaced = *link;
    *link = replaced ? replaced->next : NULL;
    if (added) {
        *added = (registration){registered, *store};
        memcpy(added->prefix, prefix, strlen(prefix) + 1);
        registered = added;
    }
    unlock();
    free(replaced);
    return PULSE_OK;
}

bool pl_locate(const char *path, pl_location *location, pl_error *error) {
    *location = (pl_location){path, &pl_directory_ops};
    if (!path || !path[0])
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "the chain's directory is NULL or empty");
    if (!resembles_url(path))
        return true;
    if (!pl_is_url(path))
        return pl_fail(error, PULSE_ERROR_ARGUMENT,
                       "the chain looks like a URL that has lost a slash, or has a space or a "
                       "folder in front; write it as in s3://bucket/run. If it is a directory, "
                       "make that first, and start its path with / or ./");
    size_t longest = 0;
    enter();
    for (const registration *each = registered; each; each = each->next) {
        size_t length = strlen(each->prefix);
        if (length > longest && strncmp(path, each->prefix, length) == 0) {
            *location = (pl_location){path, &pl_object_store_ops, true, each->store};
            longest = length;
        }
    }
    unlock();
    /* The rest of the URL is not quoted, since it may hold credentials. */
    return longest > 0 ||
           pl_fail(error, PULSE_ERROR_ARGUMENT,
                   "nothing here serves this %.*s:// URL: use the Python package or its pulseloco "
                   "command, or call pulse_store_register",
                   (int)scheme_length(path), path);
}

bool pl_check_writes(const pl_location *at, pl_error *error) {
    return !at->is_remote || (at->store.put && at->store.remove && at->store.list) ||
           pl_fail(error, PULSE_ERROR_ARGUMENT, "%s is read-only", pl_brief(at->path));
}

bool pl_create_from(const pl_location *at, const char *name, pl_span bytes, bool if_absent,
                    pl_error *error) {
    pl_atomic_file file;
    bool done = at->ops->draft(at, name, &file, error) &&
                pl_store_append(&file.store, bytes.data, bytes.size, error) &&
                at->ops->create(at, name, &file, if_absent, error);
    pl_atomic_file_close(&file);
    return done;
}
