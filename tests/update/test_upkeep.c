/* Digests, copies and settling, on the host. support/update_reader.c checks pl_visit_update. */
#include <criterion/criterion.h>
#include <stdlib.h>

#include "support/upkeep_trial.h"
#include "update/upkeep.h"

static const pl_kernels *fastest(void) {
    const char *why;
    return pl_kernels_find(NULL, &why);
}

static pl_block row_of(size_t count) {
    return (pl_block){.ndim = 1, .whole = {count}, .shape = {count}};
}

/* Every width, alignment and short length, in two rows far into a huge tensor. */
static void check_blocks(const pl_kernels *kernels) {
    rng random = {1};
    uint8_t data[2 * 8 * 200 + 8];
    for (size_t i = 0; i < sizeof data; i++)
        data[i] = (uint8_t)random_bits(&random);
    for (size_t width = 1; width <= 8; width *= 2) {
        for (size_t columns = 0; columns <= 200; columns++) {
            const size_t row = random_below(&random, (size_t)1 << 44);
            const pl_block block = {2, {row + 2, 300}, {row, 77}, {2, columns}};
            const uint8_t *start = data + columns % 8;
            uint64_t wanted = 0;
            for (size_t i = 0; i < 2 * columns; i++) {
                uint64_t bits = 0;
                memcpy(&bits, start + i * width, width);
                wanted += defined_digest((row + i / columns) * 300 + 77 + i % columns, bits);
            }
            cr_assert_eq(pl_digest_block(kernels, &block, start, width), wanted,
                         "%zu columns of %zu bytes", columns, width);
        }
    }
}

static void check_isa(const char *isa) {
    const char *why;
    const pl_kernels *kernels = pl_kernels_find(isa, &why);
    if (!kernels)
        cr_skip_test("%s: %s", isa, why);
    check_blocks(kernels);
    setenv("PULSELOCO_ISA", isa, 1);
    pulse_updater *updater;
    cr_assert(EXPECT_OK(pulse_updater_create(3, &updater)));
    for (uint64_t seed = 0; seed < 64; seed++)
        run_upkeep_trial(updater, &on_host, seed, seed % 13 == 0 ? 300000 : 5000);
    pulse_updater_destroy(updater);
    cr_assert_eq(failed_expectations(), 0);
}

Test(upkeep, scalar) {
    check_isa("scalar");
}

Test(upkeep, avx2) {
    check_isa("avx2");
}

Test(upkeep, avx512) {
    check_isa("avx512");
}

Test(upkeep, neon) {
    check_isa("neon");
}

Test(upkeep, stored_digests_never_change) {
    const pl_block block = row_of(3);
    cr_assert_eq(pl_digest_block(fastest(), &block, (float[]){1, -2, 0.5F}, 4),
                 0x392C81DA750B95F0U);
}

static int by_value(const void *left, const void *right) {
    const uint64_t a = *(const uint64_t *)left;
    const uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

/* Flips at two places would cancel, as would a swap of two values that differ in that bit, if they
 * moved the digest by equal or opposite amounts. Equal elements are the hardest case. */
Test(upkeep, no_two_bit_flips_cancel) {
    enum {
        PLACES = 1 << 12,
        FLIPS = 64 * PLACES
    };
    uint64_t *moves = allocate(FLIPS, sizeof *moves);
    for (size_t i = 0; i < FLIPS; i++) {
        const pl_block one = {1, {PLACES}, {i / 64}, {1}};
        const uint64_t move =
            pl_digest_block(fastest(), &one, &(uint64_t){UINT64_C(1) << i % 64}, 8) -
            pl_digest_block(fastest(), &one, &(uint64_t){0}, 8);
        moves[i] = PL_MIN(move, -move);
    }
    qsort(moves, FLIPS, sizeof *moves, by_value);
    size_t repeats = moves[0] == 0;
    for (size_t i = 1; i < FLIPS; i++)
        repeats += moves[i] == moves[i - 1];
    cr_assert_eq(repeats, 0);
    free(moves);
}
