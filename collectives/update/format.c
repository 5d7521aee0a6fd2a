#include "update/format.h"

#include <stdlib.h>
#include <zstd.h>

#include "codec/coder.h"

enum {
    VERSION = 1,
    CHECKSUM_BYTES = 8,
    MOST_INDEX_BYTES = 1 << 26,
    MOST_SIZE_BYTES = PL_SIZE_BITS / 7,
    MOST_BLOCK_BYTES = 1 + 3 * PL_BLOCK_DIMENSIONS * MOST_SIZE_BYTES,
    INDEX_LEVEL = 3, /* zstd's */

    /* A record's first byte after the name. */
    NDIM_BITS = 0x0F,
    IS_PART = 0x10
};

typedef struct header {
    char magic[8];
    uint16_t version;
    uint16_t flags;
    uint32_t index_size;
    uint32_t frame_size;
} header;

_Static_assert(sizeof(header) == 20, "the header has no padding");

static const char MAGIC[8] = {'P', 'U', 'L', 'S', 'E', 'U', 'P', 'D'};

static uint8_t *put_block(uint8_t *out, const pl_block *block) {
    bool is_part = memcmp(block->shape, block->whole, (size_t)block->ndim * sizeof(size_t)) != 0;
    *out++ = (uint8_t)(block->ndim | (is_part ? IS_PART : 0));
    for (int d = 0; d < block->ndim; d++) {
        out = pl_put_varint(out, block->whole[d]);
        if (is_part)
            out = pl_put_varint(pl_put_varint(out, block->offsets[d]), block->shape[d]);
    }
    return out;
}

static size_t index_size(const pl_shards *shards) {
    size_t size = 0;
    uint8_t scratch[MOST_BLOCK_BYTES];
    for (const pl_shard_place *p = shards->places; p < shards->places + shards->tensors.count; p++)
        size += strlen(p->name) + 1 + (size_t)(put_block(scratch, &p->block) - scratch);
    return size;
}

bool pl_check_index_size(const pl_shards *shards, pl_error *error) {
    return index_size(shards) <= MOST_INDEX_BYTES ||
           pl_fail(error, PULSE_ERROR_ARGUMENT,
                   "the shards' names and shapes take more than the 64 MiB that an update allows");
}

/* Returns the size of the frame, or 0 if out of memory. */
static size_t write_index(const pl_shards *shards, size_t size, uint8_t *frame) {
    uint8_t *index = malloc(size + 1);
    if (!index)
        return 0;
    uint8_t *next = index;
    for (const pl_shard_place *p = shards->places; p < shards->places + shards->tensors.count; p++)
        next = put_block(mempcpy(next, p->name, strlen(p->name) + 1), &p->block);
    size_t written = ZSTD_compress(frame, ZSTD_compressBound(size), index, size, INDEX_LEVEL);
    free(index);
    return ZSTD_isError(written) ? 0 : written;
}

bool pl_write_update(const pl_kernels *kernels, const pl_shards *shards, const pl_span *packets,
                     pl_storage storage, pulse_update *update, pl_error *error) {
    header head = {.version = VERSION, .index_size = (uint32_t)index_size(shards)};
    memcpy(head.magic, MAGIC, sizeof MAGIC);
    size_t chunks = pl_ceil_div(shards->tensors.extent, PL_CHUNK_ELEMENTS);
    size_t room = sizeof head + ZSTD_compressBound(head.index_size) + CHECKSUM_BYTES;
    for (size_t chunk = 0; chunk < chunks; chunk++)
        room += MOST_SIZE_BYTES + packets[chunk].size;
    uint8_t *start = pl_buffer_reserve(storage.buffer, room, storage.workspace, error);
    if (!start)
        return false;
    head.frame_size = (uint32_t)write_index(shards, head.index_size, start + sizeof head);
    if (head.frame_size == 0)
        return pl_lacks_memory(error);
    uint8_t *next = (uint8_t *)mempcpy(start, &head, sizeof head) + head.frame_size;
    for (const pl_span *packet = packets; packet < packets + chunks; packet++) {
        next = pl_put_varint(next, packet->size);
        if (packet->size > 0)
            next = mempcpy(next, packet->data, packet->size);
    }
    size_t size = (size_t)(next - start);
    pl_store64(next, kernels->hash(start, size));
    *update = (pulse_update){start, size + CHECKSUM_BYTES};
    return true;
}

bool pl_open_update(const pl_kernels *kernels, pulse_update update, pl_update_parts *parts,
                    pl_error *error) {
    pl_span rest = {update.data, update.size};
    header head;
    if (!pl_take_into(&rest, &head, sizeof head) || rest.size < CHECKSUM_BYTES)
        return pl_malformed(error, "it is too short to be an update");
    if (memcmp(head.magic, MAGIC, sizeof MAGIC) != 0)
        return pl_malformed(error, "it does not start as an update does");
    if (head.version != VERSION)
        return pl_fail(error, PULSE_ERROR_CORRUPT,
                       "its format has version %u, and this release reads only version %d",
                       (unsigned)head.version, VERSION);
    rest.size -= CHECKSUM_BYTES;
    if (kernels->hash(update.data, update.size - CHECKSUM_BYTES) !=
        pl_load64(rest.data + rest.size))
        return pl_malformed(error, "its checksum is wrong, so it is damaged or cut short");
    if (head.flags != 0)
        return pl_malformed(error, "it has flags that this release does not know");
    if (head.index_size > MOST_INDEX_BYTES || !pl_take(&rest, head.frame_size, &parts->index))
        return pl_malformed(error, "its index is too large");
    parts->index_size = head.index_size;
    parts->chunks = rest;
    return true;
}

bool pl_expand_index(const pl_update_parts *parts, uint8_t *to, pl_error *error) {
    const pl_span frame = parts->index;
    /* zstd would also take several frames, and those of its own early versions. */
    if (frame.size < 4 || pl_load32(frame.data) != ZSTD_MAGICNUMBER ||
        ZSTD_findFrameCompressedSize(frame.data, frame.size) != frame.size)
        return pl_malformed(error, "its index is not one zstd frame");
    ZSTD_DCtx *context = ZSTD_createDCtx();
    if (!context)
        return pl_lacks_memory(error);
    size_t size = ZSTD_decompressDCtx(context, to, parts->index_size, frame.data, frame.size);
    ZSTD_freeDCtx(context);
    return size == parts->index_size ||
           pl_malformed(error, "its index does not decompress to its size");
}

static bool take_size(pl_span *from, size_t *value) {
    *value = 0;
    uint8_t byte;
    for (unsigned shift = 0; shift < PL_SIZE_BITS && pl_take_into(from, &byte, 1); shift += 7) {
        *value |= (size_t)(byte & 0x7F) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

bool pl_take_record(pl_span *index, const char **name, pl_block *block, pl_error *error) {
    *name = (const char *)index->data;
    pl_span text;
    uint8_t form;
    if (!pl_take(index, strnlen(*name, index->size) + 1, &text) || !pl_take_into(index, &form, 1))
        return pl_malformed(error, "its index is cut short");
    *block = (pl_block){.ndim = form & NDIM_BITS};
    bool valid =
        !(form & ~(NDIM_BITS | IS_PART)) && block->ndim >= 1 && block->ndim <= PL_BLOCK_DIMENSIONS;
    for (int d = 0; valid && d < block->ndim; d++) {
        valid = take_size(index, &block->whole[d]);
        block->shape[d] = block->whole[d];
        if (valid && form & IS_PART)
            valid = take_size(index, &block->offsets[d]) && take_size(index, &block->shape[d]);
    }
    const char *fault = valid ? pl_block_fault(block) : "has an impossible shape";
    return !fault || pl_fail(error, PULSE_ERROR_CORRUPT, "tensor \"%.160s\" %s", *name, fault);
}

bool pl_count_words(const pl_block *block, size_t *words, pl_error *error) {
    *words += pl_ceil_div(pl_block_count(block), PL_WORD);
    return !(*words * PL_WORD >> PL_SIZE_BITS) ||
           pl_malformed(error, "it has 2^56 elements or more");
}

bool pl_take_packet(pl_span *chunks, pl_span *packet, pl_error *error) {
    size_t size;
    return (pl_take_varint(chunks, &size) && pl_take(chunks, size, packet)) ||
           pl_malformed(error, "its chunks are cut short");
}

bool pl_check_no_more_chunks(pl_span chunks, pl_error *error) {
    return chunks.size == 0 || pl_malformed(error, "it has bytes after its last chunk");
}

bool pl_blame_chunk(size_t chunk, const char *first_tensor, const pl_error *fault,
                    pl_error *error) {
    return pl_fail(error, fault->status, "chunk %zu, which starts in tensor \"%.120s\": %s", chunk,
                   first_tensor, pl_without_rank(fault->text));
}

bool pl_blame_padding(const char *tensor, pl_error *error) {
    return pl_fail(error, PULSE_ERROR_CORRUPT, "it has an entry past the end of tensor \"%.160s\"",
                   tensor);
}
