/* Codes the positions of a chunk's entries, using theta. A weight close to a BF16 rounding boundary
 * is likely to cross it, so elements are divided into classes by that distance, and each class's
 * entries are coded as a subset of the class. The few entries outside all classes are a subset of
 * the whole chunk. */
#include "codec/modelled.h"
#include "codec/rice.h"

enum {
    STRIDE = PL_CHUNK_WORDS + 2
};

typedef struct scratch {
    uint64_t members[PL_CLASSES][STRIDE];
    uint64_t set[STRIDE];
    uint64_t unary[STRIDE];
} scratch;

/* Returns scratch with each class's members, or NULL if out of memory. */
static scratch *find_members(pl_codec *codec, const pl_chunk *chunk, pl_classes classes,
                             pl_error *error) {
    scratch *masks = pl_buffer_reserve(&codec->masks, sizeof *masks, codec->workspace, error);
    if (!masks || classes.count == 0)
        return masks;
    uint64_t *near = (uint64_t *)masks;
    for (size_t i = 0; i < chunk->run_count; i++) {
        const pl_theta_run *run = &chunk->runs[i];
        codec->kernels->classify(run->theta, run->words, classes.limits, near, STRIDE);
        near += run->words;
    }
    for (size_t c = classes.count - 1; c > 0; c--)
        for (size_t word = 0; word < chunk->words; word++)
            masks->members[c][word] &= ~masks->members[c - 1][word];
    return masks;
}

/* Returns the most bytes that the positions can take. The classes together have at most one item
 * for each element, and so does the subset of entries in no class. */
size_t pl_positions_bound(size_t words, size_t count) {
    return 1 + PL_CLASSES + (PL_CLASSES + 1) * 16 + 8 + PL_MIN(3 * count, 20 * words);
}

uint8_t *pl_write_classes(pl_classes classes, uint8_t *out) {
    *out++ = (uint8_t)classes.count;
    return (uint8_t *)memcpy(out, classes.limits, classes.count) + classes.count;
}

uint8_t *pl_write_positions(pl_codec *codec, const pl_chunk *chunk, pl_classes classes,
                            const uint64_t *mask, uint8_t *out, pl_error *error) {
    const pl_kernels *kernels = codec->kernels;
    scratch *masks = find_members(codec, chunk, classes, error);
    if (!masks)
        return NULL;
    out = pl_write_classes(classes, out);

    memcpy(masks->set, mask, chunk->words * sizeof *mask);
    masks->set[chunk->words] = 0;
    for (size_t c = 0; c < classes.count; c++)
        for (size_t word = 0; word < chunk->words; word++)
            masks->set[word] &= ~masks->members[c][word];
    out = pl_rice_write(kernels, masks->set, chunk->words * PL_WORD,
                        kernels->popcount(masks->set, chunk->words), masks->unary, out);

    for (size_t c = 0; c < classes.count; c++) {
        size_t size = kernels->extract(mask, masks->members[c], chunk->words, masks->set);
        size_t count = kernels->popcount(masks->set, pl_ceil_div(size, 64));
        out = pl_rice_write(kernels, masks->set, size, count, masks->unary, out);
    }
    return out;
}

bool pl_read_classes(pl_span *packet, bool has_theta, pl_classes *classes, pl_error *error) {
    uint8_t count = 0;
    *classes = (pl_classes){0};
    bool possible = pl_take_into(packet, &count, 1) && count <= (has_theta ? PL_CLASSES : 0) &&
                    pl_take_into(packet, classes->limits, count);
    classes->count = count;
    for (size_t c = 1; possible && c < count; c++)
        possible = classes->limits[c] > classes->limits[c - 1];
    return possible || pl_malformed(error, "its classes are impossible");
}

bool pl_read_positions(pl_codec *codec, const pl_chunk *chunk, pl_span *packet, uint64_t *mask,
                       pl_error *error) {
    const pl_kernels *kernels = codec->kernels;
    pl_classes classes;
    if (!pl_read_classes(packet, chunk->run_count > 0, &classes, error))
        return false;
    scratch *masks = find_members(codec, chunk, classes, error);
    if (!masks)
        return false;

    size_t count; /* unused, since subsets may overlap: the caller counts the whole mask */
    if (!pl_rice_read(kernels, packet, masks->set, chunk->words * PL_WORD, &count, masks->unary))
        return pl_malformed(error, "its gaps are impossible");
    memcpy(mask, masks->set, chunk->words * sizeof *mask);

    for (size_t c = 0; c < classes.count; c++) {
        size_t size = kernels->popcount(masks->members[c], chunk->words);
        if (!pl_rice_read(kernels, packet, masks->set, size, &count, masks->unary))
            return pl_malformed(error, "the gaps of one of its classes are impossible");
        kernels->deposit(masks->set, masks->members[c], chunk->words, mask);
    }
    return true;
}
