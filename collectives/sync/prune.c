#include "sync/prune.h"

#include "sync/chain_lock.h"

/* True if the chain could start at steps[first]: that step has an intact anchor, and no later patch
 * starts before it. */
static bool can_start(pl_chain *chain, size_t first) {
    pl_chain_step *start = &chain->steps[first];
    if (!pl_entry_header(chain, &start->entries[PL_ANCHOR_FILE]))
        return false;
    for (pl_chain_step *step = start + 1; step < chain->steps + chain->count; step++) {
        const pl_header *patch = pl_entry_header(chain, &step->entries[PL_PATCH_FILE]);
        if (patch && patch->base_step < start->number)
            return false;
    }
    pulse_patch *anchor = pl_entry_open(chain, &start->entries[PL_ANCHOR_FILE]);
    pl_error cause = {0};
    bool intact = anchor && pl_check_records(anchor, &cause);
    if (anchor && !intact)
        pl_mark_bad(chain, &start->entries[PL_ANCHOR_FILE], &cause);
    pulse_patch_destroy(anchor);
    return intact;
}

static bool remove_step(const pl_location *at, pl_chain_step *step, pl_error *error) {
    for (pl_entry *entry = step->entries; entry < step->entries + PL_ENTRY_KINDS; entry++) {
        if (entry->state != PL_ABSENT &&
            !at->ops->remove(at, pl_entry_name(entry->step, entry->kind).text, error))
            return false;
        entry->state = PL_ABSENT;
    }
    return true;
}

bool pl_prune_listed(pl_chain *chain, uint64_t keep, pl_error *error) {
    const pl_location *at = &chain->location;
    size_t first = chain->count - PL_MIN(keep, chain->count);
    while (first > 0 && !can_start(chain, first))
        first--;
    bool done = pl_had_access(chain, error);
    /* Remove the newest first, so that every step that remains at any moment can still be
     * reached. */
    for (size_t i = first; done && i-- > 0;)
        done = remove_step(at, &chain->steps[i], error);
    const pl_extra_file *extras = (const pl_extra_file *)chain->extras.data;
    for (size_t i = 0; done && first > 0 && i < chain->extras.size / sizeof *extras; i++)
        if (extras[i].step < chain->steps[first].number)
            done = at->ops->remove(at, extras[i].name.text, error);
    return done;
}

bool pl_prune(const char *directory, uint64_t keep, pl_error *error) {
    pl_location at;
    int lock;
    if (keep == 0)
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "keep must be at least 1");
    if (!pl_locate(directory, &at, error) || !pl_check_writes(&at, error) ||
        !pl_lock_chain(&at, NULL, &lock, error))
        return false;
    pl_chain chain;
    const bool is_listed = pl_chain_list(&chain, directory, error);
    const bool is_pruned = is_listed && pl_prune_listed(&chain, keep, error);
    const bool done = is_listed && pl_write_recent(&chain, error) && is_pruned;
    pl_chain_free(&chain);
    pl_unlock_chain(lock);
    return done;
}
