/* Updates. The first byte picks the reader's sharding and instruction set. If it is odd, the rest
 * is an update, whose checksum is repaired. Otherwise it is the size of an index, that index before
 * compression, and the chunks. The library must read it as the tests' own decoder does, and
 * pl_visit_update must accept just what pulse_apply does. */
#include <zstd.h>

#include "fuzz/target.h"
#include "support/update_decoder.h"
#include "support/update_reader.h"

enum {
    HEADER = 20,
    CHECKSUM = 8
};

static pulse_updater *updater_for(bool scalar) {
    static pulse_updater *made[2];
    if (!made[scalar]) {
        setenv("PULSELOCO_ISA", scalar ? "scalar" : "auto", 1);
        REQUIRE(pulse_updater_create(1, &made[scalar]) == PULSE_OK);
    }
    return made[scalar];
}

/* Returns the update's size. */
static size_t assemble(pl_span index, pl_span chunks, uint8_t *update) {
    size_t frame =
        ZSTD_compress(update + HEADER, ZSTD_compressBound(index.size), index.data, index.size, 1);
    pl_store32(mempcpy(update, "PULSEUPD", 8), 1);
    pl_store32(update + 12, (uint32_t)index.size);
    pl_store32(update + 16, (uint32_t)frame);
    memcpy(update + HEADER + frame, chunks.data, chunks.size);
    return HEADER + frame + chunks.size + CHECKSUM;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2)
        return 0;
    pl_span bytes = {data + 1, size - 1};
    pl_span chunks = {data + 2, size - 2};
    pl_span index;
    uint8_t *assembled = allocate(HEADER + ZSTD_compressBound(size) + CHECKSUM, 1);
    if (data[0] % 2 == 0 && pl_take(&chunks, data[1], &index))
        bytes = (pl_span){assembled, assemble(index, chunks, assembled)};
    /* With no slack after it, a sanitizer sees any read past the end. */
    void *update = memcpy(allocate(bytes.size, 1), bytes.data, bytes.size);
    seal_update(update, bytes.size);
    read_both_ways(updater_for(data[0] & 2), &on_host, (pulse_update){update, bytes.size},
                   data[0] >> 2, NULL);
    REQUIRE(failed_expectations() == 0);
    free(update);
    free(assembled);
    return 0;
}

static void take_both_forms(void (*take)(const void *, size_t), pulse_update update,
                            uint8_t choice) {
    const uint8_t *bytes = update.data;
    uint8_t *seed = allocate(update.size + 256, 1);
    seed[0] = choice | 1;
    memcpy(seed + 1, bytes, update.size);
    take(seed, 1 + update.size);

    size_t frame = pl_load32(bytes + 16);
    size_t index = ZSTD_decompress(seed + 2, 255, bytes + HEADER, frame);
    size_t chunks = update.size - HEADER - frame - CHECKSUM;
    REQUIRE(!ZSTD_isError(index));
    seed[0] = choice & 0xFE;
    seed[1] = (uint8_t)index;
    memcpy(seed + 2 + index, bytes + HEADER + frame, chunks);
    take(seed, 2 + index + chunks);
    free(seed);
}

void make_seeds(void (*take)(const void *data, size_t size)) {
    float *theta = allocate(golden_model.elements, sizeof(float));
    float *local = allocate(golden_model.elements, sizeof(float));
    float *const arrays[STATE_ARRAYS] = {theta, local};
    rng random = {1};
    for (int seed = 0; seed < 2 * DATA_KINDS; seed++) {
        data_kind kind = (data_kind)(seed / 2);
        for (size_t i = 0; i < golden_model.elements; i++)
            local[i] = random_local(&random, kind, theta[i] = random_weight(&random, kind));
        /* The last tensor is large, so it takes part only where few entries are sent. */
        rank_view views[2];
        bool has_all = kind <= DATA_RARE && seed % 2;
        cut_model(&random, &golden_model, has_all ? 0x1F : 0x0F, views, 1 + seed % 2);
        load_view(views, &on_host, 0, arrays);
        pulse_rule rule = PULSE_RULE_INIT;
        rule.dither = (float)(seed % 3 == 0);
        pulse_selection selection;
        REQUIRE(pulse_select(updater_for(false), views->shards, views->count, &rule, &selection) ==
                PULSE_OK);
        take_both_forms(take, selection.update, (uint8_t)(has_all ? 2 * seed : 0x80 | 6 * seed));
        expect_view(views, &on_host, 0, arrays, "a seed");
        for (int rank = 0; rank <= seed % 2; rank++)
            free_view(&views[rank]);
    }
    free(theta);
    free(local);
}
