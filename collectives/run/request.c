#include "run/request.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    RANGE_BYTES = 16 << 20, /* the most that one read asks a remote store for */
    SMALL_BYTES = 120 << 10 /* few documents are larger, and malloc maps no memory for this */
};

pl_path pl_make_path(const char *format, ...) {
    pl_path path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

static bool make_room(pl_request *request, uint64_t size) {
    if (size > request->limit)
        return pl_fail(&request->error, PULSE_ERROR_CORRUPT,
                       "%s has %llu bytes, which is more than it can need", request->path.text,
                       (unsigned long long)size);
    uint8_t *room = realloc(request->owned, size + 1);
    if (!room)
        return pl_no_memory(&request->error);
    request->owned = room;
    request->bytes = (pl_span){room, size};
    return true;
}

/* The first read tells the size, and is usually the only one. */
static bool download(const pulse_store *store, const char *url, pl_request *request) {
    uint64_t size = PL_MIN(SMALL_BYTES + request->expected, RANGE_BYTES);
    free(request->owned);
    if (!(request->owned = malloc(size)))
        return pl_no_memory(&request->error);
    for (uint64_t at = 0, whole = 0, range; at < size; at += range) {
        range = PL_MIN(size - at, RANGE_BYTES);
        pulse_status status =
            store->read(store->context, url, at, range, request->owned + at, &whole);
        if (status != PULSE_OK)
            return pl_store_failed(store, status, PULSE_ERROR_NOT_FOUND, "read", url,
                                   &request->error);
        if (at > 0 && whole != size)
            return pl_fail(&request->error, PULSE_ERROR_IO, "%s changed while it was read",
                           pl_brief(url));
        if (at == 0 && !make_room(request, size = whole))
            return false;
    }
    return true;
}

static bool read_file(const pl_location *run, pl_request *request) {
    pl_store file;
    bool is_read = run->ops->open(run, request->path.text, 0, &file, &request->error) &&
                   make_room(request, file.size) &&
                   pl_store_read(&file, 0, file.size, request->owned, &request->error);
    pl_store_close(&file);
    return is_read;
}

static bool keep_name(void *names, const char *name, pl_error *error) {
    return json_array_append_new(names, json_string_nocheck(name)) == 0 || pl_no_memory(error);
}

static void list(const pl_location *run, const char *path, pl_request *request) {
    pl_location folder = *run;
    folder.path = path;
    json_decref(request->found);
    request->found = json_array();
    folder.ops->list(&folder, "", keep_name, request->found, &request->error);
}

/* Opening a draft looks through its folder for abandoned ones. So drafts have a folder of their
 * own, which stays small however long the run is. */
static void write_file(const pl_location *run, char *path, pl_request *request) {
    pl_error *error = &request->error;
    pl_atomic_file file = {0};
    char *drafts = pl_join(run->path, ".drafts");
    char *folder = strndup(path, (size_t)(strrchr(path, '/') - path));
    if (!drafts || !folder) {
        pl_no_memory(error);
    } else if (pl_make_folder(drafts, error) && pl_make_folder(folder, error) &&
               run->ops->draft(run, ".drafts/file", &file, error)) {
        char *in_drafts = file.store.path;
        file.store.path = path;
        if (pl_store_append(&file.store, request->bytes.data, request->bytes.size, error) &&
            pl_atomic_file_flush(&file, error) &&
            pl_atomic_file_commit(&file, request->verb == PL_WRITE, error))
            pl_flush_folder(folder);
        file.store.path = in_drafts;
    }
    pl_atomic_file_close(&file);
    free(folder);
    free(drafts);
}

void pl_perform_request(const pl_location *run, pl_request *request) {
    request->error = (pl_error){0};
    char *path = pl_join(run->path, request->path.text);
    if (!path) {
        pl_no_memory(&request->error);
    } else if (request->verb == PL_READ) {
        bool is_read =
            run->is_remote ? download(&run->store, path, request) : read_file(run, request);
        if (is_read && request->examine)
            request->examine(request);
    } else if (request->verb == PL_LIST) {
        list(run, path, request);
    } else if (request->verb == PL_REMOVE) {
        run->ops->remove(run, request->path.text, &request->error);
    } else if (!request->prepare || request->prepare(request)) {
        if (run->is_remote)
            pl_create_from(run, request->path.text, request->bytes, request->verb == PL_CREATE,
                           &request->error);
        else
            write_file(run, path, request);
    }
    free(path);
}

void pl_free_request(pl_request *request) {
    if (!request)
        return;
    json_decref(request->found);
    free(request->owned);
    free(request);
}
