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

static void check_isa(const char *isa) {
    const char *why;
    const pl_kernels *kernels = pl_kernels_find(isa, &why);
    if (!kernels)
        cr_skip_test("%s: %s", isa, why);
    cr_assert(digests_match_definition(kernels));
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
