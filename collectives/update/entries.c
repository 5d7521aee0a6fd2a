#include "update/entries.h"

#include "codec/coder.h"
#include "codec/packing_fit.h"

/* Reads the usual packet, which is packed and has Rice-coded gaps, straight into places. Going by
 * way of a mask, as pl_decode does, takes most of the time if entries are few. Returns false for
 * any other packet, valid or not. */
static bool read_directly(const pl_kernels *kernels, size_t words, pl_span packet,
                          pl_entries *entries) {
    pl_kind kind;
    uint8_t parameter;
    size_t count;
    size_t size;
    pl_span lows;
    if (!pl_read_head(words, &packet, &kind, &entries->count) || kind != PL_PACKED ||
        !pl_take_into(&packet, &parameter, 1) || parameter < 1 ||
        parameter > PL_MOST_RICE_PARAMETER || !pl_take_varint(&packet, &count) ||
        count != entries->count || !pl_take(&packet, pl_ceil_div(count * parameter, 8), &lows) ||
        !pl_take_varint(&packet, &size) || size >= 8 * words)
        return false;
    uint64_t *unary = entries->mask;
    unary[size / 8] = 0;
    if (!pl_take_into(&packet, unary, size) ||
        kernels->popcount(unary, pl_ceil_div(size, 8)) != count ||
        !kernels->read_places(unary, pl_ceil_div(size, 8), count, parameter, lows, entries->places,
                              words * PL_WORD))
        return false;
    pl_span fields;
    pl_packing packing;
    pl_span symbols;
    return pl_take(&packet, PL_PACKING_BYTES, &fields) && pl_load_packing(fields.data, &packing) &&
           pl_take(&packet, pl_ceil_div(count * pl_symbol_bits(packing), 8), &symbols) &&
           kernels->unpack_values(packing, symbols, packet, count, entries->values) == packet.size;
}

static bool read_by_mask(pl_codec *codec, size_t words, pl_span packet, pl_entries *entries,
                         pl_error *error) {
    if (packet.size > 0 && (packet.data[0] == PL_MODELLED || packet.data[0] > PL_PACKED))
        return pl_malformed(error, "its kind is not one that an update may hold");
    pl_sparse decoded = {entries->mask, entries->values};
    if (!pl_decode(codec, &(pl_chunk){.words = words}, packet, &decoded, error))
        return false;
    entries->count = decoded.count;
    codec->kernels->list_places(decoded.mask, words, decoded.count, entries->places);
    return true;
}

bool pl_read_entries(pl_codec *codec, size_t words, pl_span packet, pl_entries *entries,
                     pl_error *error) {
    if (!read_directly(codec->kernels, words, packet, entries) &&
        !read_by_mask(codec, words, packet, entries, error))
        return false;
    /* Rounding can take a value up to the limit itself. Zero wraps round to the top. */
    unsigned impossible = 0;
    for (size_t i = 0; i < entries->count; i++)
        impossible |= (pl_bits(entries->values[i]) & 0x7FFFFFFF) - 1 >= PL_LIMIT_BITS;
    return !impossible || pl_malformed(error, "it has a value that is zero, NaN or above 2^100");
}
