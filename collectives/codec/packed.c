/* Codes a chunk's entries with shifts and masks alone, for links on which a modelled packet takes
 * longer to make than it saves.
 *
 * Positions are Rice-coded gaps. Values are differences of nearby weights, so their exponents lie
 * close together and their mantissas end in zeros. Each becomes a short symbol of fixed width, and
 * the "loose" bits that the symbol leaves open. */
#include "codec/packed.h"

#include "codec/rice.h"

enum {
    PACKING_BYTES = 5,
    MOST_EXPONENT_BITS = 3,
    MOST_LENGTH_BITS = 4, /* with the exponent code and the sign, a symbol fits a byte */
    SAMPLES = 64,
    OVERRUN = 8 /* the bytes that kernels may overwrite past their output */
};

typedef struct scratch {
    uint64_t set[PL_CHUNK_WORDS + 2];
    uint64_t unary[PL_CHUNK_WORDS + 2];
} scratch;

typedef struct histograms {
    int32_t samples;
    uint16_t exponents[256];
    uint16_t lengths[24];
} histograms;

/* Chooses the run of exponents that get a code of their own. All others cost escape_bits more. */
static void fit_exponents(const histograms *seen, pl_value_range range, pl_packing *packing) {
    packing->lowest = packing->window = range.lowest;
    while ((range.highest - range.lowest) >> packing->escape_bits)
        packing->escape_bits++;
    int32_t best = seen->samples * packing->escape_bits;
    for (int32_t bits = 1; bits <= MOST_EXPONENT_BITS; bits++) {
        int32_t codes = (1 << bits) - 1;
        int32_t inside = 0;
        for (int32_t last = range.lowest; last <= range.highest; last++) {
            int32_t before = last - codes;
            inside += seen->exponents[last] - (before >= 0 ? seen->exponents[before] : 0);
            int32_t cost = seen->samples * bits + (seen->samples - inside) * packing->escape_bits;
            if (cost < best) {
                best = cost;
                packing->exponent_bits = bits;
                packing->window = PL_MAX(before + 1, 0);
            }
        }
    }
}

/* The length codes must reach the longest mantissa, so their number decides the shortest. */
static void fit_lengths(const histograms *seen, pl_value_range range, pl_packing *packing) {
    int32_t best = INT32_MAX;
    for (int32_t bits = 0; bits <= MOST_LENGTH_BITS; bits++) {
        int32_t shortest = PL_MAX(range.longest + 1 - (1 << bits), 0);
        int32_t cost = seen->samples * (bits + shortest);
        for (int32_t length = shortest + 1; length <= range.longest; length++)
            cost += seen->lengths[length] * (length - 1 - shortest);
        if (cost < best) {
            best = cost;
            packing->length_bits = bits;
            packing->shortest = shortest;
        }
    }
}

/* The range of all values makes the packing lossless. The samples affect only its size. */
static pl_packing fit_packing(const pl_kernels *kernels, pl_sparse entries) {
    histograms seen = {0};
    size_t stride = pl_sample_stride(entries.count, SAMPLES);
    for (size_t i = 0; i < entries.count; i += stride, seen.samples++) {
        uint32_t value = pl_bits(entries.values[i]);
        seen.exponents[pl_exponent(value)]++;
        seen.lengths[pl_mantissa_length(value)]++;
    }
    pl_value_range range = kernels->survey_values(entries.values, entries.count);
    pl_packing packing = {0};
    fit_exponents(&seen, range, &packing);
    fit_lengths(&seen, range, &packing);
    return packing;
}

static uint8_t *write_packing(pl_packing packing, uint8_t *out) {
    *out++ = (uint8_t)(packing.exponent_bits | packing.length_bits << 4);
    *out++ = (uint8_t)packing.window;
    *out++ = (uint8_t)packing.lowest;
    *out++ = (uint8_t)packing.escape_bits;
    *out++ = (uint8_t)packing.shortest;
    return out;
}

static bool read_packing(pl_span *packet, pl_packing *packing) {
    uint8_t bytes[PACKING_BYTES];
    if (!pl_take_into(packet, bytes, sizeof bytes))
        return false;
    *packing = (pl_packing){.exponent_bits = bytes[0] & 15,
                            .length_bits = bytes[0] >> 4,
                            .window = bytes[1],
                            .lowest = bytes[2],
                            .escape_bits = bytes[3],
                            .shortest = bytes[4]};
    return packing->exponent_bits <= MOST_EXPONENT_BITS &&
           packing->length_bits <= MOST_LENGTH_BITS && packing->escape_bits <= 8 &&
           packing->shortest + (1 << packing->length_bits) <= 24;
}

static size_t symbols_size(pl_packing packing, size_t count) {
    return pl_ceil_div(count * pl_symbol_bits(packing), 8);
}

size_t pl_packed_bound(size_t words, size_t count) {
    size_t positions = 16 + PL_MIN(3 * count, 10 * words);
    return positions + PACKING_BYTES + count + count * sizeof(float) + OVERRUN;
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
    out = write_packing(packing, out);
    size_t size = symbols_size(packing, entries.count);
    size_t loose =
        kernels->pack_values(packing, entries.values, entries.count, symbols, out + size);
    return (uint8_t *)memcpy(out, symbols, size) + size + loose;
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

    pl_packing packing;
    pl_span symbols;
    if (!read_packing(&packet, &packing) ||
        !pl_take(&packet, symbols_size(packing, entries.count), &symbols))
        return pl_malformed(error, "its values are cut short, or their packing is impossible");
    return kernels->unpack_values(packing, symbols, packet, entries.count, entries.values) ==
               packet.size ||
           pl_malformed(error, "its loose bits do not fit its symbols");
}
