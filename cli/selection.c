#include "selection.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "model_names.h"
#include "origin.h"
#include "paths.h"
#include "progress.h"
#include "references.h"
#include "sync/atomic_file.h"

/* Models are looked for only this many folders down, so that a data set is not walked. */
enum {
    REACH_BELOW_MODEL = 2,
    REACH_BELOW_TOP = 8,
    MOST_DEPTH = 128
};

typedef struct walk {
    const char *root;
    const selection *wanted;
    listing *files;
    pl_store references;
    pl_error *error;
} walk;

typedef struct folder {
    const struct folder *parent;
    const char *path;
    const char *full_path;
    int depth;
    struct stat status;
    /* A model is looked for on this many levels, of which this folder is the first. */
    int reach;
    bool is_model;  /* It is the top, a configuration file names it, or it holds a model. */
    bool is_needed; /* It is an error if it cannot be read. */
    bool takes_pickles;
} folder;

/* Copies the first name of a path, and moves on to the next. Returns false at the end. */
static bool take_name(const char **path, char name[PATH_MAX]) {
    do {
        *path += strspn(*path, "/");
        size_t length = strcspn(*path, "/");
        snprintf(name, PATH_MAX, "%.*s", (int)length, *path);
        *path += length;
    } while (strcmp(name, ".") == 0);
    return name[0] != 0;
}

typedef enum match {
    NO_MATCH,
    MATCHES_BELOW, /* The pattern may name something inside the path. */
    MATCHES
} match;

static match match_pattern(const char *pattern, const char *path) {
    char wanted[PATH_MAX];
    char name[PATH_MAX];
    while (take_name(&pattern, wanted)) {
        if (!take_name(&path, name))
            return MATCHES_BELOW;
        if (strcmp(wanted, name) != 0 &&
            (fnmatch(wanted, name, FNM_PERIOD) != 0 || strcmp(name, "__pycache__") == 0))
            return NO_MATCH;
    }
    return is_hidden(path + strspn(path, "/")) ? NO_MATCH : MATCHES;
}

static match match_includes(const selection *wanted, const char *path) {
    match best = NO_MATCH;
    for (const char *each = NULL; best != MATCHES && (each = next_path(&wanted->includes, each));) {
        match found = match_pattern(each, path);
        best = PL_MAX(best, found);
    }
    return best;
}

bool pattern_takes(const char *pattern, const char *path) {
    return match_pattern(pattern, path) == MATCHES;
}

bool is_included(const selection *wanted, const char *path) {
    return match_includes(wanted, path) == MATCHES;
}

static bool is_asked_for(const selection *wanted, const char *path) {
    return is_included(wanted, path) ||
           (wanted->patch && pl_has_file(&wanted->patch->result, path));
}

static bool is_removed(const selection *wanted, const char *path) {
    return wanted->patch && pl_removes(wanted->patch, path, true);
}

static bool is_from_memory(const selection *wanted) {
    return wanted->patch && wanted->patch->result.file_count == 0;
}

static bool was_pulled(const selection *wanted, const char *path, const char *full_path) {
    struct stat status;
    return wanted->chain && lstat(full_path, &status) == 0 &&
           find_origin(full_path, path, &status, wanted->chain, &(origin){0});
}

static bool takes_file(const walk *self, const folder *in, const char *path,
                       const char *full_path) {
    const selection *wanted = self->wanted;
    const char *name = basename(path);
    if (is_from_memory(wanted))
        return has_tensors(name);
    bool is_models = (in->is_model && is_model_file(name)) ||
                     (in->takes_pickles && is_pickled_weights(name)) ||
                     has_path(&self->references, path);
    return is_asked_for(wanted, path) || was_pulled(wanted, path, full_path) ||
           (is_removed(wanted, path) && has_tensors(name)) ||
           (!is_hidden(path) && (is_models || (wanted->takes_removed && is_removed(wanted, path))));
}

static bool holds_reference(const walk *self, const char *path) {
    size_t length = strlen(path);
    for (const char *each = NULL; (each = next_path(&self->references, each));)
        if (strncmp(each, path, length) == 0 && each[length] == '/')
            return true;
    return false;
}

static bool is_cycle(const folder *inner) {
    for (const folder *outer = inner->parent; outer; outer = outer->parent)
        if (outer->status.st_dev == inner->status.st_dev &&
            outer->status.st_ino == inner->status.st_ino)
            return true;
    return false;
}

/* A link may lead anywhere, so the model must be right in its target. */
static int reach_of(const walk *self, const folder *inner) {
    int reach = inner->parent->reach - 1;
    struct stat name;
    char target[PATH_MAX];
    if (reach <= 0 || is_hidden(inner->path) || is_saved_step(basename(inner->path)))
        return 0;
    if (lstat(inner->full_path, &name) == 0 && !S_ISLNK(name.st_mode))
        return reach;
    char top[PATH_MAX];
    return realpath(inner->full_path, target) && realpath(self->root, top) &&
           !is_saved_step(basename(target)) && !starts_with_folder(top, target);
}

static bool add_folder_path(pl_store *list, const char *path, pl_error *error) {
    return pl_store_append(list, path, strlen(path), error) && add_path(list, "/", error);
}

/* NOLINTBEGIN(misc-no-recursion): it ends at MOST_DEPTH. */
static bool visit_folder(walk *self, folder *here);

/* A subfolder from which nothing is taken is left out as a whole. */
static bool visit_subfolder(walk *self, folder *inner) {
    const char *path = inner->path;
    listing *files = self->files;
    bool is_asked = is_asked_for(self->wanted, path);
    inner->is_model = !is_hidden(path) && has_path(&self->references, path);
    inner->is_needed = is_asked || inner->is_model || holds_reference(self, path);
    inner->reach = inner->is_model ? 1 : reach_of(self, inner);
    bool is_entered = inner->is_needed || inner->reach > 0 || is_removed(self->wanted, path) ||
                      match_includes(self->wanted, path) == MATCHES_BELOW;
    if (is_cycle(inner) && inner->is_needed)
        return pl_fail(self->error, PULSE_ERROR_IO, "%s is a link to a folder that holds it",
                       pl_brief(inner->full_path));
    if (is_entered && !is_cycle(inner) && !is_from_memory(self->wanted)) {
        const listing before = *files;
        if (!add_folder_path(&files->taken, path, self->error))
            return false;
        uint64_t size_if_empty = files->taken.size;
        if (!visit_folder(self, inner))
            return false;
        if (is_asked || files->taken.size > size_if_empty)
            return true;
        files->taken.size = before.taken.size;
        files->left_out.size = before.left_out.size;
    }
    return add_folder_path(&files->left_out, path, self->error);
}

static bool visit_entry(walk *self, const folder *in, const struct dirent *entry) {
    char path[PATH_MAX];
    char full_path[PATH_MAX];
    if (!join_path(path, in->path, entry->d_name) || !join_path(full_path, self->root, path))
        return pl_fail_on(self->error, "read", in->full_path);
    folder inner = {in, path, full_path, in->depth + 1};
    if (entry->d_type != DT_REG && stat(full_path, &inner.status) == 0 &&
        S_ISDIR(inner.status.st_mode))
        return visit_subfolder(self, &inner);
    listing *files = self->files;
    return add_path(takes_file(self, in, path, full_path) ? &files->taken : &files->left_out, path,
                    self->error);
}

/* Decides from a folder's names whether it is a model's, and if so notes what that refers to. */
static bool survey(walk *self, folder *here, struct dirent **entries, int count) {
    bool has_marker = false;
    bool has_weights = false;
    for (int i = 0; here->reach > 0 && i < count; i++) {
        has_marker |= marks_model_folder(entries[i]->d_name);
        has_weights |= has_tensors(entries[i]->d_name);
    }
    here->takes_pickles = here->is_model && !has_weights;
    here->is_model |= has_marker;
    if (has_marker)
        here->reach = 1 + REACH_BELOW_MODEL;
    for (int i = 0; here->is_model && i < count; i++)
        if (!add_references(self->root, here->path, entries[i]->d_name, &self->references,
                            self->error))
            return false;
    return true;
}

static int is_listed(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0 &&
           strncmp(entry->d_name, PL_TEMPORARY_PREFIX, strlen(PL_TEMPORARY_PREFIX)) != 0;
}

static int by_name(const struct dirent **left, const struct dirent **right) {
    return strcmp((*left)->d_name, (*right)->d_name);
}

static bool visit_folder(walk *self, folder *here) {
    if (here->depth > MOST_DEPTH)
        return pl_fail(self->error, PULSE_ERROR_IO, "%s is more than %d folders deep",
                       pl_brief(here->full_path), MOST_DEPTH);
    struct dirent **entries;
    int count = scandir(here->full_path, &entries, is_listed, by_name);
    if (count < 0)
        return (!here->is_needed && (errno == EACCES || errno == ENOENT)) ||
               pl_fail_on(self->error, "read", here->full_path);
    bool going = check_signal(self->error) && survey(self, here, entries, count);
    for (int i = 0; i < count; i++) {
        going = going && visit_entry(self, here, entries[i]);
        free(entries[i]);
    }
    free(entries);
    return going;
}
/* NOLINTEND(misc-no-recursion) */

bool select_files(const char *path, const selection *wanted, listing *files, pl_error *error) {
    *files = (listing){0};
    walk self = {path, wanted, files, .error = error};
    folder top = {
        NULL, "", path, .reach = 1 + REACH_BELOW_TOP, .is_model = true, .is_needed = true};
    bool done = (stat(path, &top.status) == 0 || pl_fail_on(error, "read", path)) &&
                visit_folder(&self, &top);
    pl_store_close(&self.references);
    return done;
}

void free_listing(listing *files) {
    pl_store_close(&files->taken);
    pl_store_close(&files->left_out);
}
