/* Chooses a packet's kind, and reads and writes the plain ones. */
#include <zstd.h>

#include "codec/modelled.h"
#include "codec/packed.h"
#include "codec/quanta.h"

void pl_codec_release(pl_codec *codec) {
    pl_buffer_release(&codec->masks, codec->workspace);
    pl_buffer_release(&codec->weights, codec->workspace);
    pl_buffer_release(&codec->symbols, codec->workspace);
    pl_buffer_release(&codec->packet, codec->workspace);
    ZSTD_freeCCtx(codec->compressor);
    ZSTD_freeDCtx(codec->decompressor);
    codec->compressor = NULL;
    codec->decompressor = NULL;
}

/* Returns theta at each entry, or zeros in a lossless round. Returns NULL if out of memory. */
static float *gather_weights(pl_codec *codec, const pl_chunk *chunk, pl_sparse entries,
                             pl_error *error) {
    float *weights = pl_buffer_reserve(&codec->weights, (entries.count + PL_SLACK) * sizeof(float),
                                       codec->workspace, error);
    if (!weights)
        return NULL;
    if (chunk->run_count == 0)
        return memset(weights, 0, entries.count * sizeof(float));
    float *next = weights;
    const uint64_t *mask = entries.mask;
    for (const pl_theta_run *run = chunk->runs; run < chunk->runs + chunk->run_count; run++) {
        next += codec->kernels->gather(run->theta, run->words, mask, next);
        mask += run->words;
    }
    return weights;
}

uint8_t *pl_write_head(uint8_t *out, pl_kind chosen, size_t count) {
    *out++ = (uint8_t)chosen;
    return chosen == PL_DENSE ? out : pl_put_varint(out, count);
}

static uint8_t *write_modelled(pl_codec *codec, const pl_chunk *chunk, pl_sparse entries,
                               uint8_t *out, pl_error *error) {
    const float *weights = gather_weights(codec, chunk, entries, error);
    if (!weights)
        return NULL;
    pl_sample sample;
    pl_sample_theta(chunk, &sample);
    pl_classes classes = pl_choose_classes(chunk->words, &sample, entries, weights);
    out = pl_write_positions(codec, chunk, classes, entries.mask, out, error);
    return out ? pl_write_values(codec, entries, weights, chunk->gate_scale, out, error) : NULL;
}

static uint8_t *write_plain(const pl_kernels *kernels, pl_kind plain, size_t words,
                            pl_sparse entries, uint8_t *out) {
    out = pl_write_head(out, plain, entries.count);
    uint8_t *end = out + pl_plain_size(plain, words, entries.count);
    if (plain == PL_DENSE && entries.count < words * PL_WORD) {
        memset(out, 0, (size_t)(end - out));
        kernels->accumulate((void *)out, words, entries.mask, entries.values);
        return end;
    }
    if (plain == PL_BITMAP)
        memcpy(out, entries.mask, words * sizeof *entries.mask);
    for (size_t word = 0; plain == PL_INDICES && word < words; word++) {
        for (uint64_t bits = entries.mask[word]; bits; bits &= bits - 1) {
            uint16_t index = (uint16_t)(word * PL_WORD + (size_t)__builtin_ctzll(bits));
            out = (uint8_t *)memcpy(out, &index, sizeof index) + sizeof index;
        }
    }
    memcpy(end - entries.count * sizeof(float), entries.values, entries.count * sizeof(float));
    return end;
}

/* Returns the kind of packet to try, or the plain kind if there is none. */
static pl_kind coded_kind(pl_coding coding, const pl_chunk *chunk, size_t count, pl_kind plain) {
    if (coding == PL_CODING_PLAIN)
        return plain;
    if (chunk->quanta)
        return PL_QUANTA;
    if (coding == PL_CODING_PACKED)
        return PL_PACKED;
    return count >= PL_FEWEST_MODELLED ? PL_MODELLED : plain;
}

/* Writes a packet that is not plain into the codec's own scratch, since its worst-case size is
 * several times its usual one. */
static bool write_coded(pl_codec *codec, pl_kind kind, const pl_chunk *chunk, pl_sparse entries,
                        pl_span *packet, pl_error *error) {
    size_t words = chunk->words;
    size_t bound = kind == PL_QUANTA ? pl_quanta_bound(entries.count)
                   : kind == PL_PACKED
                       ? pl_packed_bound(words, entries.count)
                       : pl_positions_bound(words, entries.count) + pl_values_bound(entries.count);
    uint8_t *start =
        pl_buffer_reserve(&codec->packet, PL_HEAD_BOUND + bound, codec->workspace, error);
    if (!start)
        return false;
    uint8_t *body = pl_write_head(start, kind, entries.count);
    uint8_t *end = kind == PL_QUANTA   ? pl_write_quanta(codec, chunk, entries, body, error)
                   : kind == PL_PACKED ? pl_write_packed(codec, words, entries, body, error)
                                       : write_modelled(codec, chunk, entries, body, error);
    if (end)
        *packet = (pl_span){start, (size_t)(end - start)};
    return end != NULL;
}

static size_t head_size(pl_kind chosen, size_t count) {
    uint8_t head[PL_HEAD_BOUND];
    return (size_t)(pl_write_head(head, chosen, count) - head);
}

bool pl_encode(pl_codec *codec, pl_coding coding, const pl_chunk *chunk, pl_sparse entries,
               pl_storage storage, pl_span *packet, pl_error *error) {
    *packet = (pl_span){0};
    if (entries.count == 0)
        return true;
    pl_kind plain = pl_best_plain(chunk->words, entries.count);
    size_t plain_bytes = pl_plain_size(plain, chunk->words, entries.count);
    pl_span coded = {.size = SIZE_MAX};
    pl_kind kind = coded_kind(coding, chunk, entries.count, plain);
    if (kind != plain && !write_coded(codec, kind, chunk, entries, &coded, error))
        return false;
    size_t largest_kept =
        plain_bytes + (kind == PL_MODELLED ? 0 : head_size(plain, entries.count) - 1);
    uint8_t *start = pl_buffer_reserve(
        storage.buffer, PL_HEAD_BOUND + PL_MIN(coded.size, plain_bytes), storage.workspace, error);
    if (!start)
        return false;
    if (coded.data && coded.size <= largest_kept) {
        *packet = (pl_span){memcpy(start, coded.data, coded.size), coded.size};
        return true;
    }
    start += plain == PL_DENSE ? PL_HEAD_BOUND - 1 : 0; /* which aligns the floats */
    uint8_t *end = write_plain(codec->kernels, plain, chunk->words, entries, start);
    *packet = (pl_span){start, (size_t)(end - start)};
    return true;
}

bool pl_read_head(size_t words, pl_span *packet, pl_kind *found, size_t *count) {
    uint8_t byte;
    if (!pl_take_into(packet, &byte, 1) || byte > PL_QUANTA)
        return false;
    *found = byte;
    *count = words * PL_WORD;
    return byte == PL_DENSE ||
           (pl_take_varint(packet, count) && *count > 0 && *count <= words * PL_WORD);
}

size_t pl_packet_capacity(const pl_chunk *chunk, pl_span packet) {
    pl_kind found;
    size_t count;
    return pl_read_head(chunk->words, &packet, &found, &count) ? count : 0;
}

static bool check_count(const pl_codec *codec, const pl_chunk *chunk, pl_sparse entries,
                        pl_error *error) {
    return codec->kernels->popcount(entries.mask, chunk->words) == entries.count ||
           pl_malformed(error, "its positions do not add up to its count");
}

static bool read_modelled(pl_codec *codec, const pl_chunk *chunk, pl_span packet, pl_sparse entries,
                          pl_error *error) {
    if (!pl_read_positions(codec, chunk, &packet, entries.mask, error) ||
        !check_count(codec, chunk, entries, error))
        return false;
    const float *weights = gather_weights(codec, chunk, entries, error);
    return weights && pl_read_values(codec, &packet, weights, entries, error);
}

static bool read_indices(const uint8_t *indices, size_t words, pl_sparse entries, pl_error *error) {
    size_t lowest = 0;
    for (size_t i = 0; i < entries.count; i++) {
        uint16_t index;
        memcpy(&index, indices + i * sizeof index, sizeof index);
        if (index < lowest || index >= words * PL_WORD)
            return pl_malformed(error, "an index is out of order or out of range");
        entries.mask[index / PL_WORD] |= UINT64_C(1) << index % PL_WORD;
        lowest = (size_t)index + 1;
    }
    return true;
}

bool pl_decode(pl_codec *codec, const pl_chunk *chunk, pl_span packet, pl_sparse *entries,
               pl_error *error) {
    memset(entries->mask, 0, chunk->words * sizeof *entries->mask);
    entries->count = 0;
    if (packet.size == 0)
        return true;
    pl_kind found;
    if (!pl_read_head(chunk->words, &packet, &found, &entries->count))
        return pl_malformed(error, "its kind or its count is impossible");
    if (found == (chunk->quanta ? PL_MODELLED : PL_QUANTA))
        return pl_malformed(error, "its kind belongs to another rule");
    if (found == PL_QUANTA)
        return pl_read_quanta(codec, chunk, packet, *entries, error);
    if (found == PL_MODELLED)
        return read_modelled(codec, chunk, packet, *entries, error);
    if (found == PL_PACKED)
        return pl_read_packed(codec, chunk->words, packet, *entries, error);
    if (packet.size != pl_plain_size(found, chunk->words, entries->count))
        return pl_malformed(error, "its size does not fit its count");
    if (found == PL_DENSE) {
        entries->count = pl_compact(codec->kernels, (const void *)packet.data, chunk->words,
                                    entries->mask, entries->values);
        return true;
    }
    size_t value_bytes = entries->count * sizeof(float);
    memcpy(entries->values, packet.data + packet.size - value_bytes, value_bytes);
    if (found == PL_INDICES)
        return read_indices(packet.data, chunk->words, *entries, error);
    memcpy(entries->mask, packet.data, chunk->words * sizeof *entries->mask);
    return check_count(codec, chunk, *entries, error);
}
