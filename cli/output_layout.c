#include "output_layout.h"

#include <dirent.h>
#include <errno.h>
#include <sys/stat.h>

#include "paths.h"
#include "safetensors.h"
#include "shard_index.h"
#include "sync/notes.h"

static bool layout_fits(const pl_checkpoint *layout, const pl_checkpoint *weights) {
    if (!layout || pl_tensor_count(layout) != pl_tensor_count(weights))
        return false;
    for (size_t i = 0; i < weights->count; i++) {
        const pl_part *place = pl_find_match(layout, &weights->parts[i]);
        if (!place || !pl_has_shape_of(place, &weights->parts[i]))
            return false;
    }
    return true;
}

static bool copy_layout(patch_stack *self, pl_error *error) {
    const pl_checkpoint *layout = self->layout;
    const pl_part *part = layout->parts;
    for (const pl_file *file = layout->files; file < layout->files + layout->file_count; file++) {
        if (!add_file(&self->result, file->path, file->flags, error))
            return false;
        for (const pl_part *end = part + file->parts; part < end; part++)
            if (!add_part(&self->result,
                          part->dtype == PL_NO_TENSOR ? *part : *pl_find_match(self->top, part),
                          error))
                return false;
    }
    return true;
}

/* Names the one file that replaces a folder's safetensors files, so that the loader that found them
 * finds it too. A lone file keeps its name, and a set of shards loses its numbers. */
static bool add_weights_file(source *result, const char *folder, const char *usual,
                             pl_error *error) {
    DIR *listing = opendir(folder);
    if (!listing)
        return errno == ENOENT ? add_file(result, usual, 0, error)
                               : pl_fail_on(error, "read", folder);
    char first[NAME_MAX + 1] = "";
    char whole[NAME_MAX + 1] = "";
    size_t found = 0;
    bool is_one_set = true;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        if (!has_tensors(entry->d_name))
            continue;
        char each[NAME_MAX + 1];
        unsharded_name(entry->d_name, each);
        if (found++ == 0) {
            memcpy(first, entry->d_name, strlen(entry->d_name) + 1);
            memcpy(whole, each, strlen(each) + 1);
        }
        is_one_set &= strcmp(each, whole) == 0;
    }
    closedir(listing);
    const char *name = found == 1 ? first : whole;
    if (found == 0 || !is_one_set || is_model_shard(name))
        name = usual;
    return add_file(result, name, 0, error);
}

static bool exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

/* Begins a folder, up to its weights' file. A side file that the worker has stays its own. */
static bool add_folder(source *result, const pulse_patch *side_files, const char *folder,
                       pl_error *error) {
    const char *usual = "model.safetensors";
    bool done = add_file(result, "", PL_IS_FOLDER, error);
    for (size_t i = 0; done && side_files && i < side_files->tensor_count; i++) {
        const pl_part *file = side_files->tensors[i];
        char path[PATH_MAX];
        if (file->dtype != PULSE_U8 || !file->name[0] || strchr(file->name, '/') ||
            is_hidden(file->name) || strstr(file->name, ".safetensors"))
            return pl_damaged(&side_files->store, "a file's name or type", error);
        if (strcmp(file->name, "adapter_config.json") == 0)
            usual = "adapter_model.safetensors";
        if (!join_path(path, folder, file->name) || !exists(path))
            done = add_file(result, file->name, 0, error) && add_raw_bytes(result, *file, error);
    }
    return done && add_weights_file(result, folder, usual, error);
}

bool lay_out_result(patch_stack *self, const pl_chain *chain, const char *target, pl_error *error) {
    source *result = &self->result;
    self->has_new_header = !layout_fits(self->layout, self->top);
    if (!self->has_new_header)
        return copy_layout(self, error) && finish_source(result, error);
    const bool may_be_folder = is_folder(target) || !(exists(target) || has_tensors(target));
    if (chain && may_be_folder && !pl_open_side_files(chain, &self->side_files, error))
        return false;
    return (is_folder(target) || self->side_files
                ? add_folder(result, self->side_files, target, error)
                : add_file(result, "", 0, error)) &&
           lay_out_safetensors(result, self->top, error) && finish_source(result, error);
}
