/* Opens a chain's entries. */
#include "sync/chain.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

pl_chain_step *pl_chain_find(const pl_chain *chain, uint64_t step, pl_error *error) {
    if (chain->count == 0) {
        pl_fail(error, PULSE_ERROR_NOT_FOUND, "nothing has been published in %s%s",
                pl_brief(chain->directory),
                pl_is_unlisted(chain) ? ", or its file .recent is not served" : "");
        return NULL;
    }
    pl_chain_step *last = &chain->steps[chain->count - 1];
    if (step == PULSE_ANY_STEP)
        return last;
    pl_chain_step *found = bsearch(&(pl_chain_step){step}, chain->steps, chain->count, sizeof *last,
                                   pl_by_step_number);
    if (!found)
        pl_fail(error, PULSE_ERROR_NOT_FOUND,
                "%s has no step %" PRIu64 "; its %ssteps run from %" PRIu64 " to %" PRIu64,
                pl_brief(chain->directory), step, chain->is_partial ? "recent " : "",
                chain->steps->number, last->number);
    return found;
}

bool pl_entry_is_gone(const pl_chain *chain, const pl_entry *entry) {
    const pl_location *at = &chain->location;
    const pl_file_name name = pl_entry_name(entry->step, entry->kind);
    if (at->is_remote) {
        pl_store file;
        pl_error cause = {0};
        at->ops->open(at, name.text, 1, &file, &cause);
        pl_store_close(&file);
        return cause.status == PULSE_ERROR_NOT_FOUND;
    }
    struct stat status;
    char *path = pl_join(at->path, name.text);
    bool is_gone = path && lstat(path, &status) != 0 && (errno == ENOENT || errno == ESTALE);
    free(path);
    return is_gone;
}

void pl_mark_bad(pl_chain *chain, pl_entry *entry, const pl_error *cause) {
    entry->state = PL_BAD;
    if (cause->status == PULSE_ERROR_MEMORY || cause->status == PULSE_ERROR_ABORTED ||
        (cause->status == PULSE_ERROR_IO && chain->location.is_remote)) {
        chain->fault = *cause;
        chain->lost_access = true;
    }
    pl_fail(&chain->fault, cause->status, "%s", cause->text);
}

bool pl_had_access(const pl_chain *chain, pl_error *error) {
    return !chain->lost_access || pl_fail(error, chain->fault.status, "%s", chain->fault.text);
}

/* If the open file is only a header, opens the body that it stands for in its place. A file without
 * one is left to be reported as truncated. */
static bool open_body(const pl_location *at, pl_store *store, pl_error *error) {
    pl_header header;
    if (store->size != sizeof header || !pl_parse_header(store, &header, &(pl_error){0}))
        return true;
    pl_store body;
    pl_error cause = {0};
    if (!at->ops->open(at, pl_body_name(&header).text, sizeof header, &body, &cause))
        return cause.status == PULSE_ERROR_NOT_FOUND ||
               pl_fail(error, cause.status, "%s", cause.text);
    pl_store_close(store);
    *store = body;
    return true;
}

/* Opens an entry's file, reads its header, and checks that against the file's name. Marks the entry
 * as bad on failure. */
static bool open_store(pl_chain *chain, pl_entry *entry, pl_store *store) {
    const pl_location *at = &chain->location;
    if (entry->state == PL_ABSENT || entry->state == PL_BAD ||
        (chain->lost_access && at->is_remote))
        return false;
    pl_error cause = {0};
    pl_header *header = &entry->header;
    if (at->ops->open(at, pl_entry_name(entry->step, entry->kind).text, sizeof *header, store,
                      &cause) &&
        open_body(at, store, &cause) && pl_read_header(store, header, &cause) &&
        (header->step != entry->step ||
         (entry->kind == PL_ANCHOR_FILE) != (header->flags & PL_IS_ANCHOR) ||
         (entry->kind == PL_PATCH_FILE && header->base_step >= header->step)))
        pl_fail(&cause, PULSE_ERROR_CORRUPT, "%s does not hold what its name says",
                pl_patch_name(store));
    entry->state = PL_HEADER_READ;
    if (cause.status == PULSE_OK)
        return true;
    pl_store_close(store);
    pl_mark_bad(chain, entry, &cause);
    return false;
}

const pl_header *pl_entry_header(pl_chain *chain, pl_entry *entry) {
    pl_store store;
    if (entry->state == PL_UNREAD && open_store(chain, entry, &store))
        pl_store_close(&store);
    return entry->state == PL_HEADER_READ ? &entry->header : NULL;
}

pulse_patch *pl_entry_open(pl_chain *chain, pl_entry *entry) {
    pl_store store;
    if (!open_store(chain, entry, &store))
        return NULL;
    pl_error cause = {0};
    pulse_patch *patch = pl_patch_from(store, &cause);
    if (!patch)
        pl_mark_bad(chain, entry, &cause);
    return patch;
}

pulse_patch *pl_step_open(pl_chain *chain, pl_chain_step *step) {
    pulse_patch *patch = pl_entry_open(chain, &step->entries[PL_PATCH_FILE]);
    return patch ? patch : pl_entry_open(chain, &step->entries[PL_ANCHOR_FILE]);
}

const pl_header *pl_step_header(pl_chain *chain, pl_chain_step *step) {
    const pl_header *header = pl_entry_header(chain, &step->entries[PL_PATCH_FILE]);
    return header ? header : pl_entry_header(chain, &step->entries[PL_ANCHOR_FILE]);
}

pl_chain_step *pl_step_before(pl_chain *chain, const pl_header *patch) {
    pl_chain_step *step = pl_chain_find(chain, patch->base_step, &(pl_error){0});
    const pl_header *header = step ? pl_step_header(chain, step) : NULL;
    if (header && header->digest == patch->base_digest)
        return step;
    pl_fail(&chain->fault, PULSE_ERROR_NOT_FOUND, "step %" PRIu64 " is missing", patch->base_step);
    return NULL;
}

bool pl_is_at(pl_chain *chain, pl_chain_step *step, const pl_checkpoint *own) {
    const pl_header *header = pl_step_header(chain, step);
    if (!header || header->digest != pl_weights_digest(own))
        return false;
    if (own->file_count == 0)
        return true;
    pulse_patch *patch = pl_step_open(chain, step);
    bool holds = patch && pl_holds(own, &patch->result);
    pulse_patch_destroy(patch);
    return holds;
}

uint64_t pl_listing_mark(const pl_chain *chain) {
    uint64_t mark = chain->count;
    for (size_t i = 0; i < chain->count; i++)
        mark = mark * 1000003 + 4 * chain->steps[i].number +
               (chain->steps[i].entries[PL_PATCH_FILE].state != PL_ABSENT ? 2 : 0) +
               (chain->steps[i].entries[PL_ANCHOR_FILE].state != PL_ABSENT);
    return mark;
}

void pl_count_entry(pulse_sync_report *report, const pl_header *header) {
    report->step = header->step;
    report->bytes += header->size;
    *(header->flags & PL_IS_ANCHOR ? &report->anchors : &report->patches) += 1;
}
