#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "run/snapshot.h"

enum {
    DOWNLOADS = 4, /* at once */
    MOST_RANKS = 1 << 20
};

/* ---- Finding one ----------------------------------------------------------------------------- */

bool pl_read_index_path(const char *path, pl_snapshot_name *name) {
    return sscanf(path,
                  "snapshots/%15" SCNu64 "-%16" SCNx64 "-%15" SCNu64 "-%15" SCNu64 "-%15" SCNu64,
                  &name->round, &name->tag, &name->process, &name->rank, &name->ranks) == 5 &&
           strcmp(path, pl_index_path(name).text) == 0 && name->round < PL_COUNT_LIMIT &&
           name->rank < name->ranks && name->ranks <= MOST_RANKS;
}

static int latest_first(const void *a, const void *b) {
    const pl_snapshot_name *x = a;
    const pl_snapshot_name *y = b;
    const uint64_t left[] = {y->round, x->tag, x->process, x->ranks, x->rank};
    const uint64_t right[] = {x->round, y->tag, y->process, y->ranks, y->rank};
    for (size_t i = 0; i < sizeof left / sizeof *left; i++)
        if (left[i] != right[i])
            return left[i] < right[i] ? -1 : 1;
    return 0;
}

pl_snapshot_name *pl_list_snapshots(pl_client *client, size_t *count, pl_error *error) {
    json_t *files = pl_carry_out(client, (pl_request){PL_LIST, {"snapshots"}, true}, error);
    pl_snapshot_name *names = files ? calloc(json_array_size(files) + 1, sizeof *names) : NULL;
    size_t found = 0;
    *count = 0;
    for (size_t i = 0; names && i < json_array_size(files); i++)
        found += pl_read_index_path(
            pl_make_path("snapshots/%s", json_string_value(json_array_get(files, i))).text,
            &names[found]);
    json_decref(files);
    if (!names) {
        pl_no_memory(error);
        return NULL;
    }
    qsort(names, found, sizeof *names, latest_first);
    for (size_t i = 0; i < found; i++) {
        pl_snapshot_name last = names[i];
        last.rank = last.ranks - 1;
        if (names[i].rank == 0 && last.rank < found - i &&
            latest_first(&names[i + last.rank], &last) == 0)
            names[(*count)++] = names[i];
    }
    return names;
}

/* Reads one of a part's blocks, and returns its tensor's index, or SIZE_MAX if it is invalid. */
static size_t read_block(const pl_manifest *manifest, const json_t *record, pl_block *block) {
    uint64_t tensor;
    if (!pl_read_count(json_array_get(record, 0), &tensor) || tensor >= manifest->tensor_count)
        return SIZE_MAX;
    *block = manifest->tensors[tensor].whole;
    return pl_read_place(json_array_get(record, 1), block) ? tensor : SIZE_MAX;
}

/* Returns the elements in each of a part's tensors, or 0 if it is invalid. */
static size_t count_elements(const pl_manifest *manifest, const json_t *part) {
    const json_t *blocks = json_object_get(part, "blocks");
    if (pl_flag_in(part, "buffers"))
        return blocks ? 0 : manifest->buffer_elements;
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        pl_block block;
        if (read_block(manifest, json_array_get(blocks, i), &block) == SIZE_MAX ||
            (count += pl_block_count(&block)) > manifest->elements)
            return 0;
    }
    return count;
}

static bool join_index(json_t *joined, const json_t *index, const pl_manifest *manifest,
                       const pl_snapshot_name *name, pl_error *error) {
    const json_t *parts = json_object_get(index, "parts");
    uint64_t bytes = pl_count_in(joined, "bytes");
    if (pl_hex_in(index, "run") != manifest->id || pl_count_in(index, "round") != name->round ||
        pl_count_in(index, "count") > name->round)
        return pl_invalid(pl_index_path(name).text, "it is of another run or round", error);
    for (size_t i = 0; i < json_array_size(parts); i++) {
        json_t *part = json_array_get(parts, i);
        if (count_elements(manifest, part) == 0 ||
            (bytes += pl_count_in(part, "bytes")) >= PL_COUNT_LIMIT)
            return pl_invalid(pl_index_path(name).text, "a part has wrong blocks or sizes", error);
        if (!pl_put(part, "path", json_string(pl_part_path(name, i).text)) ||
            !pl_push(json_object_get(joined, "parts"), json_incref(part)))
            return pl_no_memory(error);
    }
    return (pl_put(joined, "bytes", pl_count(bytes)) &&
            pl_put(joined, "count", pl_count(pl_count_in(index, "count"))) &&
            pl_put(joined, "log_bytes", pl_count(pl_count_in(index, "log_bytes")))) ||
           pl_no_memory(error);
}

json_t *pl_fetch_index(pl_client *client, const pl_manifest *manifest, pl_snapshot_name name,
                       pl_error *error) {
    json_t *joined = json_pack("{sI s[]}", "round", (json_int_t)name.round, "parts");
    for (name.rank = 0; name.rank < name.ranks && error->status == PULSE_OK; name.rank++) {
        pl_request request = pl_read_document(pl_index_path(&name));
        request.is_bulky = true;
        json_t *index = pl_carry_out(client, request, error);
        if (index)
            join_index(joined, index, manifest, &name, error);
        json_decref(index);
    }
    if (error->status == PULSE_OK)
        return joined;
    json_decref(joined);
    return NULL;
}

/* ---- Loading it ------------------------------------------------------------------------------ */

typedef struct loading {
    const pl_manifest *manifest;
    const pl_model *model;
    pl_loaded_snapshot *into;
    size_t *filled; /* elements of each tensor, and then of the buffers */
    pulse_sync *sync;
} loading;

static bool make_room(loading *self, bool in_place, pl_error *error) {
    const pl_model *model = self->model;
    pl_loaded_snapshot *into = self->into;
    size_t total = self->manifest->buffer_elements + 1;
    for (size_t i = 0; !in_place && i < model->count; i++)
        total += 2 * pl_block_count(&model->blocks[i]);
    into->theta = (float **)calloc(model->count + 1, 2 * sizeof(float *));
    into->buffers = into->memory = calloc(total, sizeof(float));
    self->filled = calloc(model->count + 1, sizeof(size_t));
    if (!into->theta || !into->memory || !self->filled)
        return pl_no_memory(error);
    into->momentum = into->theta + model->count;
    float *next = into->memory + self->manifest->buffer_elements;
    for (size_t i = 0; i < model->count; i++) {
        const size_t count = in_place ? 0 : pl_block_count(&model->blocks[i]);
        into->theta[i] = in_place ? model->shards[i].theta : next;
        into->momentum[i] = in_place ? model->shards[i].momentum : next + count;
        next += 2 * count;
    }
    return pl_succeeds(pulse_sync_create(0, &self->sync), error);
}

/* Copies what this rank holds of a part's blocks, and counts it. Without `values` it only
 * counts. */
static size_t scatter(loading *self, const json_t *blocks, const float *values, size_t count) {
    size_t held = 0;
    for (size_t i = 0, start = 0; i < json_array_size(blocks); i++) {
        pl_block block;
        const size_t tensor = read_block(self->manifest, json_array_get(blocks, i), &block);
        if (tensor == SIZE_MAX)
            return 0;
        const size_t size = pl_block_count(&block);
        const size_t common = pl_common_count(&block, &self->model->blocks[tensor]);
        for (size_t at = 0; values && common > 0 && at < size;) {
            const pl_stretch stretch = pl_find_stretch(&block, at, &self->model->blocks[tensor]);
            for (int k = 0; k < 2 && stretch.inside; k++)
                memcpy((k ? self->into->momentum : self->into->theta)[tensor] + stretch.target,
                       values + (size_t)k * count + start + at, stretch.count * sizeof(float));
            at += stretch.count;
        }
        self->filled[tensor] += values ? common : 0;
        held += common;
        start += size;
    }
    return held;
}

bool pl_decode_part(pulse_sync *sync, const json_t *part, pl_span bytes, float *values,
                    size_t count, pl_error *error) {
    const bool has_blocks = json_object_get(part, "blocks") != NULL;
    const pulse_tensor tensors[] = {{has_blocks ? "theta" : "buffers", values, count, PULSE_F32},
                                    {"momentum", values + count, count, PULSE_F32}};
    pulse_patch *anchor = NULL;
    pulse_status status = pulse_patch_from_bytes(bytes.data, bytes.size, &anchor);
    if (status == PULSE_OK)
        status = pulse_sync_apply(sync, anchor, tensors, has_blocks ? 2 : 1);
    if (status == PULSE_ERROR_MEMORY)
        pl_no_memory(error);
    else if (status != PULSE_OK && status != PULSE_ERROR_REPEATED)
        pl_invalid(pl_text_in(part, "path"), pulse_last_error(), error);
    pulse_patch_destroy(anchor);
    return error->status == PULSE_OK;
}

static bool take_part(loading *self, const json_t *part, pl_span bytes, pl_error *error) {
    const json_t *blocks = json_object_get(part, "blocks");
    const size_t count = count_elements(self->manifest, part);
    if (blocks && scatter(self, blocks, NULL, count) == 0)
        return true;
    float *values = blocks ? calloc(count + 1, 2 * sizeof(float)) : self->into->buffers;
    if (!values)
        return pl_no_memory(error);
    if (pl_decode_part(self->sync, part, bytes, values, count, error) && blocks)
        scatter(self, blocks, values, count);
    self->filled[self->model->count] += blocks ? 0 : count;
    if (blocks)
        free(values);
    return error->status == PULSE_OK;
}

static bool check_hash(pl_request *request) {
    return XXH3_64bits(request->bytes.data, request->bytes.size) == request->number ||
           pl_fail(&request->error, PULSE_ERROR_CORRUPT, "%s is damaged: its checksum is wrong",
                   request->path.text);
}

/* On the first rank. Keeps the next few parts downloading, and returns the message for this one. */
static pl_rank_message fetch_part(pl_client *client, const json_t *parts, size_t part,
                                  pl_request **requests, pl_error *error) {
    pl_rank_message message = {0};
    pl_lock(client);
    for (size_t i = part > 0 ? part + DOWNLOADS - 1 : 0; i < part + DOWNLOADS; i++) {
        const json_t *next = json_array_get(parts, i);
        pl_release(requests[i % DOWNLOADS]);
        requests[i % DOWNLOADS] =
            next ? pl_submit(client,
                             (pl_request){PL_READ, pl_make_path("%s", pl_text_in(next, "path")),
                                          true, pl_count_in(next, "bytes"),
                                          .expected = pl_count_in(next, "bytes"),
                                          .examine = check_hash, .number = pl_hex_in(next, "hash")})
                 : NULL;
    }
    const pl_request *request = requests[part % DOWNLOADS];
    if (part < json_array_size(parts) && pl_await(client, request, error)) {
        message.head = json_incref(json_array_get(parts, part));
        pl_add_span(&message.parts, request->bytes, error);
    }
    pl_unlock(client);
    return message;
}

static bool check_filled(const loading *self, pl_error *error) {
    const pl_model *model = self->model;
    for (size_t i = 0; i <= model->count; i++)
        if (self->filled[i] != (i < model->count ? pl_block_count(&model->blocks[i])
                                                 : self->manifest->buffer_elements))
            return pl_fail(error, PULSE_ERROR_CORRUPT, "a snapshot does not cover \"%.160s\" once",
                           i < model->count ? model->shards[i].name : "the buffers");
    return true;
}

bool pl_load_snapshot(pl_client *client, pl_ranks *ranks, const pl_manifest *manifest,
                      const pl_model *model, const json_t *index, bool in_place,
                      pl_loaded_snapshot *loaded, pl_error *error) {
    loading self = {manifest, model, loaded};
    pl_request *requests[DOWNLOADS] = {0};
    make_room(&self, in_place, error);
    for (size_t part = 0;; part++) {
        pl_rank_message own = {0};
        if (ranks->rank == 0 && error->status == PULSE_OK)
            own = fetch_part(client, json_object_get(index, "parts"), part, requests, error);
        if (!pl_share(ranks, own, error) || ranks->messages[0].parts.count == 0)
            break;
        take_part(&self, ranks->messages[0].head, ranks->messages[0].parts.items[0], error);
    }
    if (error->status == PULSE_OK) {
        check_filled(&self, error);
        pl_agree(ranks, error);
    }
    pl_lock(client);
    for (int i = 0; i < DOWNLOADS; i++)
        pl_release(requests[i]);
    pl_unlock(client);
    pulse_sync_destroy(self.sync);
    free(self.filled);
    return error->status == PULSE_OK;
}

void pl_free_loaded_snapshot(pl_loaded_snapshot *loaded) {
    free((void *)loaded->theta);
    free(loaded->memory);
    *loaded = (pl_loaded_snapshot){0};
}
