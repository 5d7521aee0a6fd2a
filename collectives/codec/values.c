/* Codes the values of a chunk's entries, using theta. The split_values kernel turns each value into
 * a one-byte symbol, which zstd compresses, and "loose" mantissa bits, which are too random to
 * compress and are stored as they are. */
#include <math.h>
#include <zstd.h>

#include "codec/modelled.h"

enum {
    MODEL_BYTES = 5,
    /* A grid so fine that `cap` alone decides. Real ones lie between -NO_GRID and NO_GRID. */
    NO_GRID = 300
};

/* Returns the last of the tallest bins. Finding the height first lets that loop vectorise. */
static int mode(const uint16_t *histogram, int size) {
    int16_t tallest = 0;
    for (int i = 0; i < size; i++)
        tallest = (int16_t)PL_MAX(tallest, (int16_t)histogram[i]);
    int peak = size - 1;
    while (histogram[peak] != tallest)
        peak--;
    return peak;
}

/* Fits the model to a sample of the entries. If values are all multiples of one unit, half have
 * their lowest set bit at that unit, a quarter one bit above it, and so on. So the mode of that
 * bit's position finds the unit. One histogram counts positions within the mantissa, and another
 * relative to theta's exponent; the one with the taller peak decides the model. */
static pl_value_model fit_model(pl_sparse entries, const float *weights, float gate_scale) {
    uint16_t exponents[256] = {0};
    uint16_t lengths[24] = {0};
    uint16_t grids[2 * NO_GRID] = {0};
    size_t stride = pl_sample_stride(entries.count, PL_SAMPLES);
    int longest = 0;
    for (size_t i = 0; i < entries.count; i += stride) {
        uint32_t value = pl_bits(entries.values[i]);
        int length = pl_mantissa_length(value);
        exponents[pl_exponent(value)]++;
        lengths[length]++;
        grids[NO_GRID + length - pl_exponent(value) + pl_exponent(pl_bits(weights[i]))]++;
        longest = PL_MAX(longest, length);
    }
    int median = 0;
    for (size_t seen = exponents[0]; 2 * seen * stride < entries.count;)
        seen += exponents[++median];

    int length = mode(lengths, 24);
    int grid = mode(grids, 2 * NO_GRID);
    bool on_grid = grids[grid] > lengths[length];
    int shift = ilogbf(gate_scale);
    return (pl_value_model){.base = PL_MAX(median - 1, 0),
                            .shift = PL_MAX(shift, INT8_MIN),
                            .grid = on_grid ? grid - NO_GRID : NO_GRID,
                            .cap = on_grid ? PL_MIN(longest + 2, 23) : length};
}

static uint8_t *write_model(pl_value_model model, uint8_t *out) {
    *out++ = (uint8_t)model.base;
    *out++ = (uint8_t)(model.shift - INT8_MIN);
    *out++ = (uint8_t)model.cap;
    *out++ = (uint8_t)(model.grid + NO_GRID);
    *out++ = (uint8_t)((model.grid + NO_GRID) >> 8);
    return out;
}

static bool read_model(pl_span *packet, pl_value_model *model) {
    uint8_t bytes[MODEL_BYTES];
    if (!pl_take_into(packet, bytes, sizeof bytes))
        return false;
    *model = (pl_value_model){.base = bytes[0],
                              .shift = bytes[1] + INT8_MIN,
                              .cap = bytes[2],
                              .grid = (bytes[3] | bytes[4] << 8) - NO_GRID};
    return model->cap <= 23 && model->grid <= NO_GRID;
}

/* The symbols have few repeated strings, so only zstd's Huffman stage is useful, and skipping the
 * search for matches is both faster and smaller. The parameter that keeps that stage on is
 * experimental, so it is given by number. A zstd that refuses it searches as usual. */
static ZSTD_CCtx *create_compressor(void) {
    ZSTD_CCtx *compressor = ZSTD_createCCtx();
    if (!compressor)
        return NULL;
    const ZSTD_cParameter literal_compression_mode = (ZSTD_cParameter)1002;
    ZSTD_CCtx_setParameter(compressor, ZSTD_c_compressionLevel, 1);
    ZSTD_CCtx_setParameter(compressor, ZSTD_c_hashLog, 6);
    ZSTD_CCtx_setParameter(compressor, ZSTD_c_minMatch, 7);
    if (!ZSTD_isError(ZSTD_CCtx_setParameter(compressor, literal_compression_mode, 1)))
        ZSTD_CCtx_setParameter(compressor, ZSTD_c_targetLength, PL_CHUNK_WORDS * PL_WORD);
    return compressor;
}

static bool zstd_out_of_memory(const pl_codec *codec, pl_error *error) {
    return pl_fail(error, PULSE_ERROR_MEMORY, "rank %d: out of memory, in zstd",
                   codec->workspace->rank);
}

size_t pl_values_bound(size_t count) {
    return MODEL_BYTES + sizeof(uint32_t) + count * sizeof(float) + 8 + ZSTD_compressBound(count);
}

uint8_t *pl_write_values(pl_codec *codec, pl_sparse entries, const float *weights, float gate_scale,
                         uint8_t *out, pl_error *error) {
    uint8_t *symbols = pl_buffer_reserve(&codec->symbols, entries.count, codec->workspace, error);
    if (!symbols)
        return NULL;
    pl_value_model model = fit_model(entries, weights, gate_scale);
    out = write_model(model, out);
    size_t loose = codec->kernels->split_values(model, entries.values, weights, entries.count,
                                                symbols, out + sizeof(uint32_t));
    pl_store32(out, (uint32_t)loose);
    out += sizeof(uint32_t) + loose;

    if (!codec->compressor)
        codec->compressor = create_compressor();
    if (codec->compressor) {
        size_t size = ZSTD_compress2(codec->compressor, out, ZSTD_compressBound(entries.count),
                                     symbols, entries.count);
        if (!ZSTD_isError(size))
            return out + size;
    }
    zstd_out_of_memory(codec, error);
    return NULL;
}

bool pl_read_values(pl_codec *codec, pl_span *packet, const float *weights, pl_sparse entries,
                    pl_error *error) {
    pl_value_model model;
    uint32_t loose_size;
    pl_span loose;
    if (!read_model(packet, &model) || !pl_take_into(packet, &loose_size, sizeof loose_size) ||
        !pl_take(packet, loose_size, &loose))
        return pl_malformed(error, "its values are cut short, or their model is impossible");
    uint8_t *symbols = pl_buffer_reserve(&codec->symbols, entries.count, codec->workspace, error);
    if (!symbols)
        return false;
    if (!codec->decompressor)
        codec->decompressor = ZSTD_createDCtx();
    if (!codec->decompressor)
        return zstd_out_of_memory(codec, error);
    if (ZSTD_decompressDCtx(codec->decompressor, symbols, entries.count, packet->data,
                            packet->size) != entries.count)
        return pl_malformed(error, "zstd does not give one symbol for each of its entries");
    return codec->kernels->join_values(model, symbols, loose, weights, entries.count,
                                       entries.values) == loose.size ||
           pl_malformed(error, "its loose bits do not fit its symbols");
}
