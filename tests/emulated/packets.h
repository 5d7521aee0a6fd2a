/* Checks that an instruction set writes the same packets as the scalar kernels, and reads them
 * back. It needs no Criterion, so that emulated instruction sets can run it too. */
#ifndef EMULATED_PACKETS_H
#define EMULATED_PACKETS_H

#include <stdlib.h>

#include "codec/codec.h"
#include "support/data.h"
#include "support/expect.h"

/* Returns a finite float other than zero, from a range of exponents and mantissa lengths that the
 * seed picks. With some seeds, a few values lie anywhere. */
static float drawn_value(rng *random, uint64_t seed) {
    uint32_t bits = (uint32_t)random_bits(random);
    size_t exponent = (seed * 51 + random_below(random, (size_t)1 << seed % 9)) % 255;
    size_t length = random_below(random, 1 + seed / 9 % 24);
    if (seed % 5 == 0)
        length = seed / 5 % 24;
    if (seed % 4 == 0 && random_below(random, 50) == 0) {
        exponent = random_below(random, 255);
        length = 23;
    }
    bits = (bits & 0x807FFFFF & UINT32_MAX << (23 - length)) | (uint32_t)exponent << 23;
    return pl_float(bits << 1 ? bits : bits | 1);
}

/* Draws entries at any density, either spread evenly or in bursts with long gaps between. */
static pl_sparse drawn_entries(uint64_t seed, size_t words) {
    rng random = {seed};
    pl_sparse entries = {allocate(words, sizeof(uint64_t)),
                         allocate(words * PL_WORD + PL_SLACK, sizeof(float))};
    memset(entries.mask, 0, words * sizeof(uint64_t));
    size_t chance = (1 + random_below(&random, 1 << 16)) >> random_below(&random, 14);
    size_t burst = seed % 3 ? SIZE_MAX : 1 + random_below(&random, 2000);
    for (size_t i = 0; i < words * PL_WORD; i++) {
        if (i / burst % 4 == 0 && random_below(&random, 1 << 16) < chance) {
            entries.mask[i / PL_WORD] |= UINT64_C(1) << i % PL_WORD;
            entries.values[entries.count++] = drawn_value(&random, seed);
        }
    }
    return entries;
}

/* Decodes from memory of exactly the packet's size, so that a sanitizer sees any read past it. */
static bool decodes_to(pl_codec *codec, const pl_chunk *chunk, pl_span packet, pl_sparse wanted) {
    uint8_t *copy = allocate(packet.size, 1);
    if (packet.size > 0)
        packet.data = memcpy(copy, packet.data, packet.size);
    pl_sparse got = {allocate(chunk->words, sizeof(uint64_t)),
                     allocate(pl_packet_capacity(chunk, packet) + PL_SLACK, sizeof(float))};
    bool same = pl_decode(codec, chunk, packet, &got, &(pl_error){0}) &&
                got.count == wanted.count &&
                memcmp(got.mask, wanted.mask, chunk->words * sizeof(uint64_t)) == 0 &&
                memcmp((void *)got.values, (void *)wanted.values, got.count * sizeof(float)) == 0;
    free(copy);
    free(got.mask);
    free(got.values);
    return same;
}

static void compare_packets(const pl_kernels *const both[2], pl_coding coding,
                            const pl_chunk *chunk, pl_sparse entries, uint64_t seed) {
    pl_workspace workspace = {0};
    pl_buffer homes[2] = {{0}};
    pl_span packets[2];
    for (int i = 0; i < 2; i++) {
        pl_codec codec = {both[i], &workspace};
        EXPECT(pl_encode(&codec, coding, chunk, entries, (pl_storage){&homes[i], &workspace},
                         &packets[i], &(pl_error){0}));
        EXPECT_THAT(decodes_to(&codec, chunk, packets[i], entries), "%s loses entries with seed %d",
                    both[i]->name, (int)seed);
        pl_codec_release(&codec);
    }
    EXPECT_THAT(packets[0].size == packets[1].size &&
                    (packets[0].size == 0 ||
                     memcmp(packets[0].data, packets[1].data, packets[0].size) == 0),
                "%s differs from scalar with seed %d", both[1]->name, (int)seed);
    for (int i = 0; i < 2; i++)
        pl_buffer_release(&homes[i], &workspace);
}

static bool packets_match_scalar(const pl_kernels *kernels) {
    int failures = failed_expectations();
    pl_kernels scalar = {.name = "scalar"};
    pl_install_scalar(&scalar);
    static float theta[PL_CHUNK_WORDS * PL_WORD];
    rng random = {1};
    for (size_t i = 0; i < sizeof theta / sizeof *theta; i++)
        theta[i] = random_weight(&random, DATA_TRAINING);
    for (uint64_t seed = 0; seed < 700; seed++) {
        size_t words = seed % 7 == 0 ? PL_CHUNK_WORDS : 1 + random_below(&random, 200);
        pl_chunk chunk = {words, &(pl_theta_run){theta, words}, seed % 11 != 0, 1};
        pl_sparse entries = drawn_entries(seed, words);
        for (pl_coding coding = 0; coding < PL_CODINGS; coding++)
            compare_packets((const pl_kernels *[]){&scalar, kernels}, coding, &chunk, entries,
                            seed);
        free(entries.mask);
        free(entries.values);
    }
    return failed_expectations() == failures;
}

#endif
