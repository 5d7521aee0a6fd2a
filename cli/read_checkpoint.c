#include "read_checkpoint.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "model_names.h"
#include "paths.h"
#include "safetensors.h"

static bool add_contents(source *self, const char *path, bool is_safetensors, pl_error *error) {
    pl_store *store = free_with_source(self, calloc(1, sizeof *store), error);
    if (!store || !pl_store_append(&self->stores, &store, sizeof(pl_store *), error) ||
        !pl_store_open(store, path, error))
        return false;
    return is_safetensors
               ? read_safetensors(self, store, error)
               : add_raw_bytes(self, (pl_part){.count = store->size, .file = store}, error);
}

/* Symbolic links are followed, because Hugging Face's cache is made of them. */
static bool add_entry(source *self, const char *folder, const char *listed, pl_error *error) {
    char path[PATH_MAX];
    char full_path[PATH_MAX];
    struct stat status;
    if (unlist_path(path, listed))
        return add_file(self, path, PL_IS_FOLDER, error);
    if (!join_path(full_path, folder, path))
        return pl_fail_on(error, "read", folder);
    if (stat(full_path, &status) != 0)
        return errno == ENOENT && lstat(full_path, &status) == 0
                   ? pl_fail(error, PULSE_ERROR_IO, "%s is a link to nothing", pl_brief(full_path))
                   : pl_fail_on(error, "read", full_path);
    return add_file(self, path, status.st_mode & S_IXUSR ? PL_IS_EXECUTABLE : 0, error) &&
           add_contents(self, full_path, has_tensors(path), error);
}

static bool refuse_without_model(const char *folder, const listing *files, pl_error *error) {
    char path[PATH_MAX];
    for (const char *each = NULL; (each = next_path(&files->left_out, each));)
        if (unlist_path(path, each) && is_saved_step(path))
            return pl_fail(error, PULSE_ERROR_CORRUPT,
                           "%s holds no .safetensors file of its own; name one of its steps, such "
                           "as \"%s\"",
                           pl_brief(folder), pl_brief(path));
    return pl_fail(error, PULSE_ERROR_CORRUPT, "%s holds no .safetensors file", pl_brief(folder));
}

bool open_listed(source *self, const char *folder, const listing *files, pl_error *error) {
    *self = (source){0};
    bool going = add_file(self, "", PL_IS_FOLDER, error);
    bool found = false;
    for (const char *each = NULL; going && (each = next_path(&files->taken, each));) {
        going = add_entry(self, folder, each, error);
        found |= has_tensors(each);
    }
    return going && (found || refuse_without_model(folder, files, error)) &&
           finish_source(self, error);
}

bool open_source(source *self, const char *path, const selection *wanted, pl_error *error) {
    *self = (source){0};
    if (!is_folder(path))
        return add_file(self, "", 0, error) && add_contents(self, path, true, error) &&
               finish_source(self, error);
    listing files;
    bool done = select_files(path, wanted, &files, error) && open_listed(self, path, &files, error);
    free_listing(&files);
    return done;
}
