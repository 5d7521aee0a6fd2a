/* Packets: nothing is lost, and no bytes can lead the decoder astray. */
#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>

#include "codec/codec.h"
#include "codec/rice.h"
#include "emulated/packets.h"
#include "support/trainer.h"

/* A chunk's entries, and a codec for them. */
typedef struct specimen {
    pl_workspace workspace;
    pl_codec codec;
    trainer data;
    pl_theta_run runs[2];
    uint8_t quanta[PL_CHUNK_WORDS];
    pl_chunk chunk;
    pl_sparse entries;
} specimen;

static void make_specimen(specimen *self, uint64_t seed, size_t words) {
    rng random = {seed};
    const char *why;
    *self = (specimen){.codec = {pl_kernels_find(NULL, &why), &self->workspace},
                       .data = make_trainer((int)seed, words * PL_WORD, seed % DATA_KINDS),
                       .entries = {allocate(words, sizeof(uint64_t)),
                                   allocate(words * PL_WORD + PL_SLACK, sizeof(float))}};
    bool gated = random_below(&random, 4);
    size_t cut = random_below(&random, words);
    self->runs[0] = (pl_theta_run){self->data.theta, cut};
    self->runs[1] = (pl_theta_run){self->data.theta + cut * PL_WORD, words - cut};
    pl_rule rule = {.form = gated ? PL_FORM_GATED : PL_FORM_LOSSLESS,
                    .mantissa_bits =
                        gated && random_below(&random, 2) ? (int)random_below(&random, 23) : 23,
                    .gate_scale = (float)(1 << random_below(&random, 7)) / 2};
    self->chunk = (pl_chunk){words, self->runs, gated ? 2 : 0, rule.gate_scale};
    pl_arrays arrays = {.all = {self->data.grad, NULL, gated ? self->data.theta : NULL,
                                gated ? self->data.residual : NULL}};
    bool in_range;
    self->entries.count = self->codec.kernels->gate(&rule, arrays, words, self->entries.mask,
                                                    self->entries.values, &in_range, NULL);
}

/* Selects its entries anew, by the dithered rule. */
static void dither_specimen(specimen *self, uint8_t code) {
    self->chunk = (pl_chunk){.words = self->chunk.words, .quanta = self->quanta};
    pl_arrays arrays = {.all = {self->data.grad, NULL, self->data.theta, self->data.residual}};
    self->entries.count = self->codec.kernels->dither(
        &(pl_rule){.form = PL_FORM_GATED, .dither = code}, arrays, self->chunk.words, code,
        self->quanta, self->entries.mask, self->entries.values, &(bool){true}, NULL);
}

static void make_any_specimen(specimen *self, uint64_t seed, size_t words) {
    make_specimen(self, seed, words);
    if (seed % 5 < 2)
        dither_specimen(self, (uint8_t)(1 + seed % PL_DITHER_CODES));
}

static void free_sparse(pl_sparse entries) {
    free(entries.mask);
    free(entries.values);
}

static void free_specimen(specimen *self) {
    pl_codec_release(&self->codec);
    cr_assert_eq(self->workspace.used, 0);
    free_trainer(&self->data);
    free_sparse(self->entries);
}

/* In memory of exactly its size, so that a sanitizer sees any read past it. */
static uint8_t *copy_of(const uint8_t *data, size_t size) {
    uint8_t *copy = allocate(size, 1);
    return size ? memcpy(copy, data, size) : copy;
}

static uint8_t *encode(specimen *self, pl_coding coding, size_t *size) {
    pl_span packet;
    pl_buffer home = {0};
    pl_error error = {0};
    cr_assert(pl_encode(&self->codec, coding, &self->chunk, self->entries,
                        (pl_storage){&home, self->codec.workspace}, &packet, &error));
    *size = packet.size;
    uint8_t *copy = copy_of(packet.data, packet.size);
    pl_buffer_release(&home, &self->workspace);
    return copy;
}

static bool decode(specimen *self, pl_span packet, pl_sparse *entries) {
    size_t capacity = pl_packet_capacity(&self->chunk, packet);
    *entries = (pl_sparse){allocate(self->chunk.words, sizeof(uint64_t)),
                           allocate(capacity + PL_SLACK, sizeof(float))};
    pl_error error = {0};
    if (!pl_decode(&self->codec, &self->chunk, packet, entries, &error)) {
        EXPECT(error.status == PULSE_ERROR_CORRUPT);
        return false;
    }
    EXPECT(entries->count <= capacity);
    EXPECT(self->codec.kernels->popcount(entries->mask, self->chunk.words) == entries->count);
    return true;
}

Test(codec, round_trips_and_is_never_larger_than_dense) {
    bool kinds_seen[PL_QUANTA + 1] = {false};
    for (uint64_t seed = 0; seed < 1000; seed++) {
        specimen s;
        make_any_specimen(&s, seed, seed % 7 == 0 ? PL_CHUNK_WORDS : 1 + seed % 97);
        size_t sizes[PL_CODINGS];
        for (pl_coding coding = 0; coding < PL_CODINGS; coding++) {
            uint8_t *packet = encode(&s, coding, &sizes[coding]);
            pl_sparse got;
            cr_assert(decode(&s, (pl_span){packet, sizes[coding]}, &got));
            cr_assert_eq(got.count, s.entries.count);
            cr_assert_eq(memcmp(got.mask, s.entries.mask, s.chunk.words * sizeof(uint64_t)), 0);
            cr_assert_eq(memcmp((void *)got.values, (void *)s.entries.values, got.count * 4), 0);
            if (sizes[coding] > 0) {
                kinds_seen[packet[0]] = true;
                cr_assert(packet[0] != PL_PACKED || coding == PL_CODING_PACKED);
                cr_assert(packet[0] != PL_MODELLED || coding == PL_CODING_MODELLED);
                cr_assert(packet[0] != PL_PACKED || sizes[coding] < sizes[PL_CODING_PLAIN]);
            }
            free_sparse(got);
            free(packet);
        }
        cr_assert_leq(sizes[PL_CODING_PACKED], sizes[PL_CODING_PLAIN]);
        cr_assert_leq(sizes[PL_CODING_MODELLED], sizes[PL_CODING_PLAIN]);
        cr_assert_leq(sizes[PL_CODING_PLAIN], 1 + s.chunk.words * PL_WORD * sizeof(float));
        free_specimen(&s);
    }
    for (pl_kind kind = 0; kind <= PL_QUANTA; kind++)
        cr_assert(kinds_seen[kind]);
    cr_assert_eq(failed_expectations(), 0);
}

static bool decodes(specimen *self, uint8_t *bytes, size_t size) {
    pl_sparse got;
    bool decoded = decode(self, (pl_span){bytes, size}, &got);
    free_sparse(got);
    free(bytes);
    return decoded;
}

Test(codec, cut_or_altered_packets_are_safe) {
    for (uint64_t seed = 0; seed < 300; seed++) {
        specimen s;
        make_any_specimen(&s, seed, 1 + seed * 37 % 150);
        rng random = {seed};
        size_t size;
        uint8_t *packet = encode(&s, seed % PL_CODINGS, &size);
        if (size > 0 && packet[0] != PL_MODELLED) {
            uint8_t *longer = memcpy(allocate(size + 1, 1), packet, size);
            longer[size] = 0;
            EXPECT(!decodes(&s, longer, size + 1));
        }
        for (int attempt = 0; size > 1 && attempt < 300; attempt++) {
            size_t cut = 1 + random_below(&random, size - 1);
            EXPECT(!decodes(&s, copy_of(packet, cut), cut));
            uint8_t *altered = copy_of(packet, size);
            for (size_t n = 1 + random_below(&random, 3); n > 0; n--)
                altered[random_below(&random, attempt % 2 ? size : PL_MIN(size, 24))] =
                    (uint8_t)random_bits(&random);
            decodes(&s, altered, size);
        }
        free(packet);
        free_specimen(&s);
    }
    cr_assert_eq(failed_expectations(), 0);
}

Test(codec, every_instruction_set_gives_the_same_packets) {
    static const char *const names[] = {"scalar", "avx2", "avx512", "neon"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        const char *why;
        const pl_kernels *kernels = pl_kernels_find(names[i], &why);
        cr_assert(!kernels || packets_match_scalar(kernels));
    }
}

Test(codec, packed_packets_do_not_depend_on_theta) {
    for (uint64_t seed = 0; seed < 80; seed++) {
        specimen s;
        make_specimen(&s, seed, 100);
        size_t sizes[2];
        uint8_t *with = encode(&s, PL_CODING_PACKED, &sizes[0]);
        s.chunk = (pl_chunk){.words = s.chunk.words};
        uint8_t *without = encode(&s, PL_CODING_PACKED, &sizes[1]);
        cr_assert(sizes[0] == sizes[1] && memcmp(with, without, sizes[0]) == 0);
        cr_assert(decodes_to(&s.codec, &s.chunk, (pl_span){with, sizes[0]}, s.entries));
        cr_assert(!s.codec.compressor && !s.codec.decompressor);
        free(with);
        free(without);
        free_specimen(&s);
    }
}

/* A plain packet takes 52 bits for each entry here. */
Test(codec, packed_packets_are_small_on_the_standard_workload) {
    for (int mantissa_bits = 0; mantissa_bits <= 23; mantissa_bits += 23) {
        specimen s;
        make_specimen(&s, DATA_TRAINING, PL_CHUNK_WORDS);
        rng random = {1};
        for (size_t i = 0; i < s.data.count; i++) {
            float theta = s.data.theta[i] = 0.027F * random_normal(&random);
            s.data.grad[i] = theta - (theta - 2.2e-6F * random_normal(&random));
            s.data.residual[i] = 0;
        }
        pl_rule rule = {.form = PL_FORM_GATED, .mantissa_bits = mantissa_bits, .gate_scale = 1};
        pl_arrays arrays = {.all = {s.data.grad, NULL, s.data.theta, s.data.residual}};
        s.entries.count = s.codec.kernels->gate(&rule, arrays, PL_CHUNK_WORDS, s.entries.mask,
                                                s.entries.values, &(bool){true}, NULL);
        size_t size;
        free(encode(&s, PL_CODING_PACKED, &size));
        cr_assert_leq(8 * size, (mantissa_bits ? 26 : 10) * s.entries.count);
        free_specimen(&s);
    }
}

/* The example in docs/packet-format.md, and each of its parameters out of range in turn. */
Test(codec, a_packed_packet_reads_as_documented) {
    static const uint8_t packet[] = {4,    3,   4,   3, 0x13, 0x02, 1,    0x13,
                                     0x11, 127, 125, 3, 1,    0x3A, 0x00, 0x35};
    static const struct {
        size_t at;
        uint8_t byte;
    } faults[] = {{0, 5}, {1, 2}, {2, 17}, {7, 0x83}, {8, 0x14}, {8, 0x51}, {11, 9}, {12, 23}};
    specimen s;
    make_specimen(&s, 0, 1);
    uint64_t mask = 1 << 3 | 1 << 5 | UINT64_C(1) << 40;
    float values[] = {1.5F, -1.25F, 24};
    cr_assert(decodes_to(&s.codec, &s.chunk, (pl_span){packet, sizeof packet},
                         (pl_sparse){&mask, values, 3}));
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) {
        uint8_t *altered = copy_of(packet, sizeof packet);
        altered[faults[i].at] = faults[i].byte;
        cr_assert_not(decodes(&s, altered, sizeof packet), "fault %zu", i);
    }
    free_specimen(&s);
}

/* Of the numbers of quanta, zeros included, as independent draws from their own histogram. */
static double entropy_bits(const specimen *self) {
    enum {
        MOST = 4096
    };
    size_t elements = self->chunk.words * PL_WORD;
    size_t counts[2 * MOST] = {[MOST] = elements - self->entries.count};
    const float *value = self->entries.values;
    for (size_t i = 0; i < elements; i++) {
        if (!(self->entries.mask[i / PL_WORD] >> i % PL_WORD & 1))
            continue;
        float quanta = ldexpf(*value++, 127 - self->quanta[i / PL_WORD]);
        cr_assert_lt(fabsf(quanta), MOST);
        counts[MOST + (int)quanta]++;
    }
    double bits = 0;
    for (size_t k = 0; k < sizeof counts / sizeof *counts; k++)
        bits += counts[k] ? (double)counts[k] * log2((double)elements / (double)counts[k]) : 0;
    return bits;
}

/* From one entry in a thousand, to dozens of quanta in every element. */
Test(codec, packets_of_quanta_are_within_15_percent_of_their_entropy) {
    for (int octave = -2; octave <= 13; octave++) {
        specimen s;
        make_specimen(&s, DATA_TRAINING, PL_CHUNK_WORDS);
        rng random = {1};
        for (size_t i = 0; i < s.data.count; i++) {
            s.data.grad[i] = ldexpf(2.2e-6F, octave) * random_normal(&random);
            s.data.residual[i] = 0;
        }
        dither_specimen(&s, pl_dither_code(1));
        size_t size;
        free(encode(&s, PL_CODING_MODELLED, &size));
        cr_expect_leq(8.0 * (double)size, 1.15 * entropy_bits(&s),
                      "octave %d: %zu bits against %.0f", octave, 8 * size, entropy_bits(&s));
        free_specimen(&s);
    }
}

/* The example in docs/packet-format.md. */
Test(codec, a_packet_of_quanta_reads_as_documented_and_only_under_its_rule) {
    static const uint8_t packet[] = {5, 3, 0x13, 0x32, 0x15, 0x02, 0x02};
    specimen s;
    make_specimen(&s, 0, 1);
    cr_assert_not(decodes(&s, copy_of(packet, sizeof packet), sizeof packet));
    s.chunk = (pl_chunk){.words = 1, .quanta = (uint8_t[]){126}};
    uint64_t mask = 1 << 3 | 1 << 5 | UINT64_C(1) << 40;
    float values[3 + PL_SLACK] = {0.5F, -0.5F, 1.5F};
    cr_assert(decodes_to(&s.codec, &s.chunk, (pl_span){packet, sizeof packet},
                         (pl_sparse){&mask, values, 3}));
    free_specimen(&s);
}

/* The encoder's buffers are sized by these bounds. Members bunched at the end make the longest
 * unary parts. */
Test(codec, gaps_round_trip_within_their_bound_at_any_density) {
    enum {
        MOST = PL_CHUNK_WORDS * PL_WORD
    };
    static uint64_t original[PL_CHUNK_WORDS + 2];
    static uint64_t set[PL_CHUNK_WORDS + 2];
    static uint64_t scratch[PL_CHUNK_WORDS + 2];
    static uint8_t bytes[MOST];
    const char *why;
    const pl_kernels *kernels = pl_kernels_find(NULL, &why);
    rng random = {5};
    for (int attempt = 0; attempt < 3000; attempt++) {
        size_t size = attempt % 4 ? random_below(&random, 3000) : MOST;
        size_t wanted = random_below(&random, size + 1) >> (attempt % 3 ? 0 : attempt % 17);
        memset(original, 0, sizeof original);
        for (size_t i = 0; i < size; i++)
            if (attempt % 5 ? random_below(&random, size) < wanted : i >= size - wanted)
                original[i / 64] |= UINT64_C(1) << i % 64;
        size_t count = kernels->popcount(original, PL_CHUNK_WORDS);
        memcpy(set, original, sizeof set);
        pl_span packet = {
            bytes, (size_t)(pl_rice_write(kernels, set, size, count, scratch, bytes) - bytes)};
        EXPECT(packet.size <= 16 + PL_MIN(20 * count / 8, size * 5 / 32));
        size_t members;
        EXPECT(pl_rice_read(kernels, &packet, set, size, &members, scratch) && packet.size == 0 &&
               members == count);
        EXPECT(memcmp(set, original, pl_ceil_div(size, 64) * sizeof *set) == 0);
    }
    cr_assert_eq(failed_expectations(), 0);
}
