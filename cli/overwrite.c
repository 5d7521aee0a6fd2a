/* Each tensor and file at the output's path is compared with the result that is to be written.
 * Whatever the result does not describe goes on a list of unknowns. The chain's steps are then
 * read, from the latest back, and each takes what it describes off the list. Anything that is left
 * would be lost, so the write is refused. */
#include "overwrite.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "messages.h"
#include "origin.h"
#include "patch_keys.h"
#include "paths.h"
#include "progress.h"
#include "safetensors.h"
#include "selection.h"
#include "shard_index.h"

/* Headers from before Linux 5.8 lack this, though the program may run on a later kernel. */
#ifndef STATX_ATTR_MOUNT_ROOT
#define STATX_ATTR_MOUNT_ROOT 0x2000
#endif

typedef enum unknown_kind {
    OTHER_FILE,
    /* A side file that is not the model's, and that the chain removes. It is deleted only if some
     * step had the same bytes. If none did, it is kept, and is no reason to refuse. */
    EXTRA_FILE,
    /* A shard with a standard name, such as model-00001-of-00002.safetensors. It counts as an
     * earlier sharding of the same model, unless some tensor is in two of the folder's files. */
    MODEL_SHARD,
    /* The same without a readable header. It may be replaced only if the other files have fewer
     * tensors than the result. */
    DAMAGED_SHARD,
    TENSOR,
    PRUNED_TENSOR /* A pull wrote the tensor, from a step that has been pruned since. */
} unknown_kind;

typedef struct unknown {
    unknown_kind kind;
    uint64_t keys[2]; /* Hashes that identify it. It may be replaced if a step has either. */
    uint64_t file_key;
    /* The rest is for the error message. The first three are offsets in overwrite_check.texts. */
    size_t path;
    size_t name;
    size_t dtype;
    size_t count;
} unknown;

/* A file or folder at the output's path. */
typedef struct item {
    const char *full_path;
    const char *path; /* Relative to the checkpoint. */
    const struct stat *status;
    bool was_pulled; /* A pull from this chain wrote it, and it is untouched since. */
    bool was_pruned; /* The step that it was pulled from has been pruned. */
} item;

typedef struct overwrite_check {
    pulse_sync *sync;
    const destination *out;
    const pl_checkpoint *result;
    /* The trainer published tensors from memory, so the chain has no files such as config.json. Any
     * that the folder has, and its subfolders, are the worker's own. */
    bool from_memory;
    uint64_t chain;
    key_set described; /* These keys describe the result. */
    key_set model;     /* The text_keys of the paths that `publish` would take from the folder. */
    replaceable *old;
    pl_store unknowns;
    pl_store texts;
    /* The names of the tensors in the folder's top-level files. */
    key_set top_names;
    size_t tensors;     /* In all files. */
    bool shares_a_name; /* Some tensor's name is in the result too. */
    const item *current;
    size_t clashes; /* This many hidden files stay, though the result has others at their paths. */
    char first_clash[PATH_MAX];
} overwrite_check;

static bool keep_text(overwrite_check *self, const char *text, size_t *offset, pl_error *error) {
    *offset = self->texts.size;
    return pl_store_append(&self->texts, text, strlen(text) + 1, error);
}

static bool is_described(const key_set *keys, const unknown *each) {
    return has_key(keys, each->keys[0]) || has_key(keys, each->keys[1]);
}

/* Lists an unknown of the current item, unless the result describes it. */
static bool add_unknown(overwrite_check *self, unknown each, const char *name, const char *dtype,
                        pl_error *error) {
    return is_described(&self->described, &each) ||
           (keep_text(self, self->current->full_path, &each.path, error) &&
            keep_text(self, name, &each.name, error) &&
            keep_text(self, dtype, &each.dtype, error) &&
            pl_store_append(&self->unknowns, &each, sizeof each, error));
}

/* True for a path that is no part of the folder's model, and is not in the result's way. */
static bool is_extra(const overwrite_check *self, const char *path) {
    char above[PATH_MAX];
    snprintf(above, sizeof above, "%s", path);
    while (to_parent(above))
        if (has_key(&self->described, key_of_path(above, false)))
            return false;
    return path[0] && !self->from_memory && !pl_has_file(self->result, path) &&
           !has_key(&self->model, text_key(path));
}

static bool add_unknown_file(overwrite_check *self, unknown_kind kind, uint64_t key,
                             pl_error *error) {
    const item *file = self->current;
    if (!has_tensors(file->path) && is_extra(self, file->path))
        kind = EXTRA_FILE;
    return add_unknown(self, (unknown){kind, {key, key}, file_key(file->path, file->status)}, "",
                       "", error);
}

static const char *source_name(const overwrite_check *self) {
    return self->out->chain ? "chain" : "patch";
}

static bool refuse_file(const overwrite_check *self, const char *path, pl_error *error) {
    return pl_fail(error, PULSE_ERROR_CONFLICT,
                   "%s is not from the %s, and would be lost; move it, or add --force",
                   pl_brief(path), source_name(self));
}

static bool refuse_tensor(const overwrite_check *self, const char *path, const char *name,
                          const char *dtype, size_t count, pl_error *error) {
    const pl_part *other = pl_find_namesake(self->result, &(pl_part){name, PULSE_U8});
    char clause[96] = "is not";
    if (other && other->count == count)
        snprintf(clause, sizeof clause, "is %.16s, but %s", dtype, pl_dtype_name(other->dtype));
    else if (other)
        snprintf(clause, sizeof clause, "is %zu of %.16s, but %zu of %s", count, dtype,
                 other->count, pl_dtype_name(other->dtype));
    return pl_fail(error, PULSE_ERROR_CONFLICT,
                   "%s: tensor \"%.80s\" %s in the %s; write elsewhere, or add --force to lose it",
                   pl_brief(path), name, clause, source_name(self));
}

static bool check_tensor(void *context, const pl_part *tensor, const char *dtype, pl_error *error) {
    overwrite_check *self = context;
    const item *file = self->current;
    self->tensors++;
    self->shares_a_name |= has_key(&self->described, key_of_name(tensor->name));
    if (!strchr(file->path, '/') && !add_key(&self->top_names, text_key(tensor->name), error))
        return false;
    /* A tensor of a type that pulseloco does not know is read as bytes, with ndim -1. Writing a new
     * header would relabel it as U8, and lose its type. */
    if (tensor->ndim < 0 && self->out->stack->has_new_header &&
        pl_find_namesake(self->result, tensor))
        return refuse_tensor(self, file->full_path, tensor->name, dtype, tensor->count, error);
    uint64_t key = key_of_tensor(tensor);
    const unknown each = {
        file->was_pruned ? PRUNED_TENSOR : TENSOR, {key, key}, .count = tensor->count};
    return add_unknown(self, each, tensor->name, dtype, error);
}

/* True if a single file, whose header cannot be read, is named like a checkpoint or starts like
 * one. */
static bool looks_like_safetensors(const pl_store *file) {
    const char *extension = strrchr(basename(file->path), '.');
    uint8_t start[9];
    return !extension || strcmp(extension, ".safetensors") == 0 || file->size == 0 ||
           (pl_store_read(file, 0, sizeof start, start, &(pl_error){0}) && start[7] == 0 &&
            start[8] == '{');
}

/* Without a readable header, only a file's name can show that it is a damaged copy of the model. */
static bool check_damaged(overwrite_check *self, const pl_store *store, pl_error *error) {
    const item *file = self->current;
    bool is_shard = self->from_memory && is_model_shard(file->path);
    if (is_another_format(store) || (!file->path[0] && !looks_like_safetensors(store)) ||
        (self->from_memory && file->path[0] && !is_shard))
        return refuse_file(self, file->full_path, error);
    return add_unknown_file(self, is_shard ? DAMAGED_SHARD : OTHER_FILE,
                            key_of_path(file->path, false), error);
}

static bool check_safetensors(overwrite_check *self, const pl_store *store, pl_error *error) {
    const item *file = self->current;
    size_t before = self->tensors;
    pl_error cause = {0};
    if (!visit_tensors(store, check_tensor, self, &cause) && cause.status != PULSE_ERROR_CORRUPT)
        return pl_fail(error, cause.status, "%s", cause.text);
    if (file->was_pulled)
        return true;
    if (cause.status == PULSE_ERROR_CORRUPT)
        return check_damaged(self, store, error);
    bool is_shard = is_model_shard(file->path) && self->tensors > before;
    return add_unknown_file(self, is_shard ? MODEL_SHARD : OTHER_FILE,
                            key_of_path(file->path, false), error);
}

/* A side file that the result lacks may be removed if a step had it, byte for byte. So may an index
 * that names only the chain's tensors. */
static bool check_side_file(overwrite_check *self, const pl_store *store, pl_error *error) {
    const char *path = self->current->path;
    pl_pair pair = {&(pl_part){.count = store->size, .file = store}};
    bool is_model_index = strcmp(path, MODEL_INDEX) == 0;
    bool is_index = is_model_index || (self->from_memory && is_shard_index(path));
    if (!pl_run_op(self->sync, PL_DIGEST, &pair, 1, NULL, NULL, error))
        return false;
    pl_error cause = {0};
    json_t *map = is_index ? read_weight_map(store, &cause) : NULL;
    if (cause.status != PULSE_OK && cause.status != PULSE_ERROR_CORRUPT)
        return pl_fail(error, cause.status, "%s", cause.text);
    uint64_t key = key_of_side_file(path, store->size, pair.digest);
    bool is_broken_index = self->from_memory && is_model_index && json_object_size(map) == 0;
    bool done = is_broken_index || json_object_size(map) > 0 ||
                add_unknown_file(self, OTHER_FILE, key, error);
    const char *name;
    json_t *shard;
    json_object_foreach(map, name, shard) {
        done = done &&
               add_unknown(self, (unknown){OTHER_FILE, {key, key_of_name(name)}}, "", "", error);
    }
    json_decref(map);
    return done;
}

/* A symbolic link is checked by its target's contents, though only the link would be removed. */
static bool check_contents(overwrite_check *self, const item *file, pl_error *error) {
    bool is_safetensors = !file->path[0] || has_tensors(file->path);
    if (!is_safetensors &&
        (file->was_pulled || has_key(&self->described, key_of_path(file->path, false))))
        return true;
    struct stat status;
    bool exists = stat(file->full_path, &status) == 0;
    if (!exists && !S_ISLNK(file->status->st_mode))
        return true;
    if (!exists || !S_ISREG(status.st_mode))
        return add_unknown_file(self, OTHER_FILE,
                                key_of_path(file->path, exists && S_ISDIR(status.st_mode)), error);
    pl_store store;
    bool done = pl_store_open(&store, file->full_path, error) &&
                (is_safetensors ? check_safetensors : check_side_file)(self, &store, error);
    pl_store_close(&store);
    return done;
}

static bool is_workers_own(const overwrite_check *self, const item *each) {
    const char *path = each->path;
    if (self->out->replaces)
        return !has_key(self->out->replaces, file_key(path, each->status));
    if (!path[0] || pl_has_file(self->result, path))
        return false;
    if (is_hidden(path))
        return !each->was_pulled;
    if (!self->from_memory)
        return is_extra(self, path) && !self->out->force && !each->was_pulled &&
               !has_key(&self->out->stack->removed, text_key(path));
    bool is_stale_index = self->out->stack->has_new_header && is_shard_index(path);
    return strchr(path, '/') || (!has_tensors(path) && !is_stale_index);
}

/* Sets *digest to that of a regular file, if it is as large as `part`. */
static bool hash_if_comparable(const overwrite_check *self, const item *file, const pl_part *part,
                               uint64_t *digest, pl_error *error) {
    if (!part || !S_ISREG(file->status->st_mode) || (size_t)file->status->st_size != part->count ||
        access(file->full_path, R_OK) != 0)
        return true;
    pl_store store;
    pl_pair pair = {&(pl_part){.count = part->count, .file = &store}};
    bool done = pl_store_open(&store, file->full_path, error) &&
                pl_run_op(self->sync, PL_DIGEST, &pair, 1, NULL, NULL, error);
    pl_store_close(&store);
    *digest = pair.digest;
    return done;
}

/* Handles a hidden path that the result has too, where no pull wrote it. It stays the worker's,
 * unless it is the very file that the patch was made from, and that the patch changes. */
static bool check_hidden_clash(overwrite_check *self, const item *each, pl_error *error) {
    char name[PATH_MAX + sizeof "0:"];
    snprintf(name, sizeof name, "0:%s", each->path);
    const pl_part *part = pl_find_namesake(self->result, &(pl_part){name, PL_NO_TENSOR});
    uint64_t digest = UINT64_MAX;
    if (!hash_if_comparable(self, each, part, &digest, error))
        return false;
    bool is_same = part && digest == part->digest;
    if (!is_same && part && part->has_base && digest == part->base_digest)
        return add_key(&self->old->files, file_key(each->path, each->status), error);
    if (!is_same && self->clashes++ == 0)
        snprintf(self->first_clash, sizeof self->first_clash, "%s", each->full_path);
    return add_key(&self->old->yielded, text_key(each->path), error);
}

static void look_up_origin(const overwrite_check *self, item *each) {
    pl_chain *chain = self->out->chain;
    origin from;
    if (!chain || !find_origin(each->full_path, each->path, each->status, self->chain, &from))
        return;
    step_state state = find_step_state(chain, self->chain, from);
    each->was_pulled = state != STEP_UNKNOWN;
    each->was_pruned = state == STEP_PRUNED;
}

/* A folder with entries is checked through those entries, and is removed only if it ends up
 * empty. */
static bool check_item(overwrite_check *self, item each, bool has_children, pl_error *error) {
    look_up_origin(self, &each);
    bool is_subfolder = S_ISDIR(each.status->st_mode);
    if (is_hidden(each.path) && !each.was_pulled && pl_has_file(self->result, each.path) &&
        !(is_subfolder && has_key(&self->described, key_of_path(each.path, true))))
        return check_hidden_clash(self, &each, error);
    if (!has_children && is_workers_own(self, &each))
        return true;
    if (!is_subfolder && !self->old->shard && has_tensors(each.path) &&
        !(self->old->shard = strdup(each.full_path)))
        return pl_no_memory(error);
    self->current = &each;
    bool done =
        add_key(&self->old->files, file_key(each.path, each.status), error) &&
        (self->out->force || self->out->replaces || has_children ||
         (is_subfolder ? add_unknown_file(self, OTHER_FILE, key_of_path(each.path, true), error)
                       : check_contents(self, &each, error)));
    self->current = NULL;
    return done;
}

static bool is_mount_point(const char *folder, const struct stat *status) {
    struct statx more;
    struct stat above;
    char *parent = pl_join(folder, "..");
    bool differs = parent && stat(parent, &above) == 0 && above.st_dev != status->st_dev;
    free(parent);
    /* Only newer kernels report a bind mount from the same file system. */
    return differs || (statx(AT_FDCWD, folder, 0, 0, &more) == 0 &&
                       more.stx_attributes & STATX_ATTR_MOUNT_ROOT);
}

/* The old folder must be emptied after the swap. Linux lets a user neither empty nor move another
 * user's folder without the right to write to it, and a copy would lose its owner. */
static bool check_movable(const item *folder, pl_error *error) {
    return folder->status->st_uid == geteuid() ||
           faccessat(AT_FDCWD, folder->full_path, R_OK | W_OK | X_OK, AT_EACCESS) == 0 ||
           errno != EACCES ||
           pl_fail(error, PULSE_ERROR_CONFLICT,
                   "%s belongs to another user and is not writable, so its files cannot be kept; "
                   "change its owner, or move it",
                   pl_brief(folder->full_path));
}

/* A folder's fts_number is set if it has entries. Its fts_pointer is set if it was reached through
 * a symbolic link. */
static bool check_entry(overwrite_check *self, FTS *tree, FTSENT *entry, pl_error *error) {
    const item each = {entry->fts_path, path_below(entry), entry->fts_statp};
    entry->fts_parent->fts_number = 1;
    switch (entry->fts_info) {
    case FTS_D:
        if (entry->fts_parent->fts_pointer)
            entry->fts_pointer = entry;
        if (!entry->fts_pointer && !check_movable(&each, error))
            return false;
        return entry->fts_level == 0 || entry->fts_pointer ||
               !is_mount_point(each.full_path, each.status) ||
               pl_fail(error, PULSE_ERROR_CONFLICT,
                       "%s is a mount point, so the folder that holds it cannot be replaced",
                       pl_brief(each.full_path));
    case FTS_DP:
        return check_item(self, each, entry->fts_number, error);
    case FTS_DNR:
    case FTS_ERR:
    case FTS_NS:
        errno = entry->fts_errno;
        return errno == ENOENT || pl_fail_on(error, "read", each.full_path);
    default:
        if (entry->fts_info == FTS_SL && !is_hidden(each.path) &&
            has_key(&self->described, key_of_path(each.path, true))) {
            entry->fts_pointer = entry;
            fts_set(tree, entry, FTS_FOLLOW);
        }
        return entry->fts_pointer
                   ? add_key(&self->old->files, file_key(each.path, each.status), error)
                   : check_item(self, each, false, error);
    }
}

static bool list_model(overwrite_check *self, pl_error *error) {
    listing files;
    bool done = select_files(self->out->path, &(selection){0}, &files, error);
    for (const char *each = NULL; done && (each = next_path(&files.taken, each));) {
        char path[PATH_MAX];
        unlist_path(path, each);
        done = add_key(&self->model, text_key(path), error);
    }
    sort_keys(&self->model);
    free_listing(&files);
    return done;
}

static bool check_folder(overwrite_check *self, pl_error *error) {
    const char *path = self->out->path;
    FTS *tree =
        fts_open((char *[]){(char *)path, NULL}, FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, NULL);
    if (!tree)
        return pl_fail_on(error, "read", path);
    bool going = true;
    for (FTSENT *entry; going && (errno = 0, entry = fts_read(tree));)
        going = check_entry(self, tree, entry, error) && check_signal(error);
    going = going && (errno == 0 || pl_fail_on(error, "read", path));
    fts_close(tree);
    return going;
}

/* Drops the unknowns that `keys` describes, and those whose kinds are bits of `kinds`. */
static void drop_unknowns(overwrite_check *self, const key_set *keys, unsigned kinds) {
    unknown *all = (unknown *)self->unknowns.data;
    size_t left = 0;
    for (size_t i = 0; i < self->unknowns.size / sizeof *all; i++)
        if (!(kinds >> all[i].kind & 1) && !is_described(keys, &all[i]))
            all[left++] = all[i];
    self->unknowns.size = left * sizeof *all;
}

static bool search_chain(overwrite_check *self, pl_chain *chain, pl_error *error) {
    bool done = true;
    for (size_t i = chain->count; done && i > 0 && self->unknowns.size > 0; i--) {
        key_set keys = {0};
        pulse_patch *patch = pl_step_open(chain, &chain->steps[i - 1]);
        bool stands_alone = patch && !pl_step_before(chain, &patch->header);
        done = (!patch || describe_patch(&keys, patch, self->out->base, stands_alone, error)) &&
               pl_had_access(chain, error) && check_signal(error);
        drop_unknowns(self, &keys, 0);
        pulse_patch_destroy(patch);
        free_keys(&keys);
    }
    return done;
}

static bool keep_extra_files(overwrite_check *self, pl_error *error) {
    const unknown *all = (unknown *)self->unknowns.data;
    key_set kept = {0};
    bool done = true;
    for (size_t i = 0; done && i < self->unknowns.size / sizeof *all; i++)
        done = all[i].kind != EXTRA_FILE || add_key(&kept, all[i].file_key, error);
    sort_keys(&kept);
    remove_keys(&self->old->files, &kept);
    free_keys(&kept);
    drop_unknowns(self, &(key_set){0}, 1U << EXTRA_FILE);
    return done;
}

static bool resolve_unknowns(overwrite_check *self, pl_error *error) {
    bool has_second_copy = sort_keys(&self->top_names);
    bool lacks_tensors = self->tensors < pl_tensor_count(self->result);
    drop_unknowns(self, &(key_set){0},
                  (has_second_copy ? 0 : 1U << MODEL_SHARD) |
                      (lacks_tensors ? 1U << DAMAGED_SHARD : 0));
    /* A folder that was emptied and used for another model looks like a pruned chain, but the two
     * models then have no tensor in common. */
    if (self->shares_a_name)
        drop_unknowns(self, &(key_set){0}, 1U << PRUNED_TENSOR);
    if ((self->out->chain && !search_chain(self, self->out->chain, error)) ||
        !keep_extra_files(self, error))
        return false;
    if (self->unknowns.size == 0)
        return true;
    const unknown *lost = (unknown *)self->unknowns.data;
    const char *texts = (const char *)self->texts.data;
    return lost->kind < TENSOR ? refuse_file(self, texts + lost->path, error)
                               : refuse_tensor(self, texts + lost->path, texts + lost->name,
                                               texts + lost->dtype, lost->count, error);
}

static bool check_kind(const char *path, const struct stat *status, bool wants_folder,
                       pl_error *error) {
    const pulse_status bad = PULSE_ERROR_CONFLICT;
    if (wants_folder ? !S_ISDIR(status->st_mode) : !S_ISREG(status->st_mode))
        return pl_fail(error, bad, "the checkpoint is a %s, and %s is not",
                       wants_folder ? "folder" : "single file", pl_brief(path));
    if (wants_folder && (lies_in(".", path) || is_mount_point(path, status)))
        return pl_fail(
            error, bad, "%s cannot be replaced at once, as it %s; name a folder inside it",
            pl_brief(path), lies_in(".", path) ? "holds the current folder" : "is a mount point");
    return true;
}

bool check_overwrite(pulse_sync *sync, const destination *out, replaceable *old, pl_error *error) {
    const pulse_patch *last = out->stack->last;
    overwrite_check self = {.sync = sync,
                            .out = out,
                            .result = &out->stack->result.checkpoint,
                            .from_memory = !last || last->result.file_count == 0,
                            .chain = out->chain ? chain_key(out->chain->directory) : 0,
                            .old = old};
    bool wants_folder = self.result->files->flags & PL_IS_FOLDER;
    struct stat name;
    struct stat status;
    if (lstat(out->path, &name) != 0)
        return true;
    bool exists = stat(out->path, &status) == 0;
    if (exists && !check_kind(out->path, &status, wants_folder, error))
        return false;
    if (!self.from_memory && out->chain && lies_in(out->chain->directory, out->path))
        return pl_fail(error, PULSE_ERROR_CONFLICT,
                       "the chain lies inside %s; pull to another folder", pl_brief(out->path));
    bool done = describe_paths(&self.described, self.result, error) &&
                (!last || describe_patch(&self.described, last, out->base, !out->chain, error)) &&
                (wants_folder && exists
                     ? (self.from_memory || list_model(&self, error)) && check_folder(&self, error)
                     : check_item(&self, (item){out->path, "", &name}, false, error)) &&
                resolve_unknowns(&self, error);
    if (done && self.clashes > 0)
        print_error("%s%s kept, though the %s has another version", self.first_clash,
                    self.clashes > 1 ? " and other hidden files are" : " is", source_name(&self));
    sort_keys(&old->files);
    sort_keys(&old->yielded);
    free_keys(&self.model);
    free_keys(&self.described);
    free_keys(&self.top_names);
    pl_store_close(&self.unknowns);
    pl_store_close(&self.texts);
    return done;
}

bool yields_to_worker(const replaceable *old, const char *path) {
    char above[PATH_MAX];
    snprintf(above, sizeof above, "%s", path);
    while (!has_key(&old->yielded, text_key(above)))
        if (!to_parent(above))
            return false;
    return true;
}

void free_replaceable(replaceable *old) {
    free_keys(&old->yielded);
    free_keys(&old->files);
    free(old->shard);
}
