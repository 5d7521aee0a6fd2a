/* Packets. The first byte picks the weights and the rule, and the second the chunk's size. The rest
 * is a packet, which all instruction sets must read alike. */
#include "codec/codec.h"
#include "fuzz/target.h"
#include "support/trainer.h"

enum {
    IS_LOSSLESS = 0x08,
    DITHER_SHIFT = 4 /* the first byte's top bits, if any is set, are a pl_dither_code */
};

static trainer *weights_of(uint8_t choice) {
    static trainer made[DATA_KINDS];
    trainer *t = &made[choice % DATA_KINDS];
    if (!t->theta)
        *t = make_trainer(0, (size_t)PL_CHUNK_WORDS * PL_WORD, choice % DATA_KINDS);
    return t;
}

static pl_sparse room_for(const pl_chunk *chunk, size_t count) {
    return (pl_sparse){allocate(chunk->words, sizeof(uint64_t)),
                       allocate(count + PL_SLACK, sizeof(float))};
}

/* Also gives the entries that a rank would send. The chunk lasts until the next call. */
static pl_chunk select_chunk(const uint8_t head[2], pl_sparse *entries) {
    static pl_theta_run run;
    static uint8_t quanta[PL_CHUNK_WORDS];
    const char *why;
    const pl_kernels *kernels = pl_kernels_find(NULL, &why);
    const trainer *t = weights_of(head[0]);
    uint8_t dither = head[0] >> DITHER_SHIFT;
    bool gated = dither || !(head[0] & IS_LOSSLESS);
    size_t words = head[1] == 255 ? PL_CHUNK_WORDS : 1 + (size_t)head[1] % 64;
    run = (pl_theta_run){t->theta, words};
    pl_chunk chunk = {words, &run, gated && !dither, 1, dither ? quanta : NULL};
    pl_rule rule = {.form = gated ? PL_FORM_GATED : PL_FORM_LOSSLESS,
                    .mantissa_bits = chunk.run_count && head[1] % 2 ? 2 : 23,
                    .gate_scale = 1,
                    .dither = dither};
    pl_arrays arrays = {
        .all = {t->grad, NULL, gated ? t->theta : NULL, gated ? t->residual : NULL}};
    *entries = room_for(&chunk, words * PL_WORD);
    bool in_range;
    entries->count = dither ? kernels->dither(&rule, arrays, words, 0, quanta, entries->mask,
                                              entries->values, &in_range, NULL)
                            : kernels->gate(&rule, arrays, words, entries->mask, entries->values,
                                            &in_range, NULL);
    return chunk;
}

static void free_sparse(pl_sparse entries) {
    free(entries.mask);
    free(entries.values);
}

static bool same_entries(const pl_chunk *chunk, pl_sparse a, pl_sparse b) {
    return memcmp(a.mask, b.mask, chunk->words * sizeof *a.mask) == 0 &&
           memcmp((void *)a.values, (void *)b.values, a.count * sizeof(float)) == 0;
}

static bool decode(const char *isa, const pl_chunk *chunk, pl_span packet, pl_sparse *entries) {
    static pl_workspace workspace;
    const char *why;
    const pl_kernels *kernels = pl_kernels_find(isa, &why);
    pl_codec codec = {kernels ? kernels : pl_kernels_find(NULL, &why), &workspace};
    pl_error error = {0};
    *entries = room_for(chunk, pl_packet_capacity(chunk, packet));
    bool decoded = pl_decode(&codec, chunk, packet, entries, &error);
    REQUIRE(decoded ? codec.kernels->popcount(entries->mask, chunk->words) == entries->count
                    : error.status == PULSE_ERROR_CORRUPT);
    pl_codec_release(&codec);
    return decoded;
}

/* Decoded entries can be any bits at any positions, so they also try the encoders of packed packets
 * and of quanta. */
static void repack(const pl_chunk *chunk, pl_sparse entries) {
    const char *why;
    pl_workspace workspace = {0};
    pl_codec codec = {pl_kernels_find(NULL, &why), &workspace};
    pl_buffer home = {0};
    pl_span packet;
    REQUIRE(pl_encode(&codec, PL_CODING_PACKED, chunk, entries,
                      (pl_storage){&home, codec.workspace}, &packet, &(pl_error){0}));
    if (packet.size > 0 && packet.data[0] >= PL_PACKED) {
        pl_sparse again;
        REQUIRE(decode(NULL, chunk, packet, &again) && same_entries(chunk, entries, again));
        free_sparse(again);
    }
    pl_buffer_release(&home, &workspace);
    pl_codec_release(&codec);
}

static void try_packet(const uint8_t *head, pl_span packet) {
    pl_sparse first;
    pl_chunk chunk = select_chunk(head, &first);
    free_sparse(first);
    bool decoded = decode("scalar", &chunk, packet, &first);
    for (int i = 0; i < 2; i++) {
        pl_sparse other;
        REQUIRE(decode(i ? NULL : "avx2", &chunk, packet, &other) == decoded);
        REQUIRE(!decoded || same_entries(&chunk, first, other));
        free_sparse(other);
    }
    if (decoded)
        repack(&chunk, first);
    free_sparse(first);
}

static void hand_over(void (*take)(const void *, size_t), const uint8_t *head, pl_span rest) {
    uint8_t *input = memcpy(allocate(2 + rest.size, 1), head, 2);
    if (rest.size)
        memcpy(input + 2, rest.data, rest.size);
    take(input, 2 + rest.size);
    free(input);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size >= 2)
        try_packet(data, (pl_span){data + 2, size - 2});
    return 0;
}

static void seed_packet(void (*take)(const void *, size_t), const uint8_t *head, pl_coding coding) {
    const char *why;
    pl_workspace workspace = {0};
    pl_codec codec = {pl_kernels_find(NULL, &why), &workspace};
    pl_sparse entries;
    pl_chunk chunk = select_chunk(head, &entries);
    pl_buffer home = {0};
    pl_span packet;
    REQUIRE(pl_encode(&codec, coding, &chunk, entries, (pl_storage){&home, codec.workspace},
                      &packet, &(pl_error){0}));
    if (packet.size < 16000)
        hand_over(take, head, packet);
    pl_buffer_release(&home, &workspace);
    pl_codec_release(&codec);
    free_sparse(entries);
}

void make_seeds(void (*take)(const void *data, size_t size)) {
    static const uint8_t sizes[] = {0, 9, 40, 255};
    for (uint8_t choice = 0; choice < 16; choice++) {
        for (size_t i = 0; i < PL_CODINGS * sizeof sizes; i++)
            seed_packet(take, (uint8_t[]){choice, sizes[i / PL_CODINGS]}, i % PL_CODINGS);
        for (size_t i = 0; choice > 0 && i < (size_t)2 * DATA_KINDS; i++)
            seed_packet(take,
                        (uint8_t[]){(uint8_t)(choice << DITHER_SHIFT | i / 2), sizes[1 + i % 2]},
                        PL_CODING_PACKED);
    }
}
