#include "shard_index.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "json_guard.h"
#include "key_set.h"
#include "paths.h"

bool is_model_shard(const char *path) {
    int end = 0;
    (void)sscanf(path, "model-%*[0-9]%n-of-%*[0-9]%n", &end, &end);
    return strcmp(path, "model.safetensors") == 0 ||
           (end > 0 && strcmp(path + end, ".safetensors") == 0);
}

/* This holds the parts of a file name such as model-00002-of-00005.safetensors. */
typedef struct shard_name {
    int start; /* "-00002-of-00005" lies from `start` to `end` in the path. */
    int end;
    int digits; /* The shard's number has this many digits. */
    unsigned long number;
    unsigned long total;
} shard_name;

static bool parse_shard_name(const char *path, shard_name *shard) {
    for (const char *at = basename(path); has_tensors(path) && (at = strchr(at, '-')); at++) {
        int middle = 0;
        int end = 0;
        (void)sscanf(at, "-%*9[0-9]%n-of-%*9[0-9]%n", &middle, &end);
        if (end == 0 || at[end] != '.')
            continue;
        *shard = (shard_name){(int)(at - path), (int)(at - path) + end, middle - 1,
                              strtoul(at + 1, NULL, 10),
                              strtoul(at + middle + strlen("-of-"), NULL, 10)};
        return true;
    }
    return false;
}

void unsharded_name(const char *name, char whole[NAME_MAX + 1]) {
    shard_name shard;
    if (!parse_shard_name(name, &shard)) {
        snprintf(whole, NAME_MAX + 1, "%s", name);
        return;
    }
    /* Some models name their shards model.safetensors-00001-of-00002.safetensors. */
    snprintf(whole, NAME_MAX + 1, "%.*s", shard.start, name);
    if (!has_tensors(whole))
        snprintf(whole, NAME_MAX + 1, "%.*s%s", shard.start, name, name + shard.end);
}

json_t *read_weight_map(const pl_store *file, pl_error *error) {
    char *text = read_text(file, error);
    if (!text)
        return NULL;
    json_error_t cause;
    json_t *index = parse_like_python(text, file->size, &cause);
    json_t *map = json_object_get(index, "weight_map");
    const char *fault = !index                       ? cause.text
                        : json_object_size(map) == 0 ? "it has no weight_map, or an empty one"
                                                     : NULL;
    const char *tensor;
    json_t *shard;
    json_object_foreach(map, tensor, shard) {
        if (!json_is_string(shard) || strlen(json_string_value(shard)) != json_string_length(shard))
            fault = "its weight_map has a value that is no file name";
    }
    if (fault)
        pl_fail(error, PULSE_ERROR_CORRUPT, "%s is not an index that loaders can read: %s",
                pl_brief(file->path), fault);
    map = fault ? NULL : json_incref(map);
    json_decref(index);
    free(text);
    return map;
}

/* Returns where ".index" starts in NAME.safetensors.index.json, or in a variant's index such as
 * NAME.safetensors.index.fp16.json. For any other path, NULL. */
static const char *index_suffix(const char *path) {
    const char *suffix = strstr(basename(path), ".safetensors.index.");
    return suffix && !is_hidden(path) && strcmp(strrchr(path, '.'), ".json") == 0
               ? suffix + strlen(".safetensors")
               : NULL;
}

bool is_shard_index(const char *path) {
    return index_suffix(path) != NULL;
}

typedef struct index_check {
    const pl_checkpoint *checkpoint;
    const char *path; /* The index's path in the checkpoint. */
    const pl_store *file;
    json_t *map;
} index_check;

/* Writes a shard's path in the checkpoint, and returns whether the checkpoint has it. */
static bool find_shard(const index_check *self, const json_t *name, char path[PATH_MAX]) {
    const char *shard = json_string_value(name);
    while (strncmp(shard, "./", 2) == 0)
        shard += 2;
    snprintf(path, PATH_MAX, "%.*s%s", (int)(basename(self->path) - self->path), self->path, shard);
    return has_tensors(path) && pl_has_file(self->checkpoint, path);
}

/* A tensor whose name several files use has its file's path in front. */
static bool check_tensor(const index_check *self, const char *tensor, const char *shard,
                         pl_error *error) {
    char *qualified;
    if (asprintf(&qualified, "%s:%s", shard, tensor) < 0)
        return pl_no_memory(error);
    const pl_part *part = pl_find_namesake(self->checkpoint, &(pl_part){qualified, PULSE_U8});
    free(qualified);
    part = part ? part : pl_find_namesake(self->checkpoint, &(pl_part){tensor, PULSE_U8});
    size_t folder_length = strlen(self->file->path) - strlen(self->path);
    return (part && strcmp(part->file->path + folder_length, shard) == 0) ||
           pl_fail(error, PULSE_ERROR_CORRUPT, "%s puts tensor \"%s\" in \"%s\", which lacks it",
                   pl_brief(self->file->path), pl_brief(tensor), pl_brief(shard));
}

static bool is_same_set(const char *left, const char *right) {
    shard_name a;
    shard_name b;
    return parse_shard_name(left, &a) && parse_shard_name(right, &b) && a.start == b.start &&
           a.total == b.total && strncmp(left, right, (size_t)a.start) == 0 &&
           strcmp(left + a.end, right + b.end) == 0;
}

/* Loaders open only the shards that the index names, and make up the weights that they miss. */
static bool check_all_named(const index_check *self, const key_set *named, const char *one_shard,
                            pl_error *error) {
    for (size_t i = 0; i < self->checkpoint->file_count; i++) {
        const pl_file *file = &self->checkpoint->files[i];
        if (file->parts > 1 && is_same_set(file->path, one_shard) &&
            !has_key(named, text_key(file->path)))
            return pl_fail(error, PULSE_ERROR_CORRUPT, "%s names no tensor of the shard \"%s\"",
                           pl_brief(self->file->path), pl_brief(file->path));
    }
    return true;
}

/* A model that was saved in shards and then as one file keeps an index that loaders ignore. */
static bool is_left_over(const index_check *self) {
    char path[PATH_MAX];
    const char *tensor;
    json_t *shard;
    json_object_foreach(self->map, tensor, shard) {
        if (find_shard(self, shard, path))
            return false;
    }
    snprintf(path, sizeof path, "%.*s", (int)(index_suffix(self->path) - self->path), self->path);
    return pl_has_file(self->checkpoint, path);
}

static bool check_map(const index_check *self, pl_error *error) {
    key_set named = {0};
    bool done = true;
    char path[PATH_MAX] = "";
    const char *tensor;
    json_t *shard;
    json_object_foreach(self->map, tensor, shard) {
        done = done &&
               (find_shard(self, shard, path) ||
                pl_fail(error, PULSE_ERROR_CORRUPT,
                        "%s names the shard \"%s\", which is missing; try again once the "
                        "checkpoint is complete",
                        pl_brief(self->file->path), pl_brief(json_string_value(shard)))) &&
               check_tensor(self, tensor, path, error) && add_key(&named, text_key(path), error);
    }
    sort_keys(&named);
    done = done && check_all_named(self, &named, path, error);
    free_keys(&named);
    return done;
}

static bool check_index(const pl_checkpoint *checkpoint, const char *path, const pl_store *file,
                        pl_error *error) {
    const index_check self = {checkpoint, path, file, read_weight_map(file, error)};
    bool done = self.map && (is_left_over(&self) || check_map(&self, error));
    json_decref(self.map);
    return done;
}

/* Writes the path of another shard of the same set, and returns whether the checkpoint has it. */
static bool has_sibling(const pl_checkpoint *checkpoint, const char *path, const shard_name *shard,
                        unsigned long number, char sibling[PATH_MAX]) {
    snprintf(sibling, PATH_MAX, "%.*s-%0*lu%s", shard->start, path, shard->digits, number,
             path + shard->start + 1 + shard->digits);
    if (pl_has_file(checkpoint, sibling))
        return true;
    char unpadded[PATH_MAX];
    snprintf(unpadded, PATH_MAX, "%.*s-%lu%s", shard->start, path, number,
             path + shard->start + 1 + shard->digits);
    return pl_has_file(checkpoint, unpadded);
}

/* save_pretrained writes the index last, so during a save only the names show what is missing. A
 * set is complete if each shard has both its neighbours. Some sets count from 0 to N - 1. */
static bool check_neighbours(const pl_checkpoint *checkpoint, const char *folder, const char *path,
                             pl_error *error) {
    shard_name shard;
    char other[PATH_MAX];
    if (is_hidden(path) || !parse_shard_name(path, &shard))
        return true;
    unsigned long next = shard.number + 1 + has_sibling(checkpoint, path, &shard, 0, other);
    return ((shard.number <= 1 || has_sibling(checkpoint, path, &shard, shard.number - 1, other)) &&
            (next > shard.total ||
             has_sibling(checkpoint, path, &shard, shard.number + 1, other))) ||
           pl_fail(error, PULSE_ERROR_CORRUPT,
                   "%s lacks the shard \"%s\"; try again once the checkpoint is complete",
                   pl_brief(folder), pl_brief(other));
}

bool check_shards(const pl_checkpoint *checkpoint, const char *folder, pl_error *error) {
    const pl_part *parts = checkpoint->parts;
    for (size_t i = 0; i < checkpoint->file_count; parts += checkpoint->files[i++].parts) {
        const pl_file *file = &checkpoint->files[i];
        if (file->parts > 0 && index_suffix(file->path) &&
            !check_index(checkpoint, file->path, parts->file, error))
            return false;
    }
    for (size_t i = 0; i < checkpoint->file_count; i++)
        if (!check_neighbours(checkpoint, folder, checkpoint->files[i].path, error))
            return false;
    return true;
}
