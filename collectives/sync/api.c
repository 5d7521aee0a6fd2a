/* Entry points of pulseloco_sync.h, which check and convert their arguments. pulse_sync_broadcast
 * is in broadcast.c. */
#include <stdlib.h>

#include "base/sized_struct.h"
#include "sync/apply.h"
#include "sync/atomic_file.h"
#include "sync/chain.h"
#include "sync/follower.h"
#include "sync/patch_write.h"
#include "sync/prune.h"
#include "sync/pull.h"
#include "sync/snapshot.h"

#define REQUIRE(pointer)                                                                           \
    do {                                                                                           \
        if (!(pointer))                                                                            \
            return pl_refuse(PULSE_ERROR_ARGUMENT, #pointer " is NULL");                           \
    } while (0)

pulse_status pulse_sync_create(int threads, pulse_sync **sync) {
    REQUIRE(sync);
    pl_error error = {0};
    *sync = pl_make_sync(threads, &pl_host_sync, &error);
    return pl_report(&error);
}

pulse_status pulse_sync_digest(pulse_sync *sync, const pulse_tensor *tensors, size_t count,
                               uint64_t *digest) {
    REQUIRE(digest);
    pl_error error = {0};
    pl_checkpoint weights;
    if (pl_accept_tensors(sync, tensors, count, "tensors", &weights, &error) &&
        pl_take_digests(sync, &weights, &error))
        *digest = pl_weights_digest(&weights);
    pl_checkpoint_free(&weights);
    return pl_report(&error);
}

pulse_status pulse_sync_diff(pulse_sync *sync, const pulse_tensor *base, size_t base_count,
                             const pulse_tensor *next, size_t next_count, uint64_t base_step,
                             uint64_t step, pulse_patch **patch) {
    REQUIRE(patch);
    pl_error error = {0};
    pl_checkpoint before;
    pl_checkpoint after = {0};
    *patch = NULL;
    if (pl_accept_tensors(sync, base, base_count, "base", &before, &error) &&
        pl_accept_tensors(sync, next, next_count, "next", &after, &error))
        *patch = pl_make_patch(sync, base ? &before : NULL, &after,
                               (pl_header){.base_step = base_step, .step = step}, &error);
    pl_checkpoint_free(&before);
    pl_checkpoint_free(&after);
    return pl_report(&error);
}

pulse_status pulse_sync_apply(pulse_sync *sync, const pulse_patch *patch,
                              const pulse_tensor *tensors, size_t count) {
    REQUIRE(patch);
    pl_error error = {0};
    pl_checkpoint target;
    if (pl_accept_tensors(sync, tensors, count, "tensors", &target, &error) &&
        pl_check_writable(&target, &error) && pl_check_shapes(&patch->result, &target, &error))
        pl_apply(sync, patch, &target, &error);
    pl_checkpoint_free(&target);
    return pl_report(&error);
}

pulse_status pulse_sync_walk(pulse_sync *sync, const pulse_patch *patch,
                             const pulse_tensor *tensors, size_t count, pulse_changes_fn visit,
                             void *context) {
    REQUIRE(patch);
    REQUIRE(visit);
    pl_error error = {0};
    pl_checkpoint base;
    pl_application application = {0};
    if (pl_accept_tensors(sync, tensors, count, "tensors", &base, &error) &&
        pl_check_writable(&base, &error) && pl_check_shapes(&patch->result, &base, &error) &&
        pl_prepare(sync, patch, &base, &application, &error))
        pl_visit(sync, &application, visit, context, &error);
    pl_discard(&application);
    pl_checkpoint_free(&base);
    return pl_report(&error);
}

const void *pulse_patch_bytes(const pulse_patch *patch, size_t *size) {
    if (size)
        *size = patch ? patch->store.size : 0;
    return patch ? patch->store.data : NULL;
}

/* Reads a file-backed patch into memory. Check its records first, while error messages can still
 * name the file. */
static bool take_into_memory(pulse_patch *patch, pl_error *error) {
    size_t size = patch->store.size;
    uint8_t *bytes = malloc(size);
    if (!bytes)
        return pl_no_memory(error);
    if (!pl_store_read(&patch->store, 0, size, bytes, error)) {
        free(bytes);
        return false;
    }
    pl_store_close(&patch->store);
    patch->store = (pl_store){.data = bytes, .capacity = size, .size = size};
    return true;
}

static pulse_status check_and_return(pulse_patch *made, pulse_patch **patch, pl_error *error) {
    if (made && pl_check_records(made, error) &&
        (!made->store.path || take_into_memory(made, error)))
        *patch = made;
    else
        pulse_patch_destroy(made);
    return pl_report(error);
}

pulse_status pulse_patch_from_bytes(const void *bytes, size_t size, pulse_patch **patch) {
    REQUIRE(patch);
    *patch = NULL;
    pl_error error = {0};
    if (size > 0)
        REQUIRE(bytes);
    return check_and_return(
        pl_patch_from((pl_store){.data = (uint8_t *)bytes, .size = size}, &error), patch, &error);
}

pulse_status pulse_patch_load(const char *path, pulse_patch **patch) {
    REQUIRE(patch);
    *patch = NULL;
    REQUIRE(path);
    pl_error error = {0};
    return check_and_return(pl_patch_open(path, &error), patch, &error);
}

pulse_status pulse_patch_save(const pulse_patch *patch, const char *path) {
    REQUIRE(patch);
    REQUIRE(path);
    pl_error error = {0};
    pl_atomic_file file;
    if (pl_atomic_file_open(&file, path, false, &error) &&
        pl_store_append(&file.store, patch->store.data, patch->store.size, &error) &&
        pl_atomic_file_flush(&file, &error))
        pl_atomic_file_commit(&file, true, &error);
    pl_atomic_file_close(&file);
    return pl_report(&error);
}

pulse_status pulse_patch_get_info(const pulse_patch *patch, pulse_patch_info *info) {
    REQUIRE(patch);
    REQUIRE(info);
    const pl_header *header = &patch->header;
    pulse_patch_info ours = {.size = sizeof ours,
                             .bytes = header->size,
                             .base_step = header->base_step,
                             .step = header->step,
                             .base_digest = header->base_digest,
                             .digest = header->digest,
                             .tensors = patch->tensor_count,
                             .is_anchor = (header->flags & PL_IS_ANCHOR) != 0,
                             .format_version = (int)header->version};
    for (size_t i = 0; i < patch->tensor_count; i++) {
        ours.elements += patch->tensors[i]->count;
        ours.changed += pl_changed_elements(patch->tensors[i]);
    }
    pl_error error = {0};
    if (PL_CHECK_SIZE(info, PULSE_PATCH_INFO_INIT, &error))
        *info = ours;
    return pl_report(&error);
}

static pulse_tensor describe(const pl_part *part) {
    return (pulse_tensor){
        part->name, NULL, part->count, (pulse_dtype)part->dtype, PL_MAX(part->ndim, 0),
        part->shape};
}

pulse_status pulse_patch_get_tensor(const pulse_patch *patch, size_t index, pulse_tensor *tensor,
                                    uint64_t *changed) {
    REQUIRE(patch);
    REQUIRE(tensor);
    if (index >= patch->tensor_count)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "index is %zu, and the patch has %zu tensors", index,
                         patch->tensor_count);
    const pl_part *part = patch->tensors[index];
    *tensor = describe(part);
    if (changed)
        *changed = pl_changed_elements(part);
    return PULSE_OK;
}

static bool write_report(pulse_sync_report *report, const pulse_sync_report *ours,
                         pl_error *error) {
    if (report && !PL_CHECK_SIZE(report, PULSE_SYNC_REPORT_INIT, error))
        return false;
    if (report)
        *report = *ours;
    return true;
}

pulse_status pulse_chain_publish(pulse_sync *sync, const char *directory,
                                 const pulse_tensor *snapshot, const pulse_tensor *next,
                                 size_t count, uint64_t step, const pulse_chain_config *config,
                                 pulse_sync_report *report) {
    pl_error error = {0};
    const pulse_chain_config defaults = PULSE_CHAIN_CONFIG_INIT;
    const pulse_chain_config *settings = config ? config : &defaults;
    pulse_sync_report done = PULSE_SYNC_REPORT_INIT;
    if (!write_report(report, &done, &error) ||
        !PL_CHECK_SIZE(settings, PULSE_CHAIN_CONFIG_INIT, &error))
        return pl_report(&error);
    pl_publish_tensors(sync, directory, snapshot, next, count, step, settings, &done, &error);
    write_report(report, &done, &error);
    return pl_report(&error);
}

pulse_status pulse_chain_pull(pulse_sync *sync, const char *directory, const pulse_tensor *tensors,
                              size_t count, uint64_t step, pulse_sync_report *report) {
    pl_error error = {0};
    pulse_sync_report done = PULSE_SYNC_REPORT_INIT;
    pl_checkpoint buffers = {0};
    if (write_report(report, &done, &error) &&
        pl_accept_tensors(sync, tensors, count, "tensors", &buffers, &error)) {
        pl_pull(sync, directory, &buffers, step, &done, &error);
        write_report(report, &done, &error);
    }
    pl_checkpoint_free(&buffers);
    return pl_report(&error);
}

pulse_status pulse_chain_latest(const char *directory, uint64_t *step) {
    REQUIRE(step);
    pl_error error = {0};
    pl_chain chain;
    const pl_chain_step *latest =
        pl_chain_list_near(&chain, directory, PL_LIST_LATEST, PULSE_ANY_STEP, &error)
            ? pl_chain_find(&chain, PULSE_ANY_STEP, &error)
            : NULL;
    if (latest)
        *step = latest->number;
    pl_chain_free(&chain);
    return pl_report(&error);
}

pulse_status pulse_chain_describe(const char *directory, uint64_t step, uint64_t *digest,
                                  pulse_tensor_fn visit, void *context) {
    pl_error error = {0};
    pl_chain chain;
    pl_chain_step *found = pl_chain_list_near(&chain, directory, PL_LIST_LATEST, step, &error)
                               ? pl_chain_find(&chain, step, &error)
                               : NULL;
    pulse_patch *patch = found ? pl_step_open(&chain, found) : NULL;
    if (found && !patch)
        error = chain.fault;
    if (patch && digest)
        *digest = patch->header.digest;
    for (size_t i = 0; patch && visit && i < patch->tensor_count && error.status == PULSE_OK; i++) {
        const pulse_tensor tensor = describe(patch->tensors[i]);
        if (visit(context, &tensor, pl_type_name(patch->tensors[i])) != 0)
            pl_fail(&error, PULSE_ERROR_ABORTED, "the callback ended the listing");
    }
    pulse_patch_destroy(patch);
    pl_chain_free(&chain);
    return pl_report(&error);
}

pulse_status pulse_chain_prune(const char *directory, uint64_t keep) {
    pl_error error = {0};
    pl_prune(directory, keep, &error);
    return pl_report(&error);
}

pulse_status pulse_follower_create(pulse_sync *sync, const char *directory,
                                   const pulse_slice *slices, size_t count, uint64_t flags,
                                   pulse_follower **follower) {
    REQUIRE(follower);
    *follower = NULL;
    REQUIRE(sync);
    if (flags & ~PULSE_FOLLOWER_SUBSET)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "flags has a bit that this release does not know");
    pl_error error = {0};
    pl_location location;
    if (!pl_locate(directory, &location, &error))
        return pl_report(&error);
    pulse_follower *made = malloc(sizeof *made);
    if (made)
        *made = (pulse_follower){sync, strdup(directory), (flags & PULSE_FOLLOWER_SUBSET) != 0};
    if (made && made->directory ? pl_accept_slices(sync, slices, count, &made->map, &error)
                                : pl_no_memory(&error))
        *follower = made;
    else
        pulse_follower_destroy(made);
    return pl_report(&error);
}

pulse_status pulse_follower_prepare(pulse_follower *follower, uint64_t step,
                                    pulse_sync_report *report) {
    REQUIRE(follower);
    pl_error error = {0};
    pulse_sync_report done = PULSE_SYNC_REPORT_INIT;
    if (write_report(report, &done, &error) && pl_follower_prepare(follower, step, &done, &error))
        write_report(report, &done, &error);
    return pl_report(&error);
}

pulse_status pulse_follower_commit(pulse_follower *follower) {
    REQUIRE(follower);
    pl_error error = {0};
    pl_follower_commit(follower, &error);
    return pl_report(&error);
}

void pulse_follower_destroy(pulse_follower *follower) {
    if (!follower)
        return;
    pl_free_slices(&follower->map);
    free(follower->directory);
    free(follower);
}
