/* Codes a chunk's entries with shifts and masks alone, for links on which a modelled packet takes
 * longer to make than it saves.
 *
 * Positions are Rice-coded gaps. Values are differences of nearby weights, so their exponents lie
 * close together and their mantissas end in zeros. Each becomes a short symbol of fixed width, and
 * the "loose" bits that the symbol leaves open. */
#include "codec/packed.h"

#include "codec/rice.h"

enum {
    SAMPLES = 64,
    OVERRUN = 8 /* the bytes that kernels may overwrite past their output */
};

typedef struct scratch {
    uint64_t set[PL_CHUNK_WORDS + 2];
    uint64_t unary[PL_CHUNK_WORDS + 2];
} scratch;

static pl_packing fit_packing(const pl_kernels *kernels, pl_sparse entries) {
    pl_value_histograms seen = {0};
    size_t stride = pl_sample_stride(entries.count, SAMPLES);
    for (size_t i = 0; i < entries.count; i += stride, seen.samples++) {
        uint32_t value = pl_bits(entries.values[i]);
        seen.exponents[pl_exponent(value)]++;
        seen.lengths[pl_mantissa_length(value)]++;
    }
    return pl_fit_packing(&seen, kernels->survey_values(entries.values, entries.count));
}

static size_t symbols_size(pl_packing packing, size_t count) {
    return pl_ceil_div(count * pl_symbol_bits(packing), 8);
}

size_t pl_packed_bound(size_t words, size_t count) {
    size_t positions = 16 + PL_MIN(3 * count, 10 * words);
    return positions + PL_PACKING_BYTES + count + count * sizeof(float) + OVERRUN;
}

uint8_t *pl_write_packed(pl_codec *codec, size_t words, pl_sparse entries, uint8_t *out,
                         pl_error *error) {
    const pl_kernels *kernels = codec->kernels;
    scratch *masks = pl_buffer_reserve(&codec->masks, sizeof *masks, codec->workspace, error);
    if (!masks)
        return NULL;
    /* Symbols are written apart, since their overrun would spoil the loose bits that follow. */
    uint8_t *symbols =
        pl_buffer_reserve(&codec->symbols, entries.count + OVERRUN, codec->workspace, error);
    if (!symbols)
        return NULL;
    memcpy(masks->set, entries.mask, words * sizeof *entries.mask);
    masks->set[words] = 0;
    out = pl_rice_write(kernels, masks->set, words * PL_WORD, entries.count, masks->unary, out);

    pl_packing packing = fit_packing(kernels, entries);
    pl_store_packing(packing, out);
    out += PL_PACKING_BYTES;
    size_t size = symbols_size(packing, entries.count);
    size_t loose =
        kernels->pack_values(packing, entries.values, entries.count, symbols, out + size);
    return (uint8_t *)memcpy(out, symbols, size) + size + loose;
}

static bool read_values(const pl_kernels *kernels, pl_span packet, pl_sparse entries,
                        pl_error *error) {
    pl_span fields;
    pl_packing packing;
    pl_span symbols;
    if (!pl_take(&packet, PL_PACKING_BYTES, &fields) || !pl_load_packing(fields.data, &packing) ||
        !pl_take(&packet, symbols_size(packing, entries.count), &symbols))
        return pl_malformed(error, "its values are cut short, or their packing is impossible");
    return kernels->unpack_values(packing, symbols, packet, entries.count, entries.values) ==
               packet.size ||
           pl_malformed(error, "its loose bits do not fit its symbols");
}

bool pl_read_packed(pl_codec *codec, size_t words, pl_span packet, pl_sparse entries,
                    pl_error *error) {
    const pl_kernels *kernels = codec->kernels;
    scratch *masks = pl_buffer_reserve(&codec->masks, sizeof *masks, codec->workspace, error);
    if (!masks)
        return false;
    size_t count;
    if (!pl_rice_read(kernels, &packet, masks->set, words * PL_WORD, &count, masks->unary))
        return pl_malformed(error, "its gaps are impossible");
    if (count != entries.count)
        return pl_malformed(error, "its positions do not add up to its count");
    memcpy(entries.mask, masks->set, words * sizeof *entries.mask);
    return read_values(kernels, packet, entries, error);
}

bool pl_list_packed(const pl_kernels *kernels, size_t words, pl_span packet, pl_sparse entries,
                    uint16_t *places) {
    uint64_t unary[PL_CHUNK_WORDS + 2];
    return pl_rice_list(kernels, &packet, entries.count, places, words * PL_WORD, unary) &&
           read_values(kernels, packet, entries, &(pl_error){0});
}
