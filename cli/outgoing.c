#include "outgoing.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "messages.h"
#include "model_names.h"
#include "paths.h"
#include "read_checkpoint.h"
#include "shard_index.h"

enum {
    MOST_NAMES_SHOWN = 12,
    LEAST_HASH_DIGITS = 30
};

static bool check_includes(const request *asked, const listing *files, pl_error *error) {
    for (const char *pattern = NULL; (pattern = next_path(&asked->includes, pattern));) {
        const char *path = next_path(&files->taken, NULL);
        while (path && !pattern_takes(pattern, path))
            path = next_path(&files->taken, path);
        if (!path)
            return pl_fail(error, PULSE_ERROR_ARGUMENT,
                           "--include \"%s\" names nothing in %s; give a path relative to that",
                           pl_brief(pattern), pl_brief(asked->paths[1]));
    }
    return true;
}

/* True for a file in Hugging Face's cache, or in one that names files by their hash, as DVC's and
 * git-annex's do. */
static bool is_blob(const char *path) {
    const char *name = basename(path);
    for (const char *at = name; *at; at++)
        if (strspn(at, "0123456789abcdef") >= LEAST_HASH_DIGITS)
            return true;
    size_t length = strlen("/blobs/");
    return (size_t)(name - path) >= length && strncmp(name - length, "/blobs/", length) == 0;
}

/* A side file's contents prove nothing, so a link must lead to what is named like a model's file.
 * Its folder counts too, because of ~/.docker/config.json. Both paths are real ones. */
static bool is_fit_target(const char *target, const char *top, const char *link_name) {
    const char *name = basename(target);
    const char *parent = name - 1;
    while (parent > target && parent[-1] != '/')
        parent--;
    if (starts_with_folder(target, top) && !is_hidden(target + strlen(top)))
        return true;
    return is_blob(target) ||
           (parent[0] != '.' && (is_model_file(name) || strcmp(name, link_name) == 0));
}

static bool check_links(const request *asked, const listing *files, pl_error *error) {
    const selection wanted = {asked->includes};
    char top[PATH_MAX];
    if (!realpath(asked->paths[1], top))
        return pl_fail_on(error, "read", asked->paths[1]);
    for (const char *each = NULL; (each = next_path(&files->taken, each));) {
        char path[PATH_MAX];
        char full_path[PATH_MAX];
        char target[PATH_MAX];
        if (!unlist_path(path, each) && !has_tensors(path) && !is_included(&wanted, path) &&
            join_path(full_path, top, path) && realpath(full_path, target) &&
            !is_fit_target(target, top, basename(path)))
            return pl_fail(error, PULSE_ERROR_ARGUMENT,
                           "\"%s\" leads to %s, which may be no file of a model; to send it, name "
                           "the link with --include",
                           pl_brief(path), pl_brief(target));
    }
    return true;
}

static void report_left_out(const request *asked, const listing *files) {
    char names[2 * PATH_MAX] = "";
    size_t count = 0;
    for (const char *each = NULL; (each = next_path(&files->left_out, each));) {
        size_t length = strlen(names);
        if (count++ < MOST_NAMES_SHOWN)
            snprintf(names + length, sizeof names - length, "%s\"%s\"", length ? ", " : "",
                     pl_brief(each));
    }
    char rest[48] = "";
    if (count > MOST_NAMES_SHOWN)
        snprintf(rest, sizeof rest, " and %zu more", count - MOST_NAMES_SHOWN);
    if (count > 0 && !asked->quiet)
        print_error("left out %s%s; --include sends more than the model", names, rest);
}

bool open_outgoing(source *self, const request *asked, pl_error *error) {
    const char *path = asked->paths[1];
    const selection wanted = {asked->includes};
    listing files = {0};
    *self = (source){0};
    bool done = is_folder(path) ? select_files(path, &wanted, &files, error) &&
                                      check_links(asked, &files, error) &&
                                      open_listed(self, path, &files, error)
                                : open_source(self, path, &wanted, error);
    done = done && check_includes(asked, &files, error) &&
           check_shards(&self->checkpoint, path, error);
    if (done)
        report_left_out(asked, &files);
    free_listing(&files);
    return done;
}
