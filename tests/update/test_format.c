/* The stored format: golden files, which are never regenerated, and the size of an update. */
#include <criterion/criterion.h>
#include <stdio.h>

#include "support/team.h"
#include "support/update_reader.h"

/* The test runs in tests/golden. */
static pulse_status read_golden(const char *folder, const char *name, uint64_t *digest) {
    static char bytes[1 << 14];
    char path[64];
    snprintf(path, sizeof path, "update-1/%s/%s.update", folder, name);
    FILE *file = fopen(path, "rb");
    cr_assert(file, "%s cannot be opened", path);
    const pulse_update update = {bytes, fread(bytes, 1, sizeof bytes, file)};
    fclose(file);
    pulse_updater *updater;
    cr_assert(EXPECT_OK(pulse_updater_create(2, &updater)));
    pulse_status status = PULSE_OK;
    for (uint64_t sharding = 0; sharding < MOST_RANKS; sharding++)
        status = read_both_ways(updater, &on_host, update, sharding, digest);
    pulse_updater_destroy(updater);
    cr_assert(failed_expectations() == 0, "%s", path);
    return status;
}

Test(golden, valid_updates_keep_their_values) {
    static const struct {
        const char *name;
        uint64_t digest;
    } files[] = {
        {"bitmap", 0x8EC833E9F20763AE},     {"blocks", 0x698E7D38D029DE0E},
        {"dense", 0xC1D5D2E82AC9DEF7},      {"dithered", 0xCB3FC006219E2585},
        {"example", 0x56EB48D35114FC7F},    {"floats", 0x8DEFB41D89CC1BCB},
        {"gate", 0x9FE4BD7B76F498E9},       {"indices", 0x669F84C9B23D9863},
        {"no-entries", 0xA8629C241839FAEF}, {"no-tensors", 0xA8629C241839FAEF},
    };
    for (size_t i = 0; i < sizeof files / sizeof *files; i++) {
        uint64_t digest;
        cr_expect(EXPECT_OK(read_golden("valid", files[i].name, &digest)));
        cr_expect(digest == files[i].digest, "%s has the digest 0x%016llX", files[i].name,
                  (unsigned long long)digest);
    }
}

Test(golden, invalid_updates_are_refused) {
    static const char *const files[][2] = {
        {"short", "too short"},
        {"cut", "cut short"},
        {"magic", "does not start as an update"},
        {"version", "version 2"},
        {"flags", "flags"},
        {"checksum", "checksum"},
        {"index-limit", "index is too large"},
        {"frame-size", "index is too large"},
        {"index-size", "does not decompress to its size"},
        {"two-frames", "not one zstd frame"},
        {"name", "index is cut short"},
        {"reserved-bit", "\"w\" has an impossible shape"},
        {"no-dimensions", "\"scale\" has an impossible shape"},
        {"nine-dimensions", "\"w\" has an impossible shape"},
        {"huge", "\"w\" has 2^56 elements"},
        {"outside", "\"w\" has a shard that reaches outside"},
        {"twice", "\"w\" twice"},
        {"missing-chunk", "chunks are cut short"},
        {"extra-chunk", "after its last chunk"},
        {"quanta", "its kind"},
        {"order", "out of order"},
        {"padding", "past the end of tensor \"w\""},
        {"zero", "a value that is zero"},
        {"nan", "NaN"},
        {"too-large", "above 2^100"},
        {"loose-bits", "loose bits"},
    };
    for (size_t i = 0; i < sizeof files / sizeof *files; i++)
        cr_expect(EXPECT_STATUS(read_golden("invalid", files[i][0], NULL), PULSE_ERROR_CORRUPT,
                                files[i][1]),
                  "%s", files[i][0]);
}

enum {
    TENSORS = 280,
    ROWS = 16,
    COLUMNS = 1024,
    EACH = ROWS * COLUMNS
};

/* The standard workload, in as many tensors as a small model's LoRA adapters. */
static void compare_sizes(member *self) {
    static const char *const kinds[] = {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o",
                                        "mlp.gate",    "mlp.up",      "mlp.down"};
    static const size_t shape[] = {ROWS, COLUMNS};
    const size_t count = (size_t)TENSORS * EACH;
    float *theta = allocate(4 * count, sizeof(float));
    float *local = theta + count;
    rng shared = {0};
    rng own = {1 + (uint64_t)self->rank};
    for (size_t i = 0; i < count; i++)
        local[i] =
            random_local(&own, DATA_TRAINING, theta[i] = random_weight(&shared, DATA_TRAINING));
    char names[TENSORS][80];
    pulse_shard shards[TENSORS];
    pulse_outer_step_tensor fused[TENSORS];
    for (size_t t = 0; t < TENSORS; t++) {
        snprintf(names[t], sizeof names[t], "base_model.model.layers.%zu.%s_proj.lora_%c.weight",
                 t / 14, kinds[t / 2 % 7], "AB"[t % 2]);
        float *at = theta + t * EACH;
        fused[t] = (pulse_outer_step_tensor){at, at + count, at + 2 * count, at + 3 * count, EACH};
        shards[t] = (pulse_shard){names[t], at, at + count, .ndim = 2, .shape = shape};
    }
    pulse_rule rule = PULSE_RULE_INIT;
    rule.dither = 1;
    rule.site = (uint32_t)self->rank;
    pulse_updater *updater;
    pulse_selection selection = {0};
    EXPECT_OK(pulse_updater_create(1, &updater));
    EXPECT_OK(pulse_select(updater, shards, TENSORS, &rule, &selection));
    pulse_updater_destroy(updater);

    pulse_stats stats = PULSE_STATS_INIT;
    EXPECT_OK(pulse_outer_step_list(fused, TENSORS, 0.7F, 0.9F, self->comm));
    EXPECT_OK(pulse_comm_get_stats(self->comm, &stats));
    EXPECT_THAT(4 * selection.update.size <= 5 * stats.bytes_sent, "%zu bytes against %zu",
                selection.update.size, (size_t)stats.bytes_sent);
    free(theta);
}

Test(size, is_within_a_quarter_of_the_small_codec_with_hundreds_of_names) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.dither = 1;
    config.codec = PULSE_CODEC_SMALL;
    cr_assert(run_team((team){.ranks = 2, .body = compare_sizes, .config = &config}));
}
