/* Each allocation of PULSESync's calls fails in turn. A call then works all the same, or gives
 * PULSE_ERROR_MEMORY with nothing lost, and works when it is made again. */
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "faults/insist.h"
#include "support/memory_store.h"
#include "support/weights.h"

enum {
    STEPS = 4
};

static char folder[48];
static weights steps[STEPS];
static malloc_faults plan;

static bool is_a_step(const weights *own) {
    for (size_t step = 0; step < STEPS; step++)
        if (same_weights(own, &steps[step]))
            return true;
    return false;
}

static void use_patches(pulse_sync *sync) {
    char path[64];
    snprintf(path, sizeof path, "%s/patch", folder);
    weights own = copy_weights(&steps[0]);
    weights walked = copy_weights(&steps[0]);
    pulse_patch *made;
    pulse_patch *loaded;
    pulse_patch *borrowed;
    uint64_t digest;
    INSIST(pulse_sync_digest(sync, own.tensors, own.count, &digest), true);
    INSIST(pulse_sync_diff(sync, own.tensors, own.count, steps[1].tensors, own.count, 0, 1, &made),
           !made);
    INSIST(pulse_patch_save(made, path), true);
    INSIST(pulse_patch_load(path, &loaded), !loaded);
    size_t size;
    const void *bytes = pulse_patch_bytes(loaded, &size);
    INSIST(pulse_patch_from_bytes(bytes, size, &borrowed), !borrowed);
    INSIST(pulse_sync_walk(sync, borrowed, own.tensors, own.count, write_changes,
                           &(walker){.target = &walked}),
           true);
    INSIST(apply_to(sync, borrowed, &own), same_weights(&own, &steps[0]));
    EXPECT(same_weights(&own, &steps[1]) && same_weights(&walked, &steps[1]));
    pulse_patch_destroy(borrowed);
    pulse_patch_destroy(loaded);
    pulse_patch_destroy(made);
    free_weights(&own);
    free_weights(&walked);
}

/* Takes the second half of the first tensor. */
static void follow(pulse_sync *sync, const char *chain) {
    weights own = copy_weights(&steps[0]);
    const size_t whole = own.tensors->count;
    const size_t half = whole / 2;
    const pulse_slice slice = {
        {own.tensors->name, own.tensors->data, half, PULSE_BF16, 1, &half}, &half, &whole};
    pulse_follower *follower;
    INSIST(pulse_follower_create(sync, chain, &slice, 1, PULSE_FOLLOWER_SUBSET, &follower),
           !follower);
    for (size_t step = STEPS - 2; step < STEPS; step++) {
        INSIST(pulse_follower_prepare(follower, step, NULL), true);
        INSIST(pulse_follower_commit(follower), false);
        EXPECT(memcmp(own.tensors->data, (uint16_t *)steps[step].tensors->data + half, 2 * half) ==
               0);
    }
    pulse_follower_destroy(follower);
    free_weights(&own);
}

static void use_a_chain(pulse_sync *sync, const char *chain) {
    const pulse_chain_config config = {sizeof config, 2, 3};
    weights snapshot = copy_weights(&steps[0]);
    weights worker = copy_weights(&steps[0]);
    for (size_t step = 0; step < STEPS; step++)
        INSIST(pulse_chain_publish(sync, chain, snapshot.tensors, steps[step].tensors,
                                   snapshot.count, step, &config, NULL),
               is_a_step(&snapshot));
    uint64_t latest = 0;
    INSIST(pulse_chain_latest(chain, &latest), true);
    INSIST(pulse_chain_prune(chain, 2), true);
    INSIST(pulse_chain_pull(sync, chain, worker.tensors, worker.count, latest, NULL),
           is_a_step(&worker));
    EXPECT(same_weights(&worker, &steps[STEPS - 1]) && same_weights(&snapshot, &worker));
    follow(sync, chain);
    free_weights(&snapshot);
    free_weights(&worker);
}

static int remove_file(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status;
    (void)place;
    EXPECT_THAT(!strstr(path, "draft"), "%s was left behind", path);
    return kind == FTW_F ? remove(path) : 0;
}

int main(void) {
    snprintf(folder, sizeof folder, "%s/pulseloco-starved-XXXXXX",
             access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp");
    if (!EXPECT(mkdtemp(folder) != NULL))
        return 1;
    steps[0] = model_weights((size_t[]){20000, 500, 0});
    for (size_t step = 1; step < STEPS; step++) {
        steps[step] = copy_weights(&steps[step - 1]);
        train_weights(&steps[step], step, step == 2 ? 1 : 0.02);
    }
    size_t runs = 0;
    for (int kind = 0; kind < 4; kind++) {
        const bool lasts = kind % 2;
        const bool is_remote = kind / 2;
        for (size_t at = 0; at == 0 || has_failed_malloc(&plan); at++, runs++) {
            plan = (malloc_faults){at, lasts};
            pulse_sync *sync;
            INSIST(pulse_sync_create(1, &sync), !sync);
            const pulse_store store = empty_memory_store();
            INSIST(pulse_store_register("memory://", &store), true);
            if (!is_remote)
                use_patches(sync);
            use_a_chain(sync, is_remote ? "memory://chain" : folder);
            pulse_sync_destroy(sync);
            nftw(folder, remove_file, 4, FTW_PHYS);
        }
    }
    remove(folder);
    for (size_t step = 0; step < STEPS; step++)
        free_weights(&steps[step]);
    EXPECT(runs > 200);
    printf("%zu failing allocations ran, and %d checks failed\n", runs, failed_expectations());
    return failed_expectations() != 0;
}
