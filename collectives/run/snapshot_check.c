/* Checks a snapshot a part at a time, with no room for the model. */
#include <stdlib.h>
#include <xxhash.h>

#include "run/batch.h"
#include "run/round_file.h"
#include "run/snapshot.h"
#include "update/upkeep.h"

typedef struct checking {
    const pl_manifest *manifest;
    const pl_kernels *kernels;
    const json_t *parts;
    pulse_sync *sync;
    size_t *filled; /* elements of each tensor, and then of the buffers */
    uint64_t digests[PL_MOST_FRAGMENTS];
} checking;

static pl_request ask_for_part(void *owner, size_t index) {
    const json_t *part = json_array_get(((checking *)owner)->parts, index);
    return (pl_request){PL_READ, pl_make_path("%s", pl_text_in(part, "path")), true,
                        pl_count_in(part, "bytes")};
}

/* Returns the elements of a part's blocks, which pl_fetch_index has checked. With `theta`, it also
 * adds them to the totals. */
static size_t add_blocks(checking *self, const json_t *blocks, const float *theta) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(blocks); i++) {
        const json_t *record = json_array_get(blocks, i);
        const size_t tensor = (size_t)json_integer_value(json_array_get(record, 0));
        const pl_declared *declared = &self->manifest->tensors[tensor];
        pl_block block = declared->whole;
        pl_read_place(json_array_get(record, 1), &block);
        if (theta) {
            self->filled[tensor] += pl_block_count(&block);
            self->digests[declared->fragment] +=
                (2 * tensor + 1) * pl_digest_block(self->kernels, &block, theta + count, 4);
        }
        count += pl_block_count(&block);
    }
    return count;
}

static bool take_part(void *owner, size_t index, const pl_request *reply, pl_error *error) {
    checking *self = owner;
    const json_t *part = json_array_get(self->parts, index);
    const json_t *blocks = json_object_get(part, "blocks");
    if (reply->error.status != PULSE_OK)
        return pl_fail(error, reply->error.status, "%s", reply->error.text);
    if (XXH3_64bits(reply->bytes.data, reply->bytes.size) != pl_hex_in(part, "hash"))
        return pl_fail(error, PULSE_ERROR_CORRUPT, "%s is damaged: its checksum is wrong",
                       reply->path.text);
    const size_t count = blocks ? add_blocks(self, blocks, NULL) : self->manifest->buffer_elements;
    float *values = calloc(count + 1, 2 * sizeof(float));
    if (!values)
        return pl_no_memory(error);
    if (pl_decode_part(self->sync, part, reply->bytes, values, count, error))
        add_blocks(self, blocks, values);
    self->filled[self->manifest->tensor_count] += blocks ? 0 : count;
    free(values);
    return error->status == PULSE_OK;
}

static bool check_filled(const checking *self, uint64_t round, pl_error *error) {
    const pl_manifest *manifest = self->manifest;
    for (size_t i = 0; i <= manifest->tensor_count; i++)
        if (self->filled[i] !=
            (i < manifest->tensor_count ? manifest->tensors[i].count : manifest->buffer_elements))
            return pl_fail(error, PULSE_ERROR_CORRUPT,
                           "the snapshot of round %" PRIu64 " does not cover the model once",
                           round);
    return true;
}

/* The next round of each fragment has the digest of its theta, as far as the log goes. */
static bool check_digests(const checking *self, pl_client *client, uint64_t round,
                          pl_error *error) {
    const pl_manifest *manifest = self->manifest;
    uint64_t next = round + 1;
    for (int checked = 0; checked < manifest->fragments && error->status == PULSE_OK; next++) {
        pl_error cause = {0};
        uint64_t digest;
        json_t *file = pl_fetch_round(client, manifest, next, &cause);
        if (!file)
            return pl_is_damage(&cause) || pl_fail(error, cause.status, "%s", cause.text);
        if (!pl_is_end(file) && pl_read_hex(json_object_get(file, "theta"), &digest) &&
            digest != self->digests[pl_fragment_of(manifest, file)])
            pl_fail(error, PULSE_ERROR_CORRUPT,
                    "the snapshot of round %" PRIu64 " does not have the weights that %s names",
                    round, pl_round_path(next).text);
        checked += !pl_is_end(file);
        json_decref(file);
    }
    return error->status == PULSE_OK;
}

bool pl_check_snapshot(pl_client *client, const pl_manifest *manifest, const pl_kernels *kernels,
                       const json_t *index, pl_error *error) {
    checking self = {manifest, kernels, json_object_get(index, "parts"),
                     .filled = calloc(manifest->tensor_count + 1, sizeof(size_t))};
    if (!self.filled)
        return pl_no_memory(error);
    const uint64_t round = pl_count_in(index, "round");
    const pl_batch batch = {json_array_size(self.parts), ask_for_part, take_part, &self};
    const bool is_intact = pl_succeeds(pulse_sync_create(0, &self.sync), error) &&
                           pl_carry_out_batch(client, batch, error) &&
                           check_filled(&self, round, error) &&
                           check_digests(&self, client, round, error);
    pulse_sync_destroy(self.sync);
    free(self.filled);
    return is_intact;
}
