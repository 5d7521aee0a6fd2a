#include "codec/listed.h"

#include "codec/rice.h"

typedef struct scratch {
    uint64_t sets[PL_SUBSETS][PL_CHUNK_WORDS + 2];
    uint64_t unary[PL_CHUNK_WORDS + 2];
} scratch;

static size_t items_of(const pl_listing *listing, size_t subset) {
    return subset == 0 ? listing->words * PL_WORD : listing->members[subset - 1];
}

static void fill_sets(const pl_listing *listing, scratch *masks) {
    uint8_t subsets[256] = {0};
    for (size_t c = listing->classes.count; c > 0; c--)
        memset(subsets, (int)c, listing->classes.limits[c - 1]);
    for (size_t subset = 0; subset <= listing->classes.count; subset++)
        memset(masks->sets[subset], 0, (items_of(listing, subset) / 64 + 2) * sizeof(uint64_t));
    for (size_t i = 0; i < listing->count; i++) {
        uint64_t *set = masks->sets[subsets[pl_distance_exponent(pl_bits(listing->weights[i]))]];
        set[listing->ordinals[i] / 64] |= UINT64_C(1) << listing->ordinals[i] % 64;
    }
}

bool pl_encode_listed(pl_codec *codec, const pl_listing *listing, float gate_scale, pl_span *packet,
                      pl_error *error) {
    size_t bound = PL_HEAD_BOUND + pl_positions_bound(listing->words, listing->count) +
                   pl_values_bound(listing->count);
    uint8_t *start = pl_buffer_reserve(&codec->packet, bound, codec->workspace, error);
    scratch *masks = pl_buffer_reserve(&codec->masks, sizeof *masks, codec->workspace, error);
    if (!start || !masks)
        return false;
    fill_sets(listing, masks);
    uint8_t *out =
        pl_write_classes(listing->classes, pl_write_head(start, PL_MODELLED, listing->count));
    for (size_t subset = 0; subset <= listing->classes.count; subset++) {
        uint64_t *set = masks->sets[subset];
        size_t size = items_of(listing, subset);
        size_t count = codec->kernels->popcount(set, pl_ceil_div(size, 64));
        out = pl_rice_write(codec->kernels, set, size, count, masks->unary, out);
    }
    const pl_sparse entries = {.values = listing->values, .count = listing->count};
    out = pl_write_values(codec, entries, listing->weights, gate_scale, out, error);
    if (out)
        *packet = (pl_span){start, (size_t)(out - start)};
    return out != NULL;
}

bool pl_read_ordinals(pl_codec *codec, pl_span *packet, const pl_listing *listing,
                      uint32_t ends[PL_SUBSETS], pl_error *error) {
    scratch *masks = pl_buffer_reserve(&codec->masks, sizeof *masks, codec->workspace, error);
    if (!masks)
        return false;
    uint64_t *set = masks->sets[0];
    size_t found = 0;
    for (size_t subset = 0; subset < PL_SUBSETS; subset++) {
        size_t words = 0;
        size_t count = 0;
        if (subset <= listing->classes.count) {
            if (!pl_rice_read(codec->kernels, packet, set, items_of(listing, subset), &count,
                              masks->unary))
                return pl_malformed(error, "its gaps are impossible");
            words = pl_ceil_div(items_of(listing, subset), 64);
        }
        if (found + count > listing->count)
            return pl_malformed(error, "its positions do not add up to its count");
        for (size_t word = 0; word < words; word++)
            for (uint64_t bits = set[word]; bits; bits &= bits - 1)
                listing->ordinals[found++] = (uint16_t)(word * 64 + (size_t)__builtin_ctzll(bits));
        ends[subset] = (uint32_t)found;
    }
    return found == listing->count ||
           pl_malformed(error, "its positions do not add up to its count");
}
