/* An entry is *large* unless it is one quantum. A large entry sends its *excess*, the number of its
 * quanta above two, or else *escapes* and sends its float. */
#include "codec/quanta.h"

#include <math.h>

#include "codec/rice_lists.h"

enum {
    PARAMETER_BITS = 5,
    MAX_PARAMETER = 18,
    LONGEST_UNARY = 32, /* with MAX_PARAMETER, this keeps the number of quanta exact in a float */
    ESCAPE_BITS = 31,
    SIGN_GROUP = 32,
    SAMPLES = 256 /* excesses from which the Rice parameter is chosen */
};

static const uint32_t NOT_WHOLE = UINT32_MAX;

/* Scratch lists, each with room for all entries. */
typedef struct lists {
    uint32_t *places;  /* each entry's position in the chunk */
    uint32_t *large;   /* indices of entries */
    uint32_t *escaped; /* indices into `large` */
    uint32_t *excesses;
    uint32_t *scratch;
} lists;

static bool make_lists(pl_codec *codec, size_t count, lists *all, pl_error *error) {
    size_t room = count + PL_SLACK;
    uint32_t *first =
        pl_buffer_reserve(&codec->symbols, 5 * room * sizeof *first, codec->workspace, error);
    if (first)
        *all = (lists){first, first + room, first + 2 * room, first + 3 * room, first + 4 * room};
    return first != NULL;
}

size_t pl_quanta_bound(size_t count) {
    /* For each entry, three subsets, a sign and the longest excess. Then the counts, and slack. */
    return count * (3 * 20 + 1 + MAX_PARAMETER + LONGEST_UNARY) / 8 + 24;
}

static unsigned bits_to_count_to(size_t size) {
    return size > 1 ? 64 - (unsigned)__builtin_clzll(size - 1) : 0;
}

/* Writes a subset that is usually empty, with its count. */
static void put_exceptions(pl_bit_writer *writer, const uint32_t *members, size_t count,
                           size_t size, uint32_t *scratch) {
    pl_put_bits(writer, count > 0, 1);
    if (count == 0)
        return;
    pl_put_bits(writer, count - 1, bits_to_count_to(size));
    pl_put_subset(writer, members, count, size, scratch);
}

static bool take_exceptions(pl_bit_reader *reader, uint32_t *members, size_t *count, size_t size,
                            uint32_t *scratch) {
    *count = pl_take_bits(reader, 1) ? (size_t)pl_take_bits(reader, bits_to_count_to(size)) + 1 : 0;
    return *count <= size && pl_take_subset(reader, members, *count, size, scratch);
}

static uint32_t quantum_bits(const pl_chunk *chunk, uint32_t place) {
    return (uint32_t)chunk->quanta[place / PL_WORD] << 23;
}

static uint32_t excess_of(const pl_chunk *chunk, uint32_t place, float value) {
    float quanta = fabsf(value) * pl_float(pl_inverse_bits(chunk->quanta[place / PL_WORD]));
    bool is_whole = quanta >= 2 && quanta <= 0x1p23F && quanta == (float)(int32_t)quanta;
    return is_whole ? (uint32_t)quanta - 2 : NOT_WHOLE;
}

static bool escapes(uint32_t excess, unsigned parameter) {
    return excess >> parameter >= LONGEST_UNARY;
}

/* Returns the parameter that takes the fewest bits on a sample. */
static unsigned choose_parameter(const uint32_t *excesses, size_t count) {
    uint32_t sample[SAMPLES];
    size_t sampled = 0;
    uint32_t any_bits = 0;
    for (size_t i = 0; i < count; i += pl_sample_stride(count, SAMPLES)) {
        sample[sampled++] = excesses[i];
        any_bits |= excesses[i] == NOT_WHOLE ? 0 : excesses[i];
    }
    unsigned best = 0;
    uint32_t fewest = UINT32_MAX;
    for (unsigned parameter = 0; parameter <= MAX_PARAMETER && any_bits >> parameter; parameter++) {
        uint32_t bits = 0;
        for (size_t i = 0; i < sampled; i++)
            bits += escapes(sample[i], parameter) ? ESCAPE_BITS + 4
                                                  : parameter + 1 + (sample[i] >> parameter);
        best = bits < fewest ? parameter : best;
        fewest = PL_MIN(bits, fewest);
    }
    return best;
}

static void put_signs(pl_bit_writer *writer, const float *values, size_t count) {
    for (size_t first = 0; first < count; first += SIGN_GROUP) {
        unsigned group = (unsigned)PL_MIN(count - first, SIGN_GROUP);
        uint64_t signs = 0;
        for (unsigned i = 0; i < group; i++)
            signs |= (uint64_t)(pl_bits(values[first + i]) >> 31) << i;
        pl_put_bits(writer, signs, group);
    }
}

static void put_large(pl_bit_writer *writer, const pl_chunk *chunk, const float *values, lists all,
                      size_t large) {
    for (size_t i = 0; i < large; i++)
        all.excesses[i] = excess_of(chunk, all.places[all.large[i]], values[all.large[i]]);
    unsigned parameter = choose_parameter(all.excesses, large);
    size_t escaped = 0;
    for (size_t i = 0; i < large; i++) {
        uint32_t excess = all.excesses[i];
        all.excesses[i - escaped] = excess;
        all.escaped[escaped] = (uint32_t)i;
        escaped += escapes(excess, parameter);
    }
    put_exceptions(writer, all.escaped, escaped, large, all.scratch);
    pl_put_bits(writer, parameter, PARAMETER_BITS);
    pl_put_numbers(writer, all.excesses, large - escaped, parameter);
    for (size_t i = 0; i < escaped; i++)
        pl_put_bits(writer, pl_bits(fabsf(values[all.large[all.escaped[i]]])), ESCAPE_BITS);
}

uint8_t *pl_write_quanta(pl_codec *codec, const pl_chunk *chunk, pl_sparse entries, uint8_t *out,
                         pl_error *error) {
    lists all;
    if (!make_lists(codec, entries.count, &all, error))
        return NULL;
    codec->kernels->list_bits(entries.mask, chunk->words, all.places);
    size_t large = 0;
    for (size_t i = 0; i < entries.count; i++) {
        all.large[large] = (uint32_t)i;
        large += pl_bits(fabsf(entries.values[i])) != quantum_bits(chunk, all.places[i]);
    }
    pl_bit_writer writer = {.next = out};
    pl_put_subset(&writer, all.places, entries.count, chunk->words * PL_WORD, all.scratch);
    put_signs(&writer, entries.values, entries.count);
    put_exceptions(&writer, all.large, large, entries.count, all.scratch);
    if (large > 0)
        put_large(&writer, chunk, entries.values, all, large);
    return pl_bits_end(&writer);
}

/* Each large value starts as one quantum with its sign, and is given its magnitude here. */
static bool take_large(pl_bit_reader *reader, float *values, lists all, size_t large) {
    size_t escaped;
    if (!take_exceptions(reader, all.escaped, &escaped, large, all.scratch))
        return false;
    unsigned parameter = pl_take_bits(reader, PARAMETER_BITS);
    if (parameter > MAX_PARAMETER || !pl_take_numbers(reader, all.excesses, large - escaped,
                                                      parameter, LONGEST_UNARY << parameter))
        return false;
    for (size_t i = 0, passed = 0; i < large; i++) {
        float *value = &values[all.large[i]];
        if (passed < escaped && all.escaped[passed] == i) {
            *value = copysignf(pl_float(pl_take_bits(reader, ESCAPE_BITS)), *value);
            passed++;
        } else {
            *value *= (float)(all.excesses[i - passed] + 2);
        }
    }
    return true;
}

bool pl_read_quanta(pl_codec *codec, const pl_chunk *chunk, pl_span packet, pl_sparse entries,
                    pl_error *error) {
    lists all;
    if (!make_lists(codec, entries.count, &all, error))
        return false;
    pl_bit_reader reader = {.bytes = packet};
    if (!pl_take_subset(&reader, all.places, entries.count, chunk->words * PL_WORD, all.scratch))
        return pl_malformed(error, "its gaps are impossible");
    for (size_t i = 0; i < entries.count; i++) {
        uint32_t place = all.places[i];
        ((uint8_t *)entries.mask)[place / 8] |= (uint8_t)(1U << place % 8);
        entries.values[i] = pl_float(pl_take_bits(&reader, 1) << 31 | quantum_bits(chunk, place));
    }
    size_t large;
    if (!take_exceptions(&reader, all.large, &large, entries.count, all.scratch) ||
        (large > 0 && !take_large(&reader, entries.values, all, large)))
        return pl_malformed(error, "its numbers of quanta are impossible");
    return (pl_ceil_div(reader.at, 8) == packet.size && pl_take_bits(&reader, 8) == 0) ||
           pl_malformed(error, "its size does not fit its count");
}
