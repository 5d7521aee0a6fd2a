#include "update/entries.h"

#include "codec/packed.h"

/* Reads the usual packet, which is packed and has Rice-coded gaps, straight into places. Going by
 * way of a mask, as pl_decode does, takes most of the time if entries are few. Returns false for
 * any other packet, valid or not. */
static bool read_directly(const pl_kernels *kernels, size_t words, pl_span packet,
                          pl_entries *entries) {
    pl_kind kind;
    return pl_read_head(words, &packet, &kind, &entries->count) && kind == PL_PACKED &&
           pl_list_packed(kernels, words, packet,
                          (pl_sparse){NULL, entries->values, entries->count}, entries->places);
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
