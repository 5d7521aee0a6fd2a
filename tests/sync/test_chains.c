#include <criterion/criterion.h>
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/weights.h"
#include "sync/publish.h"

enum {
    STEPS = 12,
    EVERY = 5
};

static pulse_sync *sync_;
static char chain[] = "/tmp/pulseloco-chain-XXXXXX";
static weights steps[STEPS];
static weights snapshot;
static weights worker;
static pulse_sync_report report = PULSE_SYNC_REPORT_INIT;
static pulse_chain_config config = {sizeof config, EVERY, 0};

/* Counts the chain's files, and removes them if asked. */
static int count_files(bool removes) {
    DIR *listing = opendir(chain);
    int count = 0;
    for (const struct dirent *entry; listing && (entry = readdir(listing));) {
        count += strspn(entry->d_name, ".") < strlen(entry->d_name) &&
                 strcmp(entry->d_name, ".lock") != 0 && strcmp(entry->d_name, ".recent") != 0;
        if (removes)
            unlinkat(dirfd(listing), entry->d_name, 0);
    }
    if (listing)
        closedir(listing);
    return count;
}

static void set_up(void) {
    cr_assert(mkdtemp(chain) && pulse_sync_create(1, &sync_) == PULSE_OK);
    steps[0] = model_weights((size_t[]){30000, 500, 0});
    for (size_t step = 1; step < STEPS; step++) {
        steps[step] = copy_weights(&steps[step - 1]);
        train_weights(&steps[step], step, 0.02);
    }
    snapshot = copy_weights(&steps[0]);
    worker = copy_weights(&steps[0]);
    scramble_weights(&worker, 0);
    ((char *)worker.tensors->data)[0] ^= 1;
}

static void tear_down(void) {
    count_files(true);
    rmdir(chain);
    pulse_sync_destroy(sync_);
}

TestSuite(chains, .init = set_up, .fini = tear_down);

#define END cr_assert_eq(failed_expectations(), 0)

static pulse_status publish_as(size_t which, uint64_t step) {
    return pulse_chain_publish(sync_, chain, snapshot.tensors, steps[which].tensors, snapshot.count,
                               step, &config, &report);
}

static void publish_up_to(size_t end) {
    for (size_t step = 0; step < end; step++) {
        EXPECT_OK(publish_as(step, PULSE_ANY_STEP));
        EXPECT(report.step == step && report.patches == (step > 0) &&
               report.anchors == (step % EVERY == 0));
        EXPECT(same_weights(&snapshot, &steps[step]));
    }
}

static pulse_status pull(uint64_t step) {
    return pulse_chain_pull(sync_, chain, worker.tensors, worker.count, step, &report);
}

#define EXPECT_PULL(wanted, anchor_count, patch_count)                                             \
    EXPECT(EXPECT_OK(pull(wanted)) && report.step == (wanted) &&                                   \
           report.anchors == (anchor_count) && report.patches == (patch_count) &&                  \
           same_weights(&worker, &steps[wanted]))

static const char *path_of(int step, const char *kind) {
    static char path[128];
    snprintf(path, sizeof path, "%s/%012d.%s", chain, step, kind);
    return path;
}

static void damage(int step, const char *kind) {
    int file = open(path_of(step, kind), O_WRONLY);
    EXPECT(pwrite(file, "damage", 6, 100) == 6);
    close(file);
}

Test(chains, a_worker_takes_the_cheapest_route) {
    uint64_t latest;
    EXPECT_STATUS(pull(PULSE_ANY_STEP), PULSE_ERROR_NOT_FOUND, "nothing has been published");
    EXPECT_STATUS(pulse_chain_latest("/no/such/chain", &latest), PULSE_ERROR_NOT_FOUND, "nothing");
    publish_up_to(STEPS);
    EXPECT(pulse_chain_latest(chain, &latest) == PULSE_OK && latest == 11);
    EXPECT_PULL(7, 1, 2);
    EXPECT_PULL(7, 0, 0);
    EXPECT_PULL(1, 1, 1);
    EXPECT_PULL(11, 0, 10);
    EXPECT_STATUS(pull(12), PULSE_ERROR_NOT_FOUND, "from 0 to 11");
    EXPECT(pull(PULSE_ANY_STEP) == PULSE_OK && report.step == 11 && report.bytes == 0);
    END;
}

Test(chains, an_anchor_is_taken_where_it_is_smaller_than_the_patches) {
    for (size_t step = 1; step < 4; step++)
        for (size_t i = 0; i < 60000; i++)
            ((uint8_t *)steps[step].tensors->data)[i] =
                (uint8_t)random_bits(&(rng){step << 32 | i});
    publish_up_to(7);
    EXPECT_PULL(0, 1, 0);
    EXPECT_PULL(6, 1, 1);
    END;
}

Test(chains, missing_and_damaged_files_are_gone_round) {
    publish_up_to(STEPS);
    EXPECT_PULL(1, 1, 1);
    damage(3, "patch");
    EXPECT_PULL(6, 1, 2);
    EXPECT(unlink(path_of(8, "patch")) == 0);
    EXPECT_STATUS(pull(9), PULSE_ERROR_NOT_FOUND, "step 8 is missing");
    EXPECT(same_weights(&worker, &steps[6]));
    EXPECT_PULL(11, 1, 1);
    EXPECT_STATUS(pull(4), PULSE_ERROR_NOT_FOUND, "000000000003.patch is damaged");
    EXPECT(report.step == 2 && same_weights(&worker, &steps[2]));

    EXPECT_PULL(11, 1, 1);
    EXPECT(truncate(path_of(5, "anchor"), 5000) == 0);
    EXPECT_STATUS(pull(6), PULSE_ERROR_NOT_FOUND, "000000000005.anchor is truncated");
    END;
}

Test(chains, a_damaged_anchor_gives_way_to_an_older_one) {
    publish_up_to(STEPS);
    damage(10, "anchor");
    EXPECT_OK(pulse_chain_prune(chain, 1));
    EXPECT(access(path_of(4, "patch"), F_OK) != 0);
    EXPECT_PULL(11, 1, 6);
    END;
}

Test(chains, pruning_keeps_what_its_steps_need) {
    config.keep = 3;
    for (size_t step = 0; step < STEPS; step++) {
        EXPECT_OK(publish_as(step, step));
        for (size_t kept = step; kept + 3 > step && kept < STEPS; kept--)
            EXPECT(pull(kept) == PULSE_OK && same_weights(&worker, &steps[kept]));
    }
    EXPECT(count_files(false) == 7 + 2);
    EXPECT_STATUS(pull(4), PULSE_ERROR_NOT_FOUND, "from 5 to 11");
    EXPECT_STATUS(pulse_chain_prune(chain, 0), PULSE_ERROR_ARGUMENT, "keep");
    END;
}

Test(chains, a_restarted_publisher_carries_on) {
    publish_up_to(3);
    scramble_weights(&snapshot, 1);
    ((char *)snapshot.tensors->data)[0] ^= 1;
    EXPECT_OK(publish_as(2, 2));
    EXPECT(report.bytes == 0 && same_weights(&snapshot, &steps[2]));
    EXPECT(publish_as(3, 30) == PULSE_OK && report.patches == 1 && report.anchors == 0);
    ((char *)snapshot.tensors->data)[0] ^= 1;
    EXPECT(publish_as(4, PULSE_ANY_STEP) == PULSE_OK && report.step == 31 && report.anchors == 1 &&
           report.patches == 0 && same_weights(&snapshot, &steps[4]));

    EXPECT_STATUS(publish_as(5, 31), PULSE_ERROR_CONFLICT, "other contents");
    EXPECT_STATUS(publish_as(5, 10), PULSE_ERROR_CONFLICT, "above 31");
    EXPECT(same_weights(&snapshot, &steps[4]));
    EXPECT(pull(30) == PULSE_OK && same_weights(&worker, &steps[3]));
    END;
}

Test(chains, a_publisher_stops_once_another_has_taken_over) {
    publish_up_to(2);
    pulse_sync *other;
    EXPECT_OK(pulse_sync_create(1, &other));
    EXPECT_OK(
        pulse_chain_publish(other, chain, NULL, steps[7].tensors, snapshot.count, 2, NULL, NULL));
    const int files = count_files(false);
    EXPECT_STATUS(publish_as(2, PULSE_ANY_STEP), PULSE_ERROR_CONFLICT,
                  "since this one wrote step 1");
    EXPECT_STATUS(publish_as(2, 9), PULSE_ERROR_CONFLICT, "has written step 2");
    EXPECT(count_files(false) == files && same_weights(&snapshot, &steps[1]));
    EXPECT_OK(pulse_chain_pull(sync_, chain, snapshot.tensors, snapshot.count, 2, NULL));
    EXPECT_STATUS(publish_as(2, 3), PULSE_ERROR_CONFLICT, "has written step 2");
    pulse_sync_destroy(sync_);
    sync_ = other;
    EXPECT(publish_as(2, 3) == PULSE_OK && report.patches == 1);
    END;
}

Test(chains, a_failure_to_prune_or_to_write_recent_is_reported) {
    config = (pulse_chain_config){sizeof config, 1, 1};
    EXPECT_OK(publish_as(0, 0));
    char recent[64];
    snprintf(recent, sizeof recent, "%s/.recent", chain);
    EXPECT(unlink(recent) == 0 && mkdir(recent, 0700) == 0);
    EXPECT_STATUS(publish_as(1, 1), PULSE_ERROR_IO, "step 1 is published, but workers that read");
    EXPECT(report.step == 1 && same_weights(&snapshot, &steps[1]));
    EXPECT_STATUS(pulse_chain_prune(chain, 1), PULSE_ERROR_IO, ".recent");
    EXPECT(rmdir(recent) == 0 && publish_as(1, 1) == PULSE_OK && access(recent, F_OK) == 0);

    EXPECT(mkdir(path_of(0, "patch"), 0700) == 0 && unlink(recent) == 0);
    EXPECT_STATUS(publish_as(2, 2), PULSE_ERROR_IO, "step 2 is published, but pruning failed");
    EXPECT(rmdir(path_of(0, "patch")) == 0 && access(recent, F_OK) == 0);
    EXPECT_PULL(2, 1, 0);
    END;
}

Test(chains, a_broken_link_brings_the_next_anchor_forward) {
    publish_up_to(3);
    EXPECT(unlink(path_of(1, "patch")) == 0);
    EXPECT(publish_as(3, 3) == PULSE_OK && report.anchors == 1 && report.patches == 1);
    EXPECT_PULL(3, 1, 0);
    END;
}

Test(chains, a_failed_write_leaves_the_chain_and_the_snapshot_alone) {
    publish_up_to(5);
    int files = count_files(false);
    struct rlimit limit;
    getrlimit(RLIMIT_FSIZE, &limit);
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){20000, limit.rlim_max});
    pulse_status status = publish_as(5, 5);
    setrlimit(RLIMIT_FSIZE, &limit);
    EXPECT_STATUS(status, PULSE_ERROR_IO, "000000000005.anchor");
    EXPECT(count_files(false) == files && same_weights(&snapshot, &steps[4]));
    EXPECT_OK(publish_as(5, 5));
    END;
}

Test(chains, another_set_of_tensors_comes_with_an_anchor) {
    publish_up_to(2);
    weights fewer = steps[2];
    fewer.count = worker.count = 1;
    pl_checkpoint base;
    pl_checkpoint next;
    pl_error error = {0};
    report = (pulse_sync_report)PULSE_SYNC_REPORT_INIT;
    cr_assert(pl_checkpoint_from(snapshot.tensors, snapshot.count, "", &base, &error));
    cr_assert(pl_checkpoint_from(fewer.tensors, fewer.count, "", &next, &error));
    EXPECT(pl_publish(sync_, chain, &base, &next, 2, &config, &report, NULL, &error));
    EXPECT(report.patches == 1 && report.anchors == 1);
    EXPECT(pull(2) == PULSE_OK && same_weights(&worker, &fewer));
    pl_checkpoint_free(&base);
    pl_checkpoint_free(&next);
    END;
}

static void give_shape(weights *own, const size_t *shape) {
    own->tensors->ndim = 2;
    own->tensors->shape = shape;
}

Test(chains, only_the_wanted_step_must_have_the_workers_shapes) {
    static const size_t wide[] = {100, 300};
    static const size_t tall[] = {300, 100};
    give_shape(&steps[0], wide);
    give_shape(&steps[1], tall);
    give_shape(&snapshot, wide);
    EXPECT_OK(publish_as(0, 0));
    EXPECT(publish_as(1, 1) == PULSE_OK && report.anchors == 1);
    EXPECT(unlink(path_of(1, "anchor")) == 0);
    give_shape(&worker, tall);
    EXPECT_STATUS(pull(0), PULSE_ERROR_MISMATCH, "shape (100, 300), and has shape (300, 100)");
    EXPECT_PULL(1, 1, 1);
    END;
}

Test(chains, a_follower_refuses_a_tensor_that_outgrows_its_slice) {
    const size_t counts[] = {400, 500};
    uint16_t held[400];
    const pulse_slice slice = {{"w", held, 400, PULSE_BF16, 1, counts}, (size_t[]){0}};
    pulse_follower *follower;
    EXPECT_OK(pulse_follower_create(sync_, chain, &slice, 1, 0, &follower));
    for (size_t step = 0; step < 2; step++) {
        const pulse_tensor next = {
            "w", steps[step].tensors->data, counts[step], PULSE_BF16, 1, &counts[step]};
        EXPECT_OK(pulse_chain_publish(sync_, chain, NULL, &next, 1, step, NULL, NULL));
    }
    EXPECT_OK(pulse_follower_prepare(follower, 0, NULL));
    EXPECT_OK(pulse_follower_commit(follower));
    for (int attempt = 0; attempt < 2; attempt++)
        EXPECT_STATUS(pulse_follower_prepare(follower, 1, NULL), PULSE_ERROR_MISMATCH,
                      "\"w\" has another shape");
    pulse_follower_destroy(follower);
    END;
}

static int keep_first(void *first, const pulse_tensor *tensor, const char *type) {
    snprintf(first, 64, "%s %s %zu", tensor->name, type, tensor->shape[0]);
    return 1;
}

static int count_tensor(void *count, const pulse_tensor *tensor, const char *type) {
    *(size_t *)count += !tensor->data && *type;
    return 0;
}

Test(chains, a_worker_learns_the_tensors) {
    static const size_t shape[] = {100, 300};
    size_t count = 0;
    EXPECT_STATUS(pulse_chain_describe(chain, PULSE_ANY_STEP, NULL, count_tensor, &count),
                  PULSE_ERROR_NOT_FOUND, "");
    give_shape(&steps[2], shape);
    publish_up_to(3);
    EXPECT(pulse_chain_describe(chain, 1, NULL, count_tensor, &count) == PULSE_OK &&
           count == snapshot.count);
    uint64_t published;
    uint64_t own;
    EXPECT_OK(pulse_chain_describe(chain, 1, &published, NULL, NULL));
    EXPECT_OK(pulse_sync_digest(sync_, steps[1].tensors, snapshot.count, &own));
    EXPECT(published == own);
    char first[64];
    EXPECT_STATUS(pulse_chain_describe(chain, PULSE_ANY_STEP, NULL, keep_first, first),
                  PULSE_ERROR_ABORTED, "callback");
    EXPECT(strstr(first, steps->tensors->name) == first && strstr(first, " BF16 100"));
    END;
}

Test(chains, other_tensors_are_named) {
    publish_up_to(2);
    worker.tensors[1].name = "other";
    EXPECT_STATUS(pull(1), PULSE_ERROR_MISMATCH, "the patch has tensor \"0.q\"");
    snapshot.tensors[1].name = "other";
    EXPECT_STATUS(publish_as(2, 2), PULSE_ERROR_ARGUMENT, "\"0.q\"");
    END;
}

Test(chains, errors_have_no_control_characters) {
    const pulse_tensor unfit = {"\xC3\xA9\xE2\x82\xAC\033[2J\x7F\xC2\x9B\x9B\n", NULL, 1, PULSE_U8};
    EXPECT(pulse_chain_pull(sync_, chain, &unfit, 1, PULSE_ANY_STEP, NULL) == PULSE_ERROR_ARGUMENT);
    EXPECT(strstr(pulse_last_error(), "\"\xC3\xA9\xE2\x82\xAC?[2J????\"") != NULL);
    END;
}
