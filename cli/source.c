#include "source.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "safetensors.h"
#include "sync/draft.h"

bool is_folder(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

void *source_keeps(source *self, void *memory, pl_error *error) {
    if (memory && pl_store_append(&self->owned, &memory, sizeof memory, error))
        return memory;
    free(memory);
    pl_no_memory(error);
    return NULL;
}

bool add_file(source *self, const char *path, unsigned flags, pl_error *error) {
    const pl_file file = {source_keeps(self, strdup(path), error), flags};
    return file.path && pl_store_append(&self->files, &file, sizeof file, error);
}

static pl_file *last_file(const source *self) {
    return (pl_file *)(self->files.data + self->files.size) - 1;
}

bool add_part(source *self, pl_part part, pl_error *error) {
    last_file(self)->parts++;
    return pl_store_append(&self->parts, &part, sizeof part, error);
}

bool add_stretch(source *self, pl_part part, pl_error *error) {
    char *name;
    if (asprintf(&name, "%zu:%s", last_file(self)->parts, last_file(self)->path) < 0)
        return pl_no_memory(error);
    part.name = source_keeps(self, name, error);
    part.dtype = PL_NO_TENSOR;
    part.ndim = -1;
    return part.name && add_part(self, part, error);
}

static bool add_contents(source *self, const char *path, bool has_tensors, pl_error *error) {
    pl_store *store = source_keeps(self, calloc(1, sizeof *store), error);
    if (!store || !pl_store_append(&self->stores, &store, sizeof(pl_store *), error) ||
        !pl_store_open(store, path, error))
        return false;
    return has_tensors ? read_safetensors(self, store, error)
                       : add_stretch(self, (pl_part){.count = store->size, .file = store}, error);
}

/* Hidden ones, such as those that macOS leaves, hold something else. */
static bool has_tensors(const char *name) {
    const char *extension = strrchr(name, '.');
    return name[0] != '.' && extension && strcmp(extension, ".safetensors") == 0;
}

static int by_name(const FTSENT **left, const FTSENT **right) {
    return strcmp((*left)->fts_name, (*right)->fts_name);
}

static bool is_left_out(const FTSENT *entry) {
    return (entry->fts_level == 1 && strcmp(entry->fts_name, ".git") == 0) ||
           (entry->fts_level > 0 &&
            strncmp(entry->fts_name, PL_DRAFT_PREFIX, strlen(PL_DRAFT_PREFIX)) == 0);
}

bool is_model_file(const char *path) {
    return fnmatch("model*.safetensors", path, FNM_PATHNAME) == 0 ||
           strcmp(path, "model.safetensors.index.json") == 0;
}

static bool is_side_file(const FTSENT *entry) {
    return entry->fts_info == FTS_F && !has_tensors(entry->fts_name) &&
           !is_model_file(entry->fts_name);
}

static bool add_entry(source *self, const FTSENT *entry, const char *relative, pl_error *error) {
    const char *path = entry->fts_path;
    switch (entry->fts_info) {
    case FTS_DP:
        return true;
    case FTS_D:
        return add_file(self, relative, PL_IS_FOLDER, error);
    case FTS_F:
    case FTS_DEFAULT: /* which opening refuses */
        return add_file(self, relative, entry->fts_statp->st_mode & S_IXUSR ? PL_IS_EXECUTABLE : 0,
                        error) &&
               add_contents(self, path, has_tensors(entry->fts_name), error);
    case FTS_DC:
        return pl_fail(error, PULSE_ERROR_IO, "%s is a link to a folder that holds it",
                       pl_brief(path));
    case FTS_SLNONE:
        return pl_fail(error, PULSE_ERROR_IO, "%s is a link to nothing", pl_brief(path));
    default:
        errno = entry->fts_errno;
        return pl_fail_on(error, "read", path);
    }
}

/* Links are followed, as Hugging Face's cache is made of them. */
static bool add_folder(source *self, const char *path, bool only_side_files, pl_error *error) {
    FTS *tree = fts_open((char *[]){(char *)path, NULL}, FTS_LOGICAL | FTS_NOCHDIR, by_name);
    if (!tree)
        return pl_fail_on(error, "read", path);
    bool going = true;
    bool found = false;
    for (FTSENT *entry; going && (errno = 0, entry = fts_read(tree));) {
        /* With no memory to sort in, fts goes on unsorted. */
        if (entry->fts_link && strcmp(entry->fts_name, entry->fts_link->fts_name) > 0) {
            going = pl_no_memory(error);
            break;
        }
        if (is_left_out(entry) ||
            (only_side_files && entry->fts_level > 0 && !is_side_file(entry))) {
            fts_set(tree, entry, FTS_SKIP);
            continue;
        }
        going = add_entry(self, entry, path_below(entry), error);
        found |= entry->fts_info == FTS_F && has_tensors(entry->fts_name);
    }
    going = going && (errno == 0 || pl_fail_on(error, "read", path));
    fts_close(tree);
    return going &&
           (found || only_side_files ||
            pl_fail(error, PULSE_ERROR_CORRUPT, "%s holds no .safetensors file", pl_brief(path)));
}

bool add_side_files(source *self, const char *folder, pl_error *error) {
    return add_folder(self, folder, true, error);
}

bool lies_in(const char *path, const char *folder) {
    char *inner = realpath(path, NULL);
    char *outer = realpath(folder, NULL);
    size_t length = outer && outer[1] ? strlen(outer) : 0;
    bool inside = inner && outer && strncmp(inner, outer, length) == 0 &&
                  (inner[length] == '/' || inner[length] == 0);
    free(inner);
    free(outer);
    return inside;
}

const char *path_below(const FTSENT *entry) {
    const FTSENT *top = entry;
    while (top->fts_level > 1)
        top = top->fts_parent;
    return entry->fts_level == 0 ? "" : entry->fts_path + top->fts_pathlen - top->fts_namelen;
}

/* A name that several files use, as in a pipeline of models, gets its file's path in front. */
static bool qualify_names(source *self, pl_error *error) {
    pl_checkpoint *all = &self->checkpoint;
    bool *shared = source_keeps(self, calloc(all->count, sizeof *shared), error);
    if (!shared)
        return false;
    for (size_t i = 1; i < all->count; i++)
        if (all->by_name[i]->dtype != PL_NO_TENSOR &&
            strcmp(all->by_name[i - 1]->name, all->by_name[i]->name) == 0)
            shared[all->by_name[i - 1] - all->parts] = shared[all->by_name[i] - all->parts] = true;
    pl_part *part = all->parts;
    for (const pl_file *file = all->files; file < all->files + all->file_count; file++) {
        for (const pl_part *end = part + file->parts; part < end; part++) {
            char *name;
            if (!shared[part - all->parts])
                continue;
            if (asprintf(&name, "%s:%s", file->path, part->name) < 0 ||
                !(part->name = source_keeps(self, name, error)))
                return pl_no_memory(error);
        }
    }
    return pl_sort_parts(all, PULSE_ERROR_CORRUPT, error);
}

bool finish_source(source *self, pl_error *error) {
    self->checkpoint = (pl_checkpoint){.parts = (pl_part *)self->parts.data,
                                       .count = self->parts.size / sizeof(pl_part),
                                       .files = (pl_file *)self->files.data,
                                       .file_count = self->files.size / sizeof(pl_file)};
    self->parts = self->files = (pl_store){0};
    pl_error cause = {0};
    if (pl_sort_parts(&self->checkpoint, PULSE_ERROR_CORRUPT, &cause))
        return true;
    return cause.status == PULSE_ERROR_CORRUPT ? qualify_names(self, error) : pl_no_memory(error);
}

bool open_source(source *self, const char *path, pl_error *error) {
    *self = (source){0};
    bool read = is_folder(path)
                    ? add_folder(self, path, false, error)
                    : add_file(self, "", 0, error) && add_contents(self, path, true, error);
    return read && finish_source(self, error);
}

void close_source(source *self) {
    for (size_t i = 0; i < self->stores.size / sizeof(pl_store *); i++)
        pl_store_close(((pl_store **)self->stores.data)[i]);
    for (size_t i = 0; i < self->owned.size / sizeof(void *); i++)
        free(((void **)self->owned.data)[i]);
    pl_checkpoint_free(&self->checkpoint);
    pl_store_close(&self->parts);
    pl_store_close(&self->files);
    pl_store_close(&self->stores);
    pl_store_close(&self->owned);
}
