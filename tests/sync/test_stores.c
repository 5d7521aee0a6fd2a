/* Chains in a caller's object store, and followers. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "support/following.h"
#include "support/memory_store.h"
#include "sync/atomic_file.h"

static const char CHAIN[] = "memory://bucket/run";
static pulse_store store;
static pulse_sync *sync_;
static pulse_sync *rival_sync;
static weights next;
static weights rival;
static weights snapshot;
static weights worker;
static pulse_sync_report report = PULSE_SYNC_REPORT_INIT;
static pulse_chain_config config = {sizeof config, 50, 0};

static void use_model(const size_t *counts) {
    free_weights(&next);
    free_weights(&snapshot);
    free_weights(&worker);
    next = model_weights(counts);
    snapshot = copy_weights(&next);
    worker = copy_weights(&next);
    scramble_weights(&worker, 1);
}

static void set_up(void) {
    store = empty_memory_store();
    cr_assert(pulse_store_register("memory://", &store) == PULSE_OK &&
              pulse_sync_create(2, &sync_) == PULSE_OK &&
              pulse_sync_create(1, &rival_sync) == PULSE_OK);
    use_model((size_t[]){3000, 500, 0});
}

static void tear_down(void) {
    pulse_store_register("memory://", NULL);
    pulse_sync_destroy(sync_);
    pulse_sync_destroy(rival_sync);
}

TestSuite(stores, .init = set_up, .fini = tear_down);

#define END cr_assert_eq(failed_expectations(), 0)

static pulse_status publish(uint64_t step) {
    return pulse_chain_publish(sync_, CHAIN, snapshot.tensors, next.tensors, next.count, step,
                               &config, &report);
}

static void train_and_publish(size_t steps) {
    static uint64_t seed;
    while (steps-- > 0) {
        train_weights(&next, ++seed, 0.01);
        EXPECT_OK(publish(PULSE_ANY_STEP));
    }
}

static pulse_status pull(uint64_t step) {
    return pulse_chain_pull(sync_, CHAIN, worker.tensors, worker.count, step, &report);
}

static store_use cost_of_one_more_step(void) {
    EXPECT_OK(pull(PULSE_ANY_STEP));
    train_and_publish(1);
    memory_store_use = (store_use){0};
    EXPECT_OK(pull(PULSE_ANY_STEP));
    EXPECT(same_weights(&worker, &next) && report.patches == 1);
    return memory_store_use;
}

Test(stores, following_costs_the_same_on_a_long_chain) {
    train_and_publish(10);
    const store_use early = cost_of_one_more_step();
    train_and_publish(400);
    const store_use late = cost_of_one_more_step();
    EXPECT(early.requests <= 6 && late.requests == early.requests &&
           late.names_listed == early.names_listed);
    EXPECT_OK(pull(3));
    EXPECT(report.step == 3 && count_objects("claim") == 0);
    EXPECT_OK(pulse_chain_prune(CHAIN, 5));
    EXPECT(count_objects(".patch") == 12 && count_objects(".anchor") == 1);
    EXPECT_STATUS(pull(3), PULSE_ERROR_NOT_FOUND, "no step 3");
    END;
}

Test(stores, any_request_may_fail) {
    config = (pulse_chain_config){sizeof config, 2, 2};
    for (size_t failing = 1; failing < 100; failing++) {
        train_weights(&next, failing, 0.01);
        memory_store_use = (store_use){.failing_request = failing / 2};
        if (publish(failing) != PULSE_OK) {
            EXPECT(strstr(pulse_last_error(), "memory://bucket/run"));
            EXPECT_OK(publish(failing));
        }
        memory_store_use = (store_use){.failing_request = failing % 9};
        pulse_status status = pull(PULSE_ANY_STEP);
        EXPECT(status == PULSE_OK ||
               (status == PULSE_ERROR_IO && pull(PULSE_ANY_STEP) == PULSE_OK));
        EXPECT(report.step == failing && same_weights(&worker, &next) &&
               same_weights(&snapshot, &next));
    }
    END;
}

Test(stores, a_step_whose_call_failed_is_no_rivals) {
    train_and_publish(1);
    for (size_t failing = 1; failing < 20; failing++) {
        train_weights(&next, 1000 + failing, 0.01);
        memory_store_use = (store_use){.failing_request = failing};
        const pulse_status status = publish(PULSE_ANY_STEP);
        EXPECT(status == PULSE_OK || status == PULSE_ERROR_IO);
        memory_store_use = (store_use){0};
        train_and_publish(1);
    }
    END;
}

static pulse_status rival_status;

/* It has no snapshot, so it brings an anchor where the other brings a patch. */
static void publish_rival(void) {
    rival_status =
        pulse_chain_publish(rival_sync, CHAIN, NULL, rival.tensors, rival.count, 1, NULL, NULL);
}

Test(stores, one_of_two_publishers_gets_a_step) {
    const char *const moments[] = {".claim", ".patch"};
    for (size_t i = 0; i < 2; i++) {
        empty_memory_store();
        train_and_publish(1);
        rival = copy_weights(&next);
        train_weights(&rival, 77, 0.01);
        train_weights(&next, 78, 0.01);
        memory_store_use = (store_use){.before_create = publish_rival, .awaited = moments[i]};
        pulse_status status = publish(1);
        EXPECT(status == PULSE_ERROR_CONFLICT && rival_status == PULSE_OK);
        EXPECT_OK(pull(PULSE_ANY_STEP));
        /* After the other's claim, the rival must bring a patch as well as its anchor. */
        EXPECT(same_weights(&worker, &rival) && count_objects("000001") == 1 + i);
        free_weights(&rival);
    }
    END;
}

Test(stores, a_follower_fetches_only_its_share_of_a_large_file) {
    use_model((size_t[]){14 << 20, 1 << 20, 0});
    train_and_publish(1);
    const uint64_t anchor_bytes = report.bytes;
    EXPECT(count_objects(".body-") == 1);
    const pulse_slice slice = {worker.tensors[1]};
    pulse_follower *follower;
    EXPECT_OK(pulse_follower_create(sync_, CHAIN, &slice, 1, PULSE_FOLLOWER_SUBSET, &follower));
    memory_store_use = (store_use){0};
    EXPECT_OK(pulse_follower_prepare(follower, 0, NULL));
    EXPECT_OK(pulse_follower_commit(follower));
    EXPECT(memcmp(slice.tensor.data, next.tensors[1].data, tensor_bytes(&slice.tensor)) == 0);
    EXPECT(memory_store_use.bytes_read < anchor_bytes / 14);
    pulse_follower_destroy(follower);

    memory_store_use = (store_use){0};
    EXPECT_OK(pull(0));
    EXPECT(same_weights(&worker, &next) &&
           memory_store_use.bytes_read < anchor_bytes + anchor_bytes / 100);
    END;
}

Test(stores, a_store_that_cannot_list_or_write_can_be_followed) {
    train_and_publish(3);
    const pulse_store web_server = {sizeof web_server, .read = store.read};
    EXPECT_OK(pulse_store_register(CHAIN, &web_server));
    EXPECT_OK(pull(PULSE_ANY_STEP));
    EXPECT(same_weights(&worker, &next));
    EXPECT_STATUS(publish(3), PULSE_ERROR_ARGUMENT, "read-only");
    EXPECT_STATUS(pulse_chain_prune(CHAIN, 1), PULSE_ERROR_ARGUMENT, "read-only");
    EXPECT_OK(pulse_store_register(CHAIN, NULL));
    EXPECT_OK(publish(3));
    END;
}

Test(stores, bad_arguments) {
    uint64_t step;
    EXPECT_STATUS(pulse_chain_latest("other://key:secret@bucket", &step), PULSE_ERROR_ARGUMENT,
                  "other://");
    EXPECT(!strstr(pulse_last_error(), "secret"));
    const char *const malformed[] = {"memory:/secret/run", " memory://secret", "./memory:/secret"};
    for (size_t i = 0; i < 3; i++) {
        EXPECT_STATUS(
            pulse_chain_publish(sync_, malformed[i], NULL, next.tensors, next.count, 0, NULL, NULL),
            PULSE_ERROR_ARGUMENT, "looks like a URL");
        EXPECT(!strstr(pulse_last_error(), "secret") && access(malformed[i], F_OK) != 0);
    }
    EXPECT(!pl_make_folder("./memory:/run", &(pl_error){0}) && access("memory:", F_OK) != 0);
    EXPECT_STATUS(pulse_store_register("folder", &store), PULSE_ERROR_ARGUMENT, "scheme");
    EXPECT_STATUS(pulse_store_register("a://", &(pulse_store)PULSE_STORE_INIT),
                  PULSE_ERROR_ARGUMENT, "read");
    pulse_follower *follower;
    pulse_slice slice = {{"w", &step, 1, PULSE_F32_AS_BF16}};
    EXPECT_STATUS(pulse_follower_create(sync_, CHAIN, &slice, 1, 0, &follower),
                  PULSE_ERROR_ARGUMENT, "cannot be written");
    slice = (pulse_slice){{"w", &step, 1, PULSE_U8}, (size_t[]){0}};
    EXPECT_STATUS(pulse_follower_create(sync_, CHAIN, &slice, 1, 0, &follower),
                  PULSE_ERROR_ARGUMENT, "need a shape");
    EXPECT_STATUS(pulse_follower_create(sync_, CHAIN, NULL, 0, 2, &follower), PULSE_ERROR_ARGUMENT,
                  "flags");
    EXPECT(!follower);
    END;
}

Test(stores, slices_of_every_width_follow) {
    const pulse_dtype types[] = {PULSE_F8_E4M3, PULSE_BF16, PULSE_F32, PULSE_I64};
    for (size_t i = 0; i < 4; i++) {
        expect_slices_follow(sync_, &on_host, types[i], 9);
        expect_slices_follow(sync_, &on_host, types[i], 2300 >> i);
    }
    END;
}
