#include "run_output.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "export.h"
#include "folder_swap.h"
#include "kept_tensors.h"
#include "messages.h"
#include "paths.h"
#include "read_checkpoint.h"
#include "safetensors.h"
#include "saved_names.h"
#include "shard_index.h"

static const char ADAPTER[] = "adapter_model.safetensors";

typedef struct output {
    const request *asked;
    json_t *frozen;
    json_t *renamed;
    source pulled;
    source old;
    source all; /* the pulled tensors, and the old ones that stay */
    /* In a folder: the model's file, and the files that it replaces. */
    char name[NAME_MAX + 1];
    listing weights;
    bool has_shards; /* or an index, so more than one file changes */
    key_set replaced;
    char path[PATH_MAX]; /* the file to write, or with shards the folder */
    bool is_recognized;  /* the file that is being looked at has one of the run's tensors */
} output;

static bool add_pulled(source *to, const pl_declared *tensor, float *values, const json_t *renamed,
                       pl_error *error) {
    const int ndim = (int)json_array_size(json_object_get(tensor->record, "shape"));
    for (size_t i = 0; saved_name(tensor, i, renamed); i++)
        if (!add_part(to,
                      (pl_part){saved_name(tensor, i, renamed), PULSE_F32, .count = tensor->count,
                                .ndim = ndim, .shape = tensor->whole.whole,
                                .data = (uint8_t *)values},
                      error))
            return false;
    return true;
}

static bool add_model(source *to, const run_model *model, const json_t *renamed, pl_error *error) {
    const pl_manifest *manifest = &model->run->manifest;
    bool done = add_file(to, "", 0, error);
    for (size_t i = 0; done && i < manifest->tensor_count; i++)
        done = add_pulled(to, &manifest->tensors[i], model->tensors[i].shard.theta, renamed, error);
    for (size_t i = 0; done && i < manifest->buffer_count; i++)
        done = add_pulled(to, &manifest->buffers[i], model->buffers[i].shard.local, renamed, error);
    return done;
}

static bool list_pulled(output *self, const run_model *model, pl_error *error) {
    close_source(&self->pulled);
    self->pulled = (source){0};
    return add_model(&self->pulled, model, self->renamed, error) &&
           finish_source(&self->pulled, error);
}

/* ---- Finding the model in a folder ----------------------------------------------------------- */

static bool recognize(void *context, const pl_part *tensor, const char *dtype, pl_error *error) {
    (void)dtype;
    (void)error;
    output *self = context;
    self->is_recognized |= pl_find_namesake(&self->pulled.checkpoint, tensor) ||
                           json_object_get(self->frozen, tensor->name);
    return true;
}

static bool has_model(output *self, const char *folder, const char *name) {
    char path[PATH_MAX];
    pl_store file = {0};
    self->is_recognized = false;
    if (join_path(path, folder, name) && pl_store_open(&file, path, &(pl_error){0}))
        visit_tensors(&file, recognize, self, &(pl_error){0});
    pl_store_close(&file);
    return self->is_recognized;
}

static bool exists_in(const char *folder, const char *name, struct stat *status) {
    char path[PATH_MAX];
    return join_path(path, folder, name) && lstat(path, status) == 0;
}

/* Loaders look for the usual name first. Without it, the model is the one file or set of shards
 * that has the run's tensors. */
static bool choose_name(output *self, const char *folder, struct dirent **files, int count,
                        pl_error *error) {
    struct stat status;
    const char *usual =
        exists_in(folder, "adapter_config.json", &status) ? ADAPTER : "model.safetensors";
    char each[NAME_MAX + 1];
    bool has_usual = false;
    bool has_several = false;
    for (int i = 0; i < count; i++) {
        unsharded_name(files[i]->d_name, each);
        has_usual |= strcmp(each, usual) == 0;
        if (strcmp(each, self->name) == 0 || !has_model(self, folder, files[i]->d_name))
            continue;
        has_several |= self->name[0] != 0;
        memcpy(self->name, each, sizeof each);
    }
    if (has_usual || !self->name[0])
        snprintf(self->name, sizeof self->name, "%s", usual);
    return has_usual || !has_several ||
           pl_fail(error, PULSE_ERROR_CONFLICT,
                   "several models in %s have the run's tensors; name the file to write",
                   pl_brief(folder));
}

static bool replace(output *self, const char *folder, const char *name, pl_error *error) {
    struct stat status;
    if (!exists_in(folder, name, &status))
        return true;
    self->has_shards |= strcmp(name, self->name) != 0;
    return add_key(&self->replaced, file_key(name, &status), error) &&
           (!has_tensors(name) || add_path(&self->weights.taken, name, error));
}

static int is_weights_file(const struct dirent *entry) {
    return has_tensors(entry->d_name) && !is_hidden(entry->d_name);
}

static bool find_model_files(output *self, const char *folder, pl_error *error) {
    struct dirent **files;
    const int count = scandir(folder, &files, is_weights_file, alphasort);
    if (count < 0)
        return pl_fail_on(error, "read", folder);
    bool done = choose_name(self, folder, files, count, error);
    char name[NAME_MAX + sizeof ".index.json"];
    for (int i = 0; i < count; i++) {
        unsharded_name(files[i]->d_name, name);
        done = done &&
               (strcmp(name, self->name) != 0 || replace(self, folder, files[i]->d_name, error));
        free(files[i]);
    }
    free((void *)files);
    snprintf(name, sizeof name, "%s.index.json", self->name);
    return done && replace(self, folder, name, error);
}

/* ---- Writing --------------------------------------------------------------------------------- */

static bool open_old_file(output *self, pl_error *error) {
    struct stat status;
    struct stat link;
    if (lstat(self->path, &link) != 0)
        return true;
    return add_key(&self->replaced, file_key("", &link), error) &&
           (stat(self->path, &status) != 0 || !S_ISREG(status.st_mode) || status.st_size == 0 ||
            open_source(&self->old, self->path, &(selection){0}, error));
}

/* A folder is swapped only if its model has several files, which must all go at once. */
static bool open_old(output *self, pl_error *error) {
    const char *out = self->asked->paths[1];
    if (!out[0])
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "the output's path is empty");
    if (!finish_killed_swap(out, error) ||
        (out[strlen(out) - 1] == '/' && !pl_make_folder(out, error)) ||
        (is_folder(out) && !find_model_files(self, out, error)))
        return false;
    if (!join_path(self->path, out, self->has_shards ? "" : self->name))
        return pl_fail_on(error, "write", out);
    if (self->has_shards && lies_in(self->asked->paths[0], out))
        return pl_fail(error, PULSE_ERROR_CONFLICT,
                       "the run lies inside %s; pull to another folder", pl_brief(out));
    pl_error cause = {0};
    if (!self->has_shards)
        open_old_file(self, &cause);
    else if (self->weights.taken.size > 0)
        open_listed(&self->old, out, &self->weights, &cause);
    sort_keys(&self->replaced);
    if (cause.status != PULSE_ERROR_CORRUPT)
        return cause.status == PULSE_OK || pl_fail(error, cause.status, "%s", cause.text);
    close_source(&self->old);
    self->old = (source){0};
    return self->asked->force || pl_fail(error, PULSE_ERROR_CONFLICT,
                                         "%.240s; move it, or add --force to lose it", cause.text);
}

/* An adapter's file has other names than its model, and is whole without the frozen weights. */
static bool adopt_adapter_names(output *self, const run_model *model, pl_error *error) {
    if (strcmp(basename(self->path), ADAPTER) != 0)
        return true;
    json_object_update_new(self->renamed,
                           match_adapter_names(&model->run->manifest, &self->old.checkpoint));
    if (json_object_size(self->renamed) > 0)
        json_object_clear(self->frozen);
    return list_pulled(self, model, error);
}

static bool write_all(output *self, pulse_sync *sync, pl_error *error) {
    const char *run = self->asked->paths[0];
    patch_stack stack = start_patch_stack(NULL);
    destination out = {self->path, &stack, .replaces = &self->replaced};
    char manifest[PATH_MAX];
    if (!pl_is_url(run) && join_path(manifest, run, PL_MANIFEST_PATH)) {
        narrow_to_path(&out.readers, run);
        narrow_to_path(&out.readers, manifest);
        narrow_to_parents(&out.readers, run, self->asked->paths[1]);
    }
    const bool done = (!self->has_shards || add_file(&stack.result, "", PL_IS_FOLDER, error)) &&
                      add_file(&stack.result, self->has_shards ? self->name : "", 0, error) &&
                      lay_out_safetensors(&stack.result, &self->all.checkpoint, error) &&
                      finish_source(&stack.result, error) && write_output(sync, &out, error);
    free_patch_stack(&stack);
    return done;
}

bool write_run_output(pulse_sync *sync, const request *asked, const run_model *model, bool warns,
                      pl_error *error) {
    const pl_manifest *manifest = &model->run->manifest;
    output self = {asked, list_frozen(manifest), json_object()};
    tensor_merge merge = {
        manifest,  self.frozen, self.renamed, &self.pulled.checkpoint, &self.old.checkpoint,
        self.path, asked->force};
    const bool done = list_pulled(&self, model, error) && open_old(&self, error) &&
                      adopt_adapter_names(&self, model, error) &&
                      add_model(&self.all, model, self.renamed, error) &&
                      add_kept_tensors(&merge, &self.all, error) &&
                      finish_source(&self.all, error) && write_all(&self, sync, error);
    if (done && warns && merge.missing > 0)
        print_error("%s is not the whole model: it lacks %zu frozen weight%s \"%s\", which a run "
                    "does not store. Pull into a copy of the model that the sites started from, "
                    "or of its saved adapter",
                    asked->paths[1], merge.missing, merge.missing == 1 ? "," : "s, such as",
                    merge.first_missing);
    close_source(&self.all);
    close_source(&self.old);
    close_source(&self.pulled);
    free_listing(&self.weights);
    free_keys(&self.replaced);
    json_decref(self.frozen);
    json_decref(self.renamed);
    return done;
}
