/* Diff, apply and walk, in memory. */
#include <criterion/criterion.h>
#include <math.h>
#include <stdlib.h>
#include <xxhash.h>

#include "support/weights.h"
#include "sync/patch_write.h"

static pulse_sync *sync;

static void set_up(void) {
    cr_assert_eq(pulse_sync_create(2, &sync), PULSE_OK);
}

static void tear_down(void) {
    pulse_sync_destroy(sync);
}

TestSuite(patches, .init = set_up, .fini = tear_down);

#define END cr_assert_eq(failed_expectations(), 0)

static pulse_patch_info info_of(const pulse_patch *patch) {
    pulse_patch_info info = PULSE_PATCH_INFO_INIT;
    EXPECT_OK(pulse_patch_get_info(patch, &info));
    return info;
}

static uint64_t digest_of(const weights *w) {
    uint64_t digest = 0;
    EXPECT_OK(pulse_sync_digest(sync, w->tensors, w->count, &digest));
    return digest;
}

Test(patches, every_type_and_kind_of_change_comes_back_whole) {
    for (uint64_t seed = 0; seed < 150; seed++) {
        weights base = random_weights(seed, seed % 10 ? 40000 : 1300000);
        weights next = copy_weights(&base);
        weights walked = copy_weights(&base);
        scramble_weights(&next, seed);
        pulse_patch *made = diff_weights(sync, seed % 7 ? &base : NULL, &next);
        pulse_patch *patch;
        size_t size;
        const void *bytes = pulse_patch_bytes(made, &size);
        cr_assert_eq(pulse_patch_from_bytes(bytes, size, &patch), PULSE_OK);
        EXPECT(info_of(patch).base_digest == (seed % 7 ? digest_of(&base) : 0));
        EXPECT(info_of(patch).digest == digest_of(&next));

        walker visitor = {&walked};
        EXPECT_OK(
            pulse_sync_walk(sync, patch, walked.tensors, walked.count, write_changes, &visitor));
        EXPECT_OK(apply_to(sync, patch, &base));
        EXPECT_THAT(same_weights(&base, &next) && same_weights(&walked, &next), "seed %d",
                    (int)seed);
        size_t whole = 200;
        for (size_t i = 0; i < next.count; i++)
            whole += 150 + tensor_bytes(&next.tensors[i]) * 1001 / 1000;
        EXPECT(size < whole);
        pulse_patch_destroy(patch);
        pulse_patch_destroy(made);
        free_weights(&base);
        free_weights(&next);
        free_weights(&walked);
    }
    END;
}

Test(patches, a_training_step_takes_under_a_byte_a_change) {
    weights base = model_weights((size_t[]){1500000, 300000, 192, 0});
    weights next = copy_weights(&base);
    weights walked = copy_weights(&base);
    train_weights(&next, 1, 0.02);
    size_t changed = 0;
    for (size_t t = 0; t < base.count; t++)
        for (size_t i = 0; i < base.tensors[t].count; i++)
            changed +=
                ((uint16_t *)base.tensors[t].data)[i] != ((uint16_t *)next.tensors[t].data)[i];
    pulse_patch *patch = diff_weights(sync, &base, &next);
    pulse_patch_info info = info_of(patch);
    EXPECT(info.changed == changed && info.elements == 1800192 && info.tensors == 3);
    EXPECT(info.base_step == 100 && info.step == 101 && !info.is_anchor);
    EXPECT_THAT(changed > 18000 && (double)info.bytes < 0.9 * (double)changed, "%zu bytes for %zu",
                (size_t)info.bytes, changed);
    walker visitor = {&walked};
    EXPECT_OK(pulse_sync_walk(sync, patch, base.tensors, base.count, write_changes, &visitor));
    EXPECT(visitor.changes == changed && same_weights(&walked, &next));
    EXPECT(digest_of(&base) == info.base_digest);
    pulse_patch_destroy(patch);
    free_weights(&base);
    free_weights(&next);
    free_weights(&walked);
    END;
}

Test(patches, masters_are_cast_as_pytorch_does) {
    static const uint32_t masters[] = {0x3F808000, 0x3F818000, 0x3F808001, 0x80000000, 0x00008001,
                                       0x7F7FFFFF, 0xFF800000, 0xFF800001, 0x7FFFFFFF};
    static const uint16_t cast[] = {0x3F80, 0x3F82, 0x3F81, 0x8000, 0x0001,
                                    0x7F80, 0xFF80, 0x7FC0, 0x7FC0};
    char unaligned[1 + sizeof masters];
    uint16_t snapshot[9] = {0};
    const pulse_tensor base = {"w", snapshot, 9, PULSE_BF16};
    const pulse_tensor next = {"w", memcpy(unaligned + 1, masters, sizeof masters), 9,
                               PULSE_F32_AS_BF16};
    pulse_patch *patch;
    EXPECT_OK(pulse_sync_diff(sync, &base, 1, &next, 1, 0, 1, &patch));
    EXPECT(snapshot[0] == 0);
    EXPECT_STATUS(pulse_sync_apply(sync, patch, &next, 1), PULSE_ERROR_ARGUMENT,
                  "cannot be written");
    EXPECT_OK(pulse_sync_apply(sync, patch, &base, 1));
    EXPECT(memcmp(snapshot, cast, sizeof cast) == 0);
    pulse_patch_destroy(patch);
    END;
}

Test(patches, a_wrong_base_and_a_repeat_are_refused_with_nothing_written) {
    weights base = model_weights((size_t[]){700000, 5000, 3, 0});
    weights next = copy_weights(&base);
    train_weights(&next, 1, 0.05);
    pulse_patch *patch = diff_weights(sync, &base, &next);
    for (size_t t = 0; t < base.count; t++) {
        weights wrong = copy_weights(&base);
        ((uint16_t *)wrong.tensors[t].data)[wrong.tensors[t].count - 1] ^= 0x400;
        uint64_t before = digest_of(&wrong);
        EXPECT_STATUS(apply_to(sync, patch, &wrong), PULSE_ERROR_WRONG_BASE, base.tensors[t].name);
        EXPECT(digest_of(&wrong) == before);
        free_weights(&wrong);
    }
    EXPECT_OK(apply_to(sync, patch, &base));
    EXPECT_STATUS(apply_to(sync, patch, &base), PULSE_ERROR_REPEATED, "step 101");
    EXPECT(same_weights(&base, &next));
    pulse_patch_destroy(patch);
    free_weights(&base);
    free_weights(&next);
    END;
}

Test(patches, every_flipped_bit_and_every_cut_is_refused) {
    weights base = model_weights((size_t[]){3000, 50, 0});
    weights next = copy_weights(&base);
    train_weights(&next, 1, 0.05);
    pulse_patch *patch = diff_weights(sync, &base, &next);
    size_t size;
    const uint8_t *bytes = pulse_patch_bytes(patch, &size);
    uint8_t *copy = memcpy(allocate(1, size + 1), bytes, size);
    pulse_patch *refused = patch;
    for (size_t bit = 0; bit < 8 * size; bit++) {
        copy[bit / 8] ^= 1 << bit % 8;
        EXPECT_STATUS(pulse_patch_from_bytes(copy, size, &refused), PULSE_ERROR_CORRUPT, "damaged");
        copy[bit / 8] ^= 1 << bit % 8;
    }
    for (size_t cut = 0; cut < size; cut++)
        EXPECT_STATUS(pulse_patch_from_bytes(copy, cut, &refused), PULSE_ERROR_CORRUPT,
                      "truncated");
    EXPECT_STATUS(pulse_patch_from_bytes(copy, size + 1, &refused), PULSE_ERROR_CORRUPT,
                  "should have");
    copy[offsetof(pl_header, version)] = PL_FORMAT_VERSION + 1;
    pl_store64(copy + offsetof(pl_header, check), XXH3_64bits(copy, offsetof(pl_header, check)));
    EXPECT_STATUS(pulse_patch_from_bytes(copy, size, &refused), PULSE_ERROR_MISMATCH, "newer");
    EXPECT(!refused);
    free(copy);
    pulse_patch_destroy(patch);
    free_weights(&base);
    free_weights(&next);
    END;
}

/* As a faulty writer would make them: the checksums are right. */
Test(patches, malformed_chunks_are_refused_with_nothing_written) {
    int refusals = 0;
    for (uint64_t seed = 0; seed < 1500; seed++) {
        rng random = {seed};
        weights base = random_weights(seed / 30, 3000);
        weights next = copy_weights(&base);
        scramble_weights(&next, seed / 30);
        uint64_t before = digest_of(&base);
        pulse_patch *patch = diff_weights(sync, &base, &next);
        pl_record *record =
            &patch->records[random_below(&random, patch->record_count + !patch->record_count)];
        uint8_t *bytes = patch->store.data + record->offset;
        for (size_t flips = 1 + seed % 3; flips > 0 && record->size > 0; flips--)
            bytes[random_below(&random, seed % 2 ? record->size : PL_MIN(record->size, 12))] ^=
                (uint8_t)(1 << random_below(&random, 8));
        record->check = XXH3_64bits(bytes, record->size);
        pulse_status status = apply_to(sync, patch, &base);
        if (status != PULSE_OK)
            EXPECT_STATUS(status, PULSE_ERROR_CORRUPT, "malformed");
        EXPECT(digest_of(&base) == (status == PULSE_OK ? digest_of(&next) : before));
        refusals += status != PULSE_OK;
        pulse_patch_destroy(patch);
        free_weights(&base);
        free_weights(&next);
    }
    EXPECT(refusals > 500);
    END;
}

Test(patches, a_malformed_index_is_safe_to_read) {
    weights next = random_weights(3, 100);
    pulse_patch *patch = diff_weights(sync, &next, &next);
    pl_store index = {0};
    cr_assert(pl_write_index(&index, &patch->result, NULL, 0, &(pl_error){0}));
    size_t refusals = 0;
    for (size_t bit = 0; bit <= 8 * index.size; bit++) {
        pulse_patch *forged = allocate(1, sizeof *forged);
        forged->header = patch->header;
        forged->index = memcpy(allocate(1, index.size), index.data, index.size);
        if (bit < 8 * index.size)
            forged->index[bit / 8] ^= 1 << bit % 8;
        bool read = pl_read_index(forged, index.size, &(pl_error){0});
        EXPECT(read || bit < 8 * index.size);
        refusals += !read;
        pulse_patch_destroy(forged);
    }
    EXPECT(refusals > 4 * index.size);
    pl_store_close(&index);
    pulse_patch_destroy(patch);
    free_weights(&next);
    END;
}

Test(patches, tensors_come_and_go_in_any_order) {
    uint16_t a[2][3] = {{1, 2, 3}, {1, 2, 4}};
    float b[2][2] = {{0}, {1, NAN}};
    const size_t shape[] = {3, 1};
    const pulse_tensor base[] = {{"gone", b[0], 2, PULSE_F32}, {"a", a[0], 3, PULSE_BF16}};
    const pulse_tensor next[] = {{"a", a[1], 3, PULSE_BF16, 2, shape}, {"new", b[1], 2, PULSE_F32}};
    pulse_patch *patch;
    EXPECT_OK(pulse_sync_diff(sync, base, 2, next, 2, 0, 1, &patch));
    pulse_tensor described;
    uint64_t changed;
    EXPECT_OK(pulse_patch_get_tensor(patch, 0, &described, &changed));
    EXPECT(strcmp(described.name, "a") == 0 && described.ndim == 2 && described.shape[0] == 3 &&
           changed == 1);
    EXPECT_STATUS(pulse_patch_get_tensor(patch, 2, &described, NULL), PULSE_ERROR_ARGUMENT,
                  "2 tensors");

    float added[2];
    pulse_tensor list[] = {
        base[0], base[1], {"new", added, 1, PULSE_F32}, {"stray", NULL, 0, PULSE_U8}};
    const pulse_status bad = PULSE_ERROR_MISMATCH;
    EXPECT_STATUS(pulse_sync_apply(sync, patch, list, 2), bad, "the patch has tensor \"new\"");
    EXPECT_STATUS(pulse_sync_apply(sync, patch, list, 3), bad,
                  "2 elements of F32 in the patch, and 1");
    list[2].count = 2;
    EXPECT_STATUS(pulse_sync_apply(sync, patch, list, 4), bad, "the list has tensor \"stray\"");
    EXPECT(a[0][2] == 3);
    EXPECT_OK(pulse_sync_apply(sync, patch, list, 3));
    EXPECT(a[0][2] == 4 && isnan(added[1]) && b[0][0] == 0);
    pulse_patch_destroy(patch);
    END;
}

Test(patches, tied_weights_are_written_once) {
    weights base = model_weights((size_t[]){100000, 0});
    weights next = copy_weights(&base);
    train_weights(&next, 1, 1);
    pulse_tensor before[] = {base.tensors[0], base.tensors[0]};
    pulse_tensor after[] = {next.tensors[0], next.tensors[0]};
    before[1].name = after[1].name = "head";
    pulse_patch *patch;
    EXPECT_OK(pulse_sync_diff(sync, before, 2, after, 2, 0, 1, &patch));
    EXPECT_OK(pulse_sync_apply(sync, patch, before, 2));
    EXPECT(same_weights(&base, &next));
    pulse_patch_destroy(patch);

    train_weights(&next, 2, 1);
    after[1].data = base.tensors[0].data;
    EXPECT_OK(pulse_sync_diff(sync, before, 2, after, 2, 0, 1, &patch));
    EXPECT_STATUS(pulse_sync_apply(sync, patch, before, 2), PULSE_ERROR_ARGUMENT, "overlap");
    pulse_patch_destroy(patch);
    free_weights(&base);
    free_weights(&next);
    END;
}

static int stop(void *context, size_t tensor, const int64_t *indices, const void *values,
                size_t count) {
    return !context && tensor == 0 && indices && values && count;
}

Test(patches, bad_arguments_are_named) {
    const pulse_status bad = PULSE_ERROR_ARGUMENT;
    uint8_t data[4] = {1};
    const size_t shape[] = {2, 3};
    const struct {
        pulse_tensor tensor;
        const char *words;
    } cases[] = {{{NULL, data, 4, PULSE_U8}, "next[1].name is NULL"},
                 {{"b", NULL, 4, PULSE_U8}, "next[1], \"b\": its data is NULL"},
                 {{"b", data, 4, 0}, "dtype"},
                 {{"b", data, SIZE_MAX, PULSE_U8}, "more than memory"},
                 {{"b", data, 4, PULSE_U8, 2, shape}, "shape"},
                 {{"a", data, 4, PULSE_U8}, "tensor \"a\" is listed twice"}};
    pulse_tensor list[2] = {{"a", data, 4, PULSE_U8}};
    pulse_patch *patch;
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        list[1] = cases[i].tensor;
        EXPECT_STATUS(pulse_sync_diff(sync, NULL, 0, list, 2, 0, 1, &patch), bad, cases[i].words);
    }
    EXPECT_STATUS(pulse_sync_diff(NULL, NULL, 0, list, 1, 0, 1, &patch), bad, "sync is NULL");
    EXPECT_STATUS(pulse_sync_apply(sync, NULL, list, 1), bad, "patch is NULL");
    EXPECT_STATUS(pulse_patch_load("/no/such/patch", &patch), PULSE_ERROR_IO, "/no/such/patch");
    pulse_sync *other;
    EXPECT_STATUS(pulse_sync_create(-1, &other), bad, "threads is -1");
    EXPECT_OK(pulse_sync_diff(sync, NULL, 0, list, 1, 0, 1, &patch));
    EXPECT_STATUS(pulse_sync_walk(sync, patch, list, 1, stop, NULL), PULSE_ERROR_ABORTED,
                  "stopped");
    EXPECT_STATUS(pulse_patch_save(patch, "/no/such/patch"), PULSE_ERROR_IO, "No such file");
    pulse_patch_destroy(patch);
    END;
}
