/* A chain's location in an object store, through a caller's pulse_store. */
#include <stdlib.h>

#include "sync/download.h"
#include "sync/location.h"

bool pl_store_failed(const pulse_store *store, pulse_status status, pulse_status expected,
                     const char *verb, const char *url, pl_error *error) {
    const char *cause = store->last_error ? store->last_error(store->context) : NULL;
    bool is_kept =
        status == expected || status == PULSE_ERROR_ABORTED || status == PULSE_ERROR_ARGUMENT;
    return pl_fail(error, is_kept ? status : PULSE_ERROR_IO, "cannot %s %s: %s", verb,
                   pl_brief(url),
                   cause && cause[0]                 ? cause
                   : status == PULSE_ERROR_NOT_FOUND ? "there is no such object"
                                                     : "the store failed");
}

typedef struct listing {
    pl_name_receiver receive;
    void *context;
    pl_error error;
} listing;

static int pass_name(void *opaque, const char *name) {
    listing *own = opaque;
    return name && !own->receive(own->context, name, &own->error);
}

static bool list(const pl_location *at, const char *after, pl_name_receiver receive, void *context,
                 pl_error *error) {
    listing own = {receive, context};
    pulse_status status = at->store.list(at->store.context, at->path, after, pass_name, &own);
    if (own.error.status != PULSE_OK)
        return pl_fail(error, own.error.status, "%s", own.error.text);
    return status == PULSE_OK ||
           pl_store_failed(&at->store, status, PULSE_ERROR_IO, "list", at->path, error);
}

static bool open_object(const pl_location *at, const char *name, size_t head, pl_store *file,
                        pl_error *error) {
    return pl_open_download(&at->store, pl_join(at->path, name), head, file, error);
}

static bool draft(const pl_location *at, const char *name, pl_atomic_file *file, pl_error *error) {
    (void)at;
    (void)name;
    *file = (pl_atomic_file){0};
    return pl_store_open_temporary(&file->store, error);
}

static bool create(const pl_location *at, const char *name, pl_atomic_file *file, bool if_absent,
                   pl_error *error) {
    char *url = pl_join(at->path, name);
    if (!url)
        return pl_no_memory(error);
    pulse_status status =
        at->store.put(at->store.context, url, file->store.descriptor, file->store.size, if_absent);
    if (status != PULSE_OK)
        pl_store_failed(&at->store, status, if_absent ? PULSE_ERROR_CONFLICT : PULSE_ERROR_IO,
                        "write", url, error);
    free(url);
    return status == PULSE_OK;
}

static bool remove_object(const pl_location *at, const char *name, pl_error *error) {
    char *url = pl_join(at->path, name);
    if (!url)
        return pl_no_memory(error);
    pulse_status status = at->store.remove(at->store.context, url);
    bool is_gone = status == PULSE_OK || status == PULSE_ERROR_NOT_FOUND ||
                   pl_store_failed(&at->store, status, PULSE_ERROR_IO, "remove", url, error);
    free(url);
    return is_gone;
}

const pl_location_ops pl_object_store_ops = {list, open_object, draft, create, remove_object};
