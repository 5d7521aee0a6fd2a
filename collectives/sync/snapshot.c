#include "sync/snapshot.h"

#include "sync/apply.h"
#include "sync/pull.h"

static bool accept_snapshot(pl_checkpoint *snapshot, const pl_checkpoint *next, pl_error *error) {
    for (size_t i = 0; i < snapshot->count; i++)
        if (!pl_find_match(snapshot, &next->parts[i]))
            return pl_fail(error, PULSE_ERROR_ARGUMENT,
                           "the snapshot has no buffer with the name, type and count of %s",
                           pl_title_of(&next->parts[i]).text);
    /* It is only a copy of the bits, so it may have any shapes. */
    for (size_t i = 0; i < snapshot->count; i++)
        snapshot->parts[i].ndim = -1;
    return pl_check_writable(snapshot, error);
}

/* Applying the file that was written also proves that it is readable. Takes ownership of it. */
static void update_snapshot(pulse_sync *sync, const char *directory, pl_store written,
                            pl_checkpoint *snapshot, pulse_sync_report done, pl_error *error) {
    pulse_patch *patch = written.path ? pl_patch_from(written, &(pl_error){0}) : NULL;
    if (!patch || !pl_apply(sync, patch, snapshot, &(pl_error){0}))
        pl_pull(sync, directory, snapshot, done.step, &done, error);
    pulse_patch_destroy(patch);
}

bool pl_publish_tensors(pulse_sync *sync, const char *directory, const pulse_tensor *snapshot,
                        const pulse_tensor *next, size_t count, uint64_t step,
                        const pulse_chain_config *config, pulse_sync_report *report,
                        pl_error *error) {
    pl_checkpoint before = {0};
    pl_checkpoint after = {0};
    pl_store written = {0};
    if (pl_accept_tensors(sync, next, count, "next", &after, error) &&
        pl_accept_tensors(sync, snapshot, snapshot ? count : 0, "snapshot", &before, error) &&
        accept_snapshot(&before, &after, error))
        pl_publish(sync, directory, snapshot ? &before : NULL, &after, step, config, report,
                   snapshot ? &written : NULL, error);
    if (snapshot && report->step != PULSE_ANY_STEP)
        update_snapshot(sync, directory, written, &before, *report, error);
    pl_checkpoint_free(&before);
    pl_checkpoint_free(&after);
    return error->status == PULSE_OK;
}
