#include "sync/patch_index.h"

#include <stdlib.h>

#include "sync/delta_codec.h"

enum {
    HAS_BASE = 1,
    HAS_SHAPE = 2,
    HAS_LABEL = 4
};

/* After a failure, nothing more is written. */
typedef struct writer {
    pl_store *out;
    pl_error error;
} writer;

static void put_bytes(writer *to, const void *data, size_t size) {
    if (to->error.status == PULSE_OK)
        pl_store_append(to->out, data, size, &to->error);
}

static void put_number(writer *to, uint64_t number) {
    uint8_t bytes[10];
    put_bytes(to, bytes, (size_t)(pl_put_varint(bytes, number) - bytes));
}

static void put_text(writer *to, const char *text) {
    put_bytes(to, text, strlen(text) + 1);
}

static void put_part(writer *to, const pl_part *part) {
    put_text(to, part->name);
    put_number(to, part->dtype);
    put_number(to, (part->has_base ? HAS_BASE : 0) | (part->ndim >= 0 ? HAS_SHAPE : 0) |
                       (part->label ? HAS_LABEL : 0));
    if (part->label)
        put_number(to, part->label);
    put_number(to, part->count);
    if (part->ndim >= 0)
        put_number(to, (uint64_t)part->ndim);
    for (int i = 0; i < part->ndim; i++)
        put_number(to, part->shape[i]);
    put_bytes(to, &part->digest, sizeof part->digest);
    if (part->has_base)
        put_bytes(to, &part->base_digest, sizeof part->base_digest);
    for (size_t chunk = 0; chunk < pl_chunk_count(part); chunk++) {
        const pl_record *record = &part->records[chunk];
        put_number(to, record->coding);
        if (record->coding == PL_SAME)
            continue;
        put_number(to, record->changed);
        put_number(to, record->size);
        put_bytes(to, &record->check, sizeof record->check);
        if (pl_chunk_count(part) > 1)
            put_bytes(to, &record->digest_change, sizeof record->digest_change);
    }
}

bool pl_write_index(pl_store *out, const pl_checkpoint *result, const pl_removal *removals,
                    size_t removal_count, pl_error *error) {
    size_t chunks = 0;
    size_t extents = 0;
    for (size_t i = 0; i < result->count; i++) {
        chunks += pl_chunk_count(&result->parts[i]);
        extents += (size_t)PL_MAX(result->parts[i].ndim, 0);
    }
    writer to = {out};
    const size_t counts[] = {result->file_count, result->count, removal_count, chunks, extents};
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++)
        put_number(&to, counts[i]);
    for (size_t i = 0; i < result->file_count; i++) {
        put_text(&to, result->files[i].path);
        put_number(&to, result->files[i].flags);
        put_number(&to, result->files[i].parts);
    }
    for (size_t i = 0; i < result->count; i++)
        put_part(&to, &result->parts[i]);
    for (size_t i = 0; i < removal_count; i++) {
        put_text(&to, removals[i].name);
        put_number(&to, removals[i].is_file);
    }
    if (to.error.status != PULSE_OK)
        return pl_no_memory(error);
    if (PL_MAX(PL_MAX(result->file_count, result->count), removal_count) > PL_MOST_PARTS ||
        chunks > PL_MOST_CHUNKS || extents > PL_MOST_EXTENTS || out->size > PL_MOST_INDEX_BYTES)
        return pl_fail(
            error, PULSE_ERROR_ARGUMENT,
            "a patch holds at most 2^20 tensors and files, of 8 TiB in all, with 128 MiB "
            "of names");
    return true;
}

/* After a fault, everything reads as zero. */
typedef struct reader {
    pl_span rest;
    const char *fault;
    pulse_patch *patch;
    size_t records_left;
    size_t extents_left;
    size_t *next_extent;
    uint64_t offset; /* where the next chunk's record starts in the patch */
} reader;

static void require(reader *in, bool holds, const char *fault) {
    if (!holds && !in->fault) {
        in->fault = fault;
        in->rest.size = 0;
    }
}

static uint64_t take_word(reader *in) {
    uint64_t word = 0;
    require(in, pl_take_into(&in->rest, &word, sizeof word), "it ends early");
    return word;
}

static uint64_t take_number(reader *in, uint64_t most) {
    uint64_t number = 0;
    uint8_t byte = 0x80;
    for (unsigned shift = 0; byte >= 0x80 && !in->fault; shift += 7) {
        require(in, pl_take_into(&in->rest, &byte, 1), "it ends early");
        require(in, shift < 63 || byte <= 1, "a number is too long");
        number |= (uint64_t)(byte & 0x7F) << shift;
    }
    require(in, number <= most, "a number is out of range");
    return in->fault ? 0 : number;
}

static const char *take_text(reader *in) {
    const uint8_t *end = in->rest.size ? memchr(in->rest.data, 0, in->rest.size) : NULL;
    pl_span text = {(const uint8_t *)""};
    require(in, end && pl_take(&in->rest, (size_t)(end - in->rest.data) + 1, &text),
            "it ends early");
    return (const char *)text.data;
}

static bool stays_inside(const char *path) {
    for (;; path++) {
        size_t length = strcspn(path, "/");
        if (length == 0 || (length <= 2 && strspn(path, ".") >= length))
            return false;
        path += length;
        if (!*path)
            return true;
    }
}

/* Parses the file list. The first file is the checkpoint itself, and more may follow only if that
 * is a folder. */
static void take_files(reader *in, pl_checkpoint *result) {
    size_t parts = 0;
    for (size_t i = 0; i < result->file_count; i++) {
        pl_file *file = &result->files[i];
        file->path = take_text(in);
        file->flags = (unsigned)take_number(in, PL_IS_EXECUTABLE);
        file->parts = take_number(in, file->flags & PL_IS_FOLDER ? 0 : result->count);
        parts += file->parts;
        require(in,
                i == 0 ? !file->path[0]
                       : result->files->flags & PL_IS_FOLDER && stays_inside(file->path),
                "a path leads outside the checkpoint");
    }
    require(in, result->file_count == 0 || parts == result->count,
            "its files do not hold its parts");
}

static void take_shape(reader *in, pl_part *part) {
    part->ndim = (int)take_number(in, PL_MIN(in->extents_left, PL_MOST_DIMENSIONS));
    part->shape = in->next_extent;
    in->extents_left -= (size_t)part->ndim;
    for (int i = 0; i < part->ndim; i++)
        *in->next_extent++ = take_number(in, SIZE_MAX);
    require(in, pl_shape_fits(part->shape, part->ndim, part->count),
            "a shape does not fit its count");
}

static void take_records(reader *in, pl_part *part) {
    size_t chunks = pl_chunk_count(part);
    require(in, chunks <= in->records_left, "it has more chunks than it says");
    pl_record *records = in->patch->records + (in->patch->record_count - in->records_left);
    part->records = records;
    bool lists_digests = in->patch->header.version >= 2 && chunks > 1;
    uint64_t digest = part->base_digest;
    for (size_t chunk = 0; chunk < chunks && !in->fault; chunk++, in->records_left--) {
        pl_record *record = &records[chunk];
        record->coding = (pl_record_coding)take_number(in, PL_RAW);
        require(in, part->has_base || record->coding == PL_RAW, "a chunk lacks its base");
        if (record->coding == PL_SAME)
            continue;
        size_t count = pl_chunk_bytes(part, chunk) / pl_layout_of(part->dtype).width;
        record->changed = (uint32_t)take_number(
            in, record->coding == PL_DELTAS ? PL_MIN(count, PL_MOST_CHANGES) : count);
        record->size = (uint32_t)take_number(in, PL_MOST_RECORD_BYTES);
        record->check = take_word(in);
        record->digest_change = lists_digests ? take_word(in) : part->digest - part->base_digest;
        digest += record->digest_change;
        record->offset = in->offset;
        in->offset += record->size;
    }
    require(in, !lists_digests || digest == part->digest, "its chunks' digests do not add up");
}

static void take_part(reader *in, pl_part *part) {
    const pulse_patch *patch = in->patch;
    part->patch = patch;
    part->name = take_text(in);
    part->dtype = (unsigned)take_number(in, PL_LAST_DTYPE);
    uint64_t flags =
        take_number(in, HAS_BASE | HAS_SHAPE | (patch->header.version >= 2 ? HAS_LABEL : 0));
    part->label = flags & HAS_LABEL ? (pl_type_label)take_number(in, PL_LAST_LABEL) : PL_NO_LABEL;
    part->has_base = flags & HAS_BASE;
    part->count = take_number(in, (uint64_t)PL_MOST_CHUNKS * PL_CHUNK_BYTES);
    part->ndim = -1;
    if (flags & HAS_SHAPE)
        take_shape(in, part);
    require(in, pl_label_fits(part), "a label does not fit its tensor");
    part->digest = take_word(in);
    part->base_digest = part->has_base ? take_word(in) : 0;
    require(in, !part->has_base || !(patch->header.flags & PL_IS_ANCHOR), "an anchor has a base");
    require(in, part->dtype != PL_NO_TENSOR || patch->result.file_count > 0, "a part has no file");
    take_records(in, part);
}

static bool allocate(reader *in) {
    pulse_patch *patch = in->patch;
    pl_checkpoint *result = &patch->result;
    /* Every item takes at least a byte of the index, which bounds these counts. */
    size_t most = in->rest.size;
    result->file_count = take_number(in, PL_MIN(most, PL_MOST_PARTS));
    result->count = take_number(in, PL_MIN(most, PL_MOST_PARTS));
    patch->removal_count = take_number(in, PL_MIN(most, PL_MOST_PARTS));
    patch->record_count = in->records_left = take_number(in, PL_MIN(most, PL_MOST_CHUNKS));
    in->extents_left = take_number(in, PL_MIN(most, PL_MOST_EXTENTS));
    result->files = calloc(result->file_count + 1, sizeof *result->files);
    result->parts = calloc(result->count + 1, sizeof *result->parts);
    patch->tensors = calloc(result->count + 1, sizeof(pl_part *));
    patch->removals = calloc(patch->removal_count + 1, sizeof *patch->removals);
    patch->records = calloc(patch->record_count + 1, sizeof *patch->records);
    patch->extents = in->next_extent = calloc(in->extents_left + 1, sizeof *patch->extents);
    return result->files && result->parts && patch->tensors && patch->removals && patch->records &&
           patch->extents;
}

bool pl_read_index(pulse_patch *patch, size_t size, pl_error *error) {
    const pl_header *header = &patch->header;
    pl_checkpoint *result = &patch->result;
    reader in = {.rest = {patch->index, size}, .patch = patch, .offset = sizeof *header};
    if (!allocate(&in))
        return pl_no_memory(error);
    take_files(&in, result);
    for (size_t i = 0; i < result->count && !in.fault; i++) {
        take_part(&in, &result->parts[i]);
        if (result->parts[i].dtype != PL_NO_TENSOR)
            patch->tensors[patch->tensor_count++] = &result->parts[i];
    }
    for (size_t i = 0; i < patch->removal_count; i++) {
        patch->removals[i].name = take_text(&in);
        patch->removals[i].is_file = take_number(&in, 1);
    }
    result->has_digests = true;
    require(&in, in.rest.size == 0 && in.records_left == 0 && in.extents_left == 0,
            "it has more than it lists");
    require(&in, in.offset + header->index_size == header->size,
            "its chunks do not fill the patch");
    require(&in, in.fault || pl_weights_digest(result) == header->digest,
            "its digests do not add up to the header's");
    pl_error twice = {0};
    if (!in.fault && !pl_sort_parts(result, PULSE_ERROR_CORRUPT, &twice))
        in.fault = twice.text;
    if (twice.status == PULSE_ERROR_MEMORY)
        return pl_no_memory(error);
    return !in.fault || pl_fail(error, PULSE_ERROR_CORRUPT, "%s has a malformed index: %s",
                                pl_patch_name(&patch->store), in.fault);
}
