#include "support/update_decoder.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#define XXH_INLINE_ALL
#include <xxhash.h>
#include <zstd.h>

#include "support/expect.h"

enum {
    CHUNK = 65536
};

/* Positions count bits. Reading past the end gives zeros, and clears *valid. */
typedef struct reader {
    const unsigned char *bytes;
    size_t at;
    size_t end;
    bool *valid;
} reader;

static bool require(const reader *in, bool holds) {
    return *in->valid = *in->valid && holds;
}

static uint64_t bits(reader *in, size_t width) {
    uint64_t value = 0;
    for (size_t i = 0; i < width && require(in, in->at < in->end); i++, in->at++)
        value |= (uint64_t)(in->bytes[in->at / 8] >> in->at % 8 & 1) << i;
    return value;
}

static size_t varint(reader *in, int most_bytes) {
    size_t value = 0;
    for (int i = 0; require(in, i < most_bytes); i++) {
        value |= bits(in, 7) << 7 * i;
        if (!bits(in, 1))
            break;
    }
    return value;
}

/* Splits off a field of this many bits, padded to whole bytes. */
static reader field(reader *in, size_t width) {
    size_t padded = (width + 7) / 8 * 8;
    size_t start = in->at;
    in->at += require(in, padded <= in->end - in->at) ? padded : 0;
    return (reader){in->bytes, start, in->at, in->valid};
}

static float as_float(uint64_t pattern) {
    float value;
    memcpy(&value, &(uint32_t){(uint32_t)pattern}, sizeof value);
    return value;
}

static void read_subset(reader *in, bool *is_entry, size_t size) {
    size_t parameter = bits(in, 7);
    bool inverted = bits(in, 1);
    size_t listed = varint(in, 4);
    if (require(in, parameter <= 16) && listed > 0) {
        reader lows = field(in, listed * parameter);
        size_t bytes = varint(in, 4);
        reader highs = field(in, 8 * bytes);
        require(in, bytes <= size / 8);
        for (size_t i = 0, next = 0; i < listed && *in->valid; i++) {
            while (*in->valid && !bits(&highs, 1))
                next += (size_t)1 << parameter;
            next += bits(&lows, parameter);
            if (require(in, next < size))
                is_entry[next++] = true;
        }
        while (*in->valid && highs.at < highs.end)
            require(in, !bits(&highs, 1));
    }
    for (size_t i = 0; i < size; i++)
        is_entry[i] ^= inverted;
}

static void read_packed_values(reader *in, const bool *is_entry, size_t size, size_t count,
                               float *values) {
    size_t e = bits(in, 4);
    size_t l = bits(in, 4);
    size_t window = bits(in, 8);
    size_t lowest = bits(in, 8);
    size_t x = bits(in, 8);
    size_t shortest = bits(in, 8);
    require(in, e <= 3 && l <= 4 && x <= 8 && shortest + (1U << l) <= 24);
    reader symbols = field(in, count * (1 + e + l));
    for (size_t i = 0; i < size && *in->valid; i++) {
        if (!is_entry[i])
            continue;
        uint64_t sign = bits(&symbols, 1);
        size_t exponent_code = bits(&symbols, e);
        size_t length_code = bits(&symbols, l);
        size_t length = length_code ? shortest + length_code - 1 : shortest;
        uint64_t mantissa = bits(in, length) << (23 - length);
        if (length_code)
            mantissa |= 1U << (22 - length);
        uint64_t exponent = exponent_code ? window + exponent_code - 1 : lowest + bits(in, x);
        values[i] = as_float((sign << 31) + (exponent << 23) + mantissa);
    }
}

/* Returns the number of entries. */
static size_t read_packet(reader in, float *values, size_t size) {
    bool is_entry[CHUNK] = {0};
    size_t kind = bits(&in, 8);
    size_t count = kind == 2 ? size : varint(&in, 4);
    if (!require(&in, (kind <= 2 || kind == 4) && count >= 1 && count <= size))
        return 0;
    for (size_t i = 0, next = 0; kind == 0 && i < count; i++) {
        size_t position = bits(&in, 16);
        is_entry[position] = require(&in, position >= next && position < size);
        next = position + 1;
    }
    for (size_t i = 0; (kind == 1 || kind == 2) && i < size; i++)
        is_entry[i] = kind == 2 || bits(&in, 1);
    if (kind == 4) {
        read_subset(&in, is_entry, size);
        read_packed_values(&in, is_entry, size, count, values);
    }
    size_t entries = 0;
    for (size_t i = 0; i < size; i++) {
        if (is_entry[i] && kind != 4)
            values[i] = as_float(bits(&in, 32));
        if (kind == 2 && values[i] == 0) {
            values[i] = 0;
        } else if (is_entry[i]) {
            require(&in, values[i] != 0 && fabsf(values[i]) <= 0x1p100F);
            entries++;
        }
    }
    require(&in, (kind == 2 || entries == count) && in.end - in.at < 8);
    return entries;
}

static void read_record(reader *in, decoded_shard *shard) {
    *shard = (decoded_shard){.name = (const char *)in->bytes + in->at / 8, .count = 1};
    while (bits(in, 8) != 0)
        continue;
    shard->ndim = (int)bits(in, 4);
    bool is_part = bits(in, 1);
    require(in, bits(in, 3) == 0 && shard->ndim >= 1 && shard->ndim <= 8);
    size_t room = ((size_t)1 << 56) - 1;
    for (int d = 0; d < shard->ndim && *in->valid; d++) {
        size_t whole = shard->whole[d] = varint(in, 8);
        shard->offsets[d] = is_part ? varint(in, 8) : 0;
        shard->shape[d] = is_part ? varint(in, 8) : whole;
        room /= whole ? whole : 1;
        require(in, room > 0 && shard->offsets[d] + shard->shape[d] <= whole);
        shard->count *= shard->shape[d];
    }
}

static size_t whole_words(size_t count) {
    return (count + 63) / 64 * 64;
}

/* Returns the length of the row. */
static size_t read_index(reader *in, decoded_update *out) {
    size_t size = bits(in, 32);
    reader frame = field(in, 8 * bits(in, 32));
    const void *start = frame.bytes + frame.at / 8;
    size_t stored = (frame.end - frame.at) / 8;
    if (!require(in, size <= 1 << 26 && bits(&frame, 32) == 0xFD2FB528 &&
                         ZSTD_findFrameCompressedSize(start, stored) == stored))
        return 0;
    out->index = allocate(size + 1, 1);
    if (!require(in, ZSTD_decompress(out->index, size, start, stored) == size))
        return 0;
    reader index = {(unsigned char *)out->index, 0, 8 * size, in->valid};
    size_t length = 0;
    for (; index.at < index.end && *in->valid; out->count++) {
        decoded_shard *grown = realloc(out->shards, (out->count + 1) * sizeof *grown);
        if (!grown)
            abort();
        out->shards = grown;
        decoded_shard *shard = &out->shards[out->count];
        read_record(&index, shard);
        for (size_t i = 0; i < out->count; i++)
            require(in, strcmp(out->shards[i].name, shard->name) != 0);
        length += whole_words(shard->count);
        require(in, length / CHUNK <= (in->end - in->at) / 8); /* each chunk takes a byte */
    }
    return length;
}

bool decode_update(pulse_update update, decoded_update *out) {
    *out = (decoded_update){0};
    bool valid = true;
    if (update.size < 28 || memcmp(update.data, "PULSEUPD", 8) != 0)
        return false;
    reader in = {update.data, 64, 8 * (update.size - 8), &valid};
    reader checksum = {update.data, in.end, 8 * update.size, &valid};
    require(&in, bits(&checksum, 64) == XXH3_64bits(update.data, update.size - 8));
    require(&in, bits(&in, 16) == 1);
    require(&in, bits(&in, 16) == 0);
    size_t length = read_index(&in, out);
    if (!valid)
        return false;
    float *next = out->row = allocate(length + 1, sizeof(float));
    for (size_t first = 0; first < length && valid; first += CHUNK) {
        reader packet = field(&in, 8 * varint(&in, 4));
        if (packet.at < packet.end)
            out->entries +=
                read_packet(packet, next + first, length - first < CHUNK ? length - first : CHUNK);
    }
    for (size_t index = 0; index < out->count; index++) {
        decoded_shard *shard = &out->shards[index];
        shard->values = next;
        for (size_t i = shard->count; i < whole_words(shard->count); i++)
            require(&in, next[i] == 0);
        next += whole_words(shard->count);
    }
    return require(&in, in.at == in.end);
}

void free_decoded(decoded_update *decoded) {
    free(decoded->shards);
    free(decoded->index);
    free(decoded->row);
}

void seal_update(void *data, size_t size) {
    if (size >= 8)
        memcpy((char *)data + size - 8, &(uint64_t){XXH3_64bits(data, size - 8)}, 8);
}
