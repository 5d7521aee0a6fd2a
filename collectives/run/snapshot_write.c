#include <stdlib.h>
#include <xxhash.h>

#include "run/snapshot.h"
#include "update/upkeep.h"

enum {
    UPLOADS = 2 /* at once, which leaves some of the link to the rounds */
};

/* ---- Copying --------------------------------------------------------------------------------- */

/* A part that is being filled. The copy has its theta, and then its momentum. */
typedef struct filling {
    pl_snapshot_writer *writer;
    pulse_updater *updater;
    json_t *blocks;
    float *values[2];
    size_t count;
    size_t room;
} filling;

static bool add_part(pl_snapshot_writer *writer, json_t *record, pl_error *error) {
    uint64_t *starts = reallocarray(writer->starts, writer->parts + 2, sizeof *starts);
    writer->starts = starts ? starts : writer->starts;
    if (!pl_push(json_object_get(writer->index, "parts"), record) || !starts)
        return pl_no_memory(error);
    starts[0] = 0;
    starts[++writer->parts] = writer->copy.size;
    return true;
}

static bool end_part(filling *part, pl_error *error) {
    if (part->count == 0)
        return true;
    pl_store *copy = &part->writer->copy;
    bool is_added = pl_store_append(copy, part->values[0], part->count * sizeof(float), error) &&
                    pl_store_append(copy, part->values[1], part->count * sizeof(float), error) &&
                    add_part(part->writer, json_pack("{sO}", "blocks", part->blocks), error);
    json_decref(part->blocks);
    part->blocks = json_array();
    part->count = 0;
    return is_added;
}

static bool add_block(filling *part, size_t tensor, const pulse_shard *shard, const pl_block *block,
                      size_t first, pl_error *error) {
    const size_t count = pl_block_count(block);
    if (part->count + count > PL_PART_ELEMENTS && !end_part(part, error))
        return false;
    for (int i = 0; i < 2; i++) {
        float *grown = reallocarray(part->values[i], PL_MAX(part->room, count), sizeof(float));
        if (!grown)
            return pl_no_memory(error);
        part->values[i] = grown;
        if (!pl_copy_floats(part->updater, grown + part->count,
                            (i ? shard->momentum : shard->theta) + first, count, error))
            return false;
    }
    part->room = PL_MAX(part->room, count);
    part->count += count;
    return pl_push(part->blocks, json_pack("[Io]", (json_int_t)tensor, pl_place_of(block))) ||
           pl_no_memory(error);
}

/* Cuts a shard into runs of whole rows. */
static bool add_shard(filling *part, const pl_model *model, size_t tensor, pl_error *error) {
    const pl_block *whole = &model->blocks[tensor];
    const size_t count = model->is_copy[tensor] ? 0 : pl_block_count(whole);
    int axis = 0;
    while (axis + 1 < whole->ndim && whole->shape[axis] == 1)
        axis++;
    for (size_t first = 0, row = 0; first < count;) {
        const size_t width = count / whole->shape[axis];
        pl_block block = *whole;
        block.offsets[axis] += row;
        block.shape[axis] = PL_MIN(PL_MAX(PL_PART_ELEMENTS / width, 1), whole->shape[axis] - row);
        if (!add_block(part, tensor, &model->shards[tensor], &block, first, error))
            return false;
        row += block.shape[axis];
        first += block.shape[axis] * width;
    }
    return true;
}

bool pl_copy_snapshot(pl_snapshot_writer *writer, const pl_manifest *manifest, pl_model *model,
                      const pl_buffers *buffers, pl_snapshot_name name, const json_t *position,
                      pl_error *error) {
    writer->name = name;
    writer->index =
        json_pack("{so sI sI sI s[]}", "run", pl_hex(manifest->id), "round", (json_int_t)name.round,
                  "count", (json_int_t)pl_count_in(position, "count"), "log_bytes",
                  (json_int_t)pl_count_in(position, "log_bytes"), "parts");
    filling part = {writer, model->given->updater, json_array(),
                    .room = PL_MIN(manifest->elements, PL_PART_ELEMENTS)};
    bool is_copied =
        (writer->index || pl_no_memory(error)) && pl_store_open_temporary(&writer->copy, error);
    for (size_t i = 0; is_copied && i < model->count; i++)
        is_copied = add_shard(&part, model, i, error);
    is_copied = is_copied && end_part(&part, error);
    json_decref(part.blocks);
    free(part.values[0]);
    free(part.values[1]);
    return is_copied && (name.rank > 0 || manifest->buffer_elements == 0 ||
                         (pl_store_append(&writer->copy, buffers->shared,
                                          manifest->buffer_elements * sizeof(float), error) &&
                          add_part(writer, json_pack("{sb}", "buffers", true), error)));
}

/* ---- Uploading ------------------------------------------------------------------------------- */

static bool encode(pl_request *request, uint8_t *values, size_t size, bool is_buffers) {
    const size_t count = size / sizeof(float) / (is_buffers ? 1 : 2);
    const pulse_tensor tensors[] = {{is_buffers ? "buffers" : "theta", values, count, PULSE_F32},
                                    {"momentum", values + size / 2, count, PULSE_F32}};
    pulse_sync *sync = NULL;
    pulse_patch *anchor = NULL;
    if (pl_succeeds(pulse_sync_create(1, &sync), &request->error) &&
        pl_succeeds(pulse_sync_diff(sync, NULL, 0, tensors, is_buffers ? 1 : 2, 0, 0, &anchor),
                    &request->error)) {
        const void *bytes = pulse_patch_bytes(anchor, &size);
        if ((request->owned = malloc(size)) || pl_no_memory(&request->error))
            request->bytes = (pl_span){memcpy(request->owned, bytes, size), size};
    }
    pulse_patch_destroy(anchor);
    pulse_sync_destroy(sync);
    return request->owned;
}

/* A request's number is twice its part's, plus 1 for the buffers. */
static bool prepare_part(pl_request *request) {
    if (request->owned)
        return true;
    const pl_snapshot_writer *writer = request->owner;
    const uint64_t *start = &writer->starts[request->number / 2];
    const size_t size = start[1] - start[0];
    uint8_t *values = malloc(size);
    bool is_ready = (values || pl_no_memory(&request->error)) &&
                    pl_store_read(&writer->copy, *start, size, values, &request->error) &&
                    encode(request, values, size, request->number % 2) &&
                    ((request->found = pl_hex(XXH3_64bits(request->owned, request->bytes.size))) ||
                     pl_no_memory(&request->error));
    free(values);
    return is_ready;
}

static void end_index(pl_request *request) {
    pl_snapshot_writer *writer = request->owner;
    writer->has_finished = true;
    pl_store_close(&writer->copy);
}

static void end_part_upload(pl_request *request) {
    pl_snapshot_writer *writer = request->owner;
    json_t *record = json_array_get(json_object_get(writer->index, "parts"), request->number / 2);
    /* If these are missing, readers refuse the snapshot. */
    pl_put(record, "bytes", pl_count(request->bytes.size));
    pl_put(record, "hash", json_incref(request->found));
    writer->bytes += request->bytes.size;
    writer->ended++;
    pl_upload_snapshot(writer, writer->client);
}

void pl_upload_snapshot(pl_snapshot_writer *writer, pl_client *client) {
    const json_t *parts = json_object_get(writer->index, "parts");
    writer->client = client;
    for (size_t i; (i = writer->started) < PL_MIN(writer->parts, writer->ended + UPLOADS);) {
        const pl_request request = {PL_WRITE,
                                    pl_part_path(&writer->name, i),
                                    true,
                                    .prepare = prepare_part,
                                    .done = end_part_upload,
                                    .owner = writer,
                                    .number =
                                        2 * i + pl_flag_in(json_array_get(parts, i), "buffers")};
        if (!pl_submit(client, request))
            return;
        writer->started++;
    }
    if (writer->ended == writer->parts && writer->started == writer->parts) {
        pl_request request =
            pl_write_document(PL_WRITE, pl_index_path(&writer->name), json_incref(writer->index));
        request.is_bulky = true;
        request.done = end_index;
        request.owner = writer;
        writer->started += pl_submit(client, request) != NULL;
    }
}

void pl_free_snapshot_writer(pl_snapshot_writer *writer) {
    pl_store_close(&writer->copy);
    json_decref(writer->index);
    free(writer->starts);
    *writer = (pl_snapshot_writer){0};
}
