#include "support/conformance.h"

#include <stdlib.h>

#include "support/team.h"
#include "support/trainer.h"
#include "support/trial.h"
#include "support/weights.h"
#include "sync/pipeline.h"

enum {
    WORDS = 37,
    COUNT = WORDS * PL_WORD
};

/* All that the kernels give for one input. */
typedef struct results {
    size_t counts[7];
    uint64_t hash;
    uint64_t theta_hash;
    uint64_t mask[WORDS];
    uint8_t quanta[WORDS + 3];
    uint64_t near[PL_CLASSES * WORDS];
    uint64_t stream[WORDS + 2];
    uint64_t deposited[WORDS];
    float values[COUNT + PL_SLACK];
    float weights[COUNT + PL_SLACK];
    float dense[COUNT];
    float joined[COUNT];
    uint8_t symbols[COUNT];
    uint8_t loose[4 * COUNT + 8];
} results;

static void run_codec_kernels(const pl_kernels *kernels, const trainer *data, rng *random,
                              results *out) {
    size_t count = out->counts[0];
    out->counts[1] = kernels->gather(data->theta, WORDS, out->mask, out->weights);
    memset(out->weights + count, 0, PL_SLACK * sizeof(float));
    const uint8_t limits[PL_CLASSES] = {(uint8_t)random_bits(random), 108, 111};
    kernels->classify(data->theta, WORDS, limits, out->near, WORDS);
    const uint64_t *members = out->near + WORDS * random_below(random, PL_CLASSES);
    out->counts[2] = kernels->popcount(members, WORDS);
    out->counts[3] = kernels->extract(out->mask, members, WORDS, out->stream);
    kernels->deposit(out->stream, members, WORDS, out->deposited);
    for (size_t word = 0; word < WORDS; word++)
        EXPECT(out->deposited[word] == (out->mask[word] & members[word]));

    pl_value_model model = {100 + (int)random_below(random, 25), (int)random_below(random, 5) - 2,
                            20 + (int)random_below(random, 6), (int)random_below(random, 24)};
    out->counts[4] =
        kernels->split_values(model, out->values, out->weights, count, out->symbols, out->loose);
    out->counts[5] =
        kernels->join_values(model, out->symbols, (pl_span){out->loose, out->counts[4]},
                             out->weights, count, out->joined);
    EXPECT(out->counts[4] == out->counts[5]);
    EXPECT(memcmp((void *)out->joined, (void *)out->values, count * sizeof(float)) == 0);
}

static size_t select_entries(const pl_kernels *kernels, const pl_rule *rule, pl_arrays arrays,
                             size_t words, uint32_t counter, results *out, bool *in_range) {
    uint64_t *hash = arrays.theta ? &out->theta_hash : NULL;
    return rule->dither
               ? kernels->dither(rule, arrays, words, counter, out->quanta, out->mask, out->values,
                                 in_range, hash)
               : kernels->gate(rule, arrays, words, out->mask, out->values, in_range, hash);
}

static trainer run_kernels(const pl_kernels *kernels, uint64_t seed, results *out) {
    rng random = {seed};
    trainer data = make_trainer((int)seed, COUNT, seed % DATA_KINDS);
    pl_rule rule = {.form = random_below(&random, PL_FORM_LEAN + 1),
                    .gate_scale = 1.5F,
                    .divisor = (float)(1 + random_below(&random, 8)),
                    .lr = 0.7F,
                    .mu = 0.9F,
                    .add_own = random_below(&random, 2),
                    .stream = random_below(&random, 2)};
    bool lossless = rule.form == PL_FORM_LOSSLESS;
    rule.mantissa_bits = lossless || random_below(&random, 2) ? 23 : (int)random_below(&random, 23);
    if (!lossless && rule.mantissa_bits == 23 && random_below(&random, 2))
        rule.dither = (uint8_t)(1 + random_below(&random, PL_DITHER_CODES));
    pl_arrays arrays = {.all = {pl_is_step(rule.form) ? data.local : data.grad, data.out,
                                lossless ? NULL : data.theta,
                                pl_has_residual(rule.form) ? data.residual : NULL}};
    bool in_range = true;
    uint32_t counter =
        -(uint32_t)random_below(&random, (size_t)4 * COUNT); /* which may wrap around */
    out->counts[0] = select_entries(kernels, &rule, arrays, WORDS, counter, out, &in_range);
    memset(out->values + out->counts[0], 0, PL_SLACK * sizeof(float));
    EXPECT(in_range);
    out->hash = kernels->hash(data.theta, random_below(&random, COUNT * sizeof(float)));
    kernels->accumulate(out->dense, WORDS, out->mask, out->values);
    kernels->accumulate(out->dense, WORDS, out->mask, out->values);
    run_codec_kernels(kernels, &data, &random, out);
    double squares = 0;
    out->counts[6] = kernels->commit(&rule, arrays, WORDS, out->mask, out->values, out->mask,
                                     out->values, &squares);
    return data;
}

static void check_range_limit(const pl_kernels *kernels, uint8_t dither) {
    static const uint32_t values[] = {PL_LIMIT_BITS - 1, PL_LIMIT_BITS, 0x7F800000, 0x7FC00000,
                                      0x7FFFFFFF};
    const pl_rule rule = {
        .form = PL_FORM_GATED, .mantissa_bits = 23, .gate_scale = 1, .dither = dither};
    for (size_t i = 0; i < (size_t)PL_WORD * 5 * 4; i++) {
        size_t kind = i / PL_WORD;
        float inputs[3][PL_WORD] = {0};
        inputs[kind & 1][i % PL_WORD] = pl_float(values[kind / 4] | (uint32_t)(kind & 2) << 30);
        results unread;
        bool in_range = true;
        select_entries(kernels, &rule, (pl_arrays){.all = {inputs[0], NULL, inputs[1], inputs[2]}},
                       1, 0, &unread, &in_range);
        EXPECT(in_range == (kind / 4 == 0));
    }
}

/* Every size of run, since only some are hashed on the way. */
static void check_theta_hashes(const pl_kernels *kernels) {
    trainer data = make_trainer(0, COUNT, DATA_TRAINING);
    const pl_arrays arrays = {.input = data.local, .theta = data.theta};
    for (size_t i = 0; i < (size_t)2 * WORDS; i++) {
        const size_t words = 1 + i / 2;
        const pl_rule rule = {.form = PL_FORM_LEAN, .mantissa_bits = 23, .dither = i % 2};
        results out;
        select_entries(kernels, &rule, arrays, words, 0, &out, &(bool){true});
        EXPECT(out.theta_hash == kernels->hash(data.theta, words * PL_WORD * sizeof(float)));
    }
    free_trainer(&data);
}

/* Each s lies within a few last places of the least that is sent, upward or downward. Only every
 * 64th element has one, so that the SIMD kernels do try to rule elements out. */
static void check_dither_edges(const pl_kernels *kernels, const pl_kernels *scalar) {
    const pl_rule rule = {.form = PL_FORM_GATED, .dither = pl_dither_code(128)};
    float(*inputs)[COUNT] = allocate(3, sizeof *inputs);
    const pl_arrays arrays = {.input = inputs[0], .theta = inputs[1], .residual = inputs[2]};
    results *both = allocate(2, sizeof *both);
    rng random = {0};
    for (int trial_number = 0; trial_number < 200; trial_number++) {
        const uint32_t counter = (uint32_t)random_bits(&random);
        const size_t first = random_below(&random, 64);
        for (size_t i = 0; i < COUNT; i++) {
            float edge = (float)random_below(&random, 2) - pl_dither_phase(counter + (uint32_t)i);
            float nudge = ((float)random_below(&random, 5) - 2) * 0x1p-24F;
            arrays.theta[i] = 1; /* which makes the quantum 1 */
            arrays.input[i] = i % 64 == first ? edge + nudge : 0;
        }
        for (int i = 0; i < 2; i++)
            select_entries(i ? kernels : scalar, &rule, arrays, WORDS, counter, &both[i],
                           &(bool){true});
        EXPECT(memcmp(both[0].mask, both[1].mask, sizeof both->mask) == 0);
    }
    free(both);
    free(inputs);
}

/* For every alignment and a few lengths, and with nothing written past either end. */
static void check_streaming(const pl_kernels *kernels) {
    trainer data = make_trainer(0, COUNT, DATA_DENSE);
    const pl_rule rule = {.mantissa_bits = 23, .divisor = 1, .stream = true};
    uint64_t all[WORDS];
    memset(all, 0xFF, sizeof all);
    for (size_t i = 0; i < (size_t)16 * 11; i++) {
        const size_t offset = 16 + i % 16;
        const size_t words = 1 + i / 16;
        memset(data.out, 0, COUNT * sizeof(float));
        memset(data.local, 0, COUNT * sizeof(float));
        memcpy((char *)data.local + offset, data.grad, words * PL_WORD * sizeof(float));
        const pl_arrays arrays = {.input = data.grad,
                                  .output = (void *)((char *)data.out + offset)};
        kernels->commit(&rule, arrays, words, all, NULL, all, data.grad, &(double){0});
        EXPECT(memcmp((void *)data.out, (void *)data.local, COUNT * sizeof(float)) == 0);
    }
    free_trainer(&data);
}

static void check_patches(const pl_kernels *kernels, const pl_kernels *scalar) {
    pulse_sync *sync;
    setenv("PULSELOCO_ISA", kernels->name, 1);
    if (!EXPECT_OK(pulse_sync_create(1, &sync)))
        return;
    for (uint64_t seed = 0; seed < 40; seed++) {
        weights base = random_weights(seed, 20000);
        weights next = copy_weights(&base);
        scramble_weights(&next, seed);
        pulse_patch *patches[2];
        uint64_t digests[2];
        for (int i = 0; i < 2; i++) {
            const pulse_tensor masters = {"", next.tensors->data, tensor_bytes(next.tensors) / 4,
                                          PULSE_F32_AS_BF16};
            sync->kernels = sync->workers->kernels = i ? kernels : scalar;
            patches[i] = diff_weights(sync, &base, &next);
            EXPECT_OK(pulse_sync_digest(sync, &masters, 1, &digests[i]));
        }
        EXPECT_OK(apply_to(sync, patches[0], &base));
        EXPECT(same_patch(patches[0], patches[1]) && same_weights(&base, &next) &&
               digests[0] == digests[1]);
        pulse_patch_destroy(patches[0]);
        pulse_patch_destroy(patches[1]);
        free_weights(&base);
        free_weights(&next);
    }
    pulse_sync_destroy(sync);
}

static void check_comparison(const pl_kernels *kernels, const uint8_t *before, const uint8_t *after,
                             size_t size, size_t width) {
    uint64_t mask[PL_SCAN_WORDS];
    uint64_t hashes[2];
    kernels->compare_blocks(before, after, size, width, mask, hashes);
    EXPECT(hashes[0] == kernels->hash(before, size) && hashes[1] == kernels->hash(after, size));
    size_t wrong = 0;
    for (size_t i = 0; i < size / width; i++)
        wrong += (mask[i / PL_WORD] >> i % PL_WORD & 1) !=
                 (pl_load_element(before, i, width) != pl_load_element(after, i, width));
    EXPECT(wrong == 0);
}

/* With every size of block, and changes that may share a word or carry out of their element. */
static void check_changed_hashes(const pl_kernels *kernels) {
    pl_block_changes *changes = allocate(1, sizeof *changes);
    uint8_t *memory = allocate(2, PL_BLOCK_BYTES + 1);
    uint8_t *block = memory + 1;
    uint8_t *spare = block + PL_BLOCK_BYTES;
    rng random = {0};
    for (size_t size = PL_PADDING; size <= PL_BLOCK_BYTES; size += PL_PADDING) {
        for (size_t width = 1; width <= 8; width *= 2) {
            for (size_t at = 0; at < size; at += 8)
                pl_store64(block + at, random_bits(&random));
            changes->count = 0;
            const size_t spacing = 1 + random_below(&random, 30);
            for (size_t place = 0; place < size / width; place++) {
                changes->places[changes->count] = (uint16_t)place;
                changes->deltas[changes->count] = (int64_t)random_bits(&random);
                changes->count += random_below(&random, spacing) == 0;
            }
            uint64_t hashes[2];
            kernels->hash_changed(block, size, changes, width, spare, hashes);
            EXPECT(hashes[0] == kernels->hash(block, size));
            memcpy(spare, block, size);
            for (size_t i = 0; i < changes->count; i++)
                pl_store_element(block, changes->places[i], width,
                                 pl_load_element(block, changes->places[i], width) +
                                     (uint64_t)changes->deltas[i]);
            EXPECT(hashes[1] == kernels->hash(block, size));
            check_comparison(kernels, spare, block, size, width);
            memcpy(spare, block, size);
            check_comparison(kernels, spare, block, size, width);
            spare[random_below(&random, size)] ^= 1;
            check_comparison(kernels, spare, block, size, width);
        }
    }
    free(memory);
    free(changes);
}

bool kernels_match_scalar(const pl_kernels *kernels) {
    int failures = failed_expectations();
    pl_kernels scalar;
    pl_install_scalar(&scalar);
    check_range_limit(kernels, 0);
    check_range_limit(kernels, PL_DITHER_CODES);
    check_streaming(kernels);
    check_theta_hashes(kernels);
    check_dither_edges(kernels, &scalar);
    check_patches(kernels, &scalar);
    check_changed_hashes(kernels);
    for (uint64_t seed = 0; seed < 400; seed++) {
        results *both = allocate(2, sizeof *both);
        trainer wanted = run_kernels(&scalar, seed, &both[0]);
        trainer got = run_kernels(kernels, seed, &both[1]);
        EXPECT_THAT(memcmp((void *)&both[0], (void *)&both[1], sizeof *both) == 0 &&
                        trainers_equal(&wanted, &got),
                    "%s differs from scalar with seed %d", kernels->name, (int)seed);
        free_trainer(&wanted);
        free_trainer(&got);
        free(both);
    }
    return failed_expectations() == failures;
}

typedef struct series {
    const char *isa;
    uint64_t first_seed;
    int trials;
    size_t max_count;
} series;

static void run_series(member *self) {
    const series *plan = self->context;
    EXPECT(strcmp(stats_of(self->comm).isa, plan->isa) == 0);
    for (int i = 0; i < plan->trials; i++) {
        trial next = random_trial(plan->first_seed + (uint64_t)i, plan->max_count);
        run_trial(self->comm, &next);
    }
}

bool rounds_match_definition(const char *isa, int trials) {
    setenv("PULSELOCO_ISA", isa, 1);
    bool passed = true;
    for (int ranks = 1; ranks <= 8; ranks++) {
        for (int small = 0; small < 2; small++) {
            series plan = {isa, 100000 * (uint64_t)(2 * ranks + small), trials / 2,
                           small ? 5000 : 40000 / (size_t)ranks};
            passed &= run_team((team){.ranks = ranks,
                                      .body = run_series,
                                      .context = &plan,
                                      .small_windows = small,
                                      .transport = (ranks + 3 * small) % TRANSPORT_KINDS,
                                      .any_thread = ranks % 2 == small});
        }
    }
    return passed;
}
