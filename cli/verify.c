/* Implements `pulseloco verify`. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "commands.h"
#include "copy_parts.h"
#include "messages.h"
#include "patch_stack.h"
#include "paths.h"
#include "progress.h"
#include "read_checkpoint.h"
#include "run_commands.h"
#include "run_reader.h"

enum {
    /* While a gap may be a pruning under way, the chain is listed up to this often, 50 ms apart. */
    LISTINGS = 40
};

/* Reads a checkpoint and hashes it. Besides the model, it takes the files that `goal` has. */
static bool open_with_digests(pulse_sync *sync, source *own, const char *path,
                              const pulse_patch *goal, pl_error *error) {
    if (!open_source(own, path, &(selection){.patch = goal}, error))
        return false;
    begin_phase("checking", &own->checkpoint);
    return pl_take_digests(sync, &own->checkpoint, error);
}

static bool verify_patch(pulse_sync *sync, const request *asked, pl_error *error) {
    source own = {0};
    pulse_patch *patch = pl_patch_open(asked->paths[0], error);
    bool done = patch && pl_check_records(patch, error) &&
                (!asked->paths[1] || open_with_digests(sync, &own, asked->paths[1], patch, error));
    bool is_anchor = done && patch->header.flags & PL_IS_ANCHOR;
    bool is_result = done && asked->paths[1] && pl_holds(&own.checkpoint, &patch->result);
    patch_stack stack = start_patch_stack(asked->paths[1] ? &own.checkpoint : NULL);
    if (is_anchor && asked->paths[1] && !is_result)
        done = pl_fail(error, PULSE_ERROR_WRONG_BASE, "%s is not what the anchor holds",
                       pl_brief(asked->paths[1]));
    if (done && (is_anchor || (asked->paths[1] && !is_result)))
        done = push_patch(&stack, patch, error) && check_parts(sync, stack.top, error);
    else
        pulse_patch_destroy(patch);
    if (done && asked->paths[1])
        print_info(asked, "%s is whole, and %s is its %s", asked->paths[0], asked->paths[1],
                   is_result ? "result" : "base");
    else if (done)
        print_info(asked, "%s is whole", asked->paths[0]);
    free_patch_stack(&stack);
    close_source(&own);
    return done;
}

/* Reports a step's damaged files, and returns their number. A file that was pruned meanwhile is not
 * damaged. */
static size_t check_files(pl_chain *chain, pl_chain_step *step) {
    size_t faults = 0;
    for (pl_entry *entry = step->entries; entry < step->entries + PL_ENTRY_KINDS; entry++) {
        pl_error cause = {0};
        chain->fault = cause;
        pulse_patch *patch = pl_entry_open(chain, entry);
        if (patch && !pl_check_records(patch, &cause))
            pl_mark_bad(chain, entry, &cause);
        pulse_patch_destroy(patch);
        if (chain->lost_access)
            break;
        if (chain->fault.status != PULSE_OK && !pl_entry_is_gone(chain, entry)) {
            print_error("%s", chain->fault.text);
            faults++;
        }
    }
    return faults;
}

/* Counts the patches whose base is missing. Pruning removes the steps before an anchor, the latest
 * first, so while it may be under way a step with an anchor needs no base. An anchor in the first
 * step never needs one. */
static size_t count_gaps(pl_chain *chain, bool may_be_pruning, bool prints) {
    size_t gaps = 0;
    for (size_t i = 0; i < chain->count; i++) {
        pl_entry *entries = chain->steps[i].entries;
        const pl_header *patch = pl_entry_header(chain, &entries[PL_PATCH_FILE]);
        bool is_start = entries[PL_ANCHOR_FILE].state != PL_ABSENT && (i == 0 || may_be_pruning);
        if (!patch || is_start || pl_step_before(chain, patch))
            continue;
        if (prints)
            print_error("step %" PRIu64 " is missing", patch->base_step);
        gaps++;
    }
    return gaps;
}

/* True if a publisher holds the chain's lock, as it does while it prunes. The lock is taken only
 * for a moment, so that no publisher has to wait. */
static bool is_locked(const char *directory) {
    char *path = pl_join(directory, ".lock");
    int lock = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    free(path);
    if (lock < 0)
        return false;
    bool is_held = flock(lock, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    close(lock);
    return is_held;
}

/* Lists the chain again until it has no gap, or until a gap stays while no publisher is at work.
 * Reports the gaps that stay, and adds them to *faults. */
static bool check_gaps(pl_chain *chain, size_t *faults, pl_error *error) {
    const char *directory = chain->directory;
    bool is_changing;
    for (int listings = 1;; listings++) {
        uint64_t before = pl_listing_mark(chain);
        /* An object store has no lock to show whether a publisher is at work. */
        bool was_locked = listings > 1 && (chain->location.is_remote || is_locked(directory));
        pl_chain_free(chain);
        if (!pl_chain_list(chain, directory, error) || !pl_chain_find(chain, PULSE_ANY_STEP, error))
            return false;
        is_changing = listings == 1 || was_locked || pl_listing_mark(chain) != before;
        size_t gaps = count_gaps(chain, false, false);
        if (!pl_had_access(chain, error) || !check_signal(error))
            return false;
        if (gaps == 0)
            return true;
        if (!is_changing || listings == LISTINGS)
            break;
        sleep_unless_stopped(0.05);
    }
    *faults += count_gaps(chain, is_changing, true);
    return true;
}

static bool rebuild(void *sync, pl_chain *chain, pl_chain_step *goal, pl_route route,
                    pl_error *error) {
    (void)goal;
    patch_stack stack = start_patch_stack(NULL);
    bool done = push_route(sync, &stack, chain, route, error);
    /* Damage must fail verify, even if another route avoids it. Only a file that has gone lets
     * pl_follow try again. */
    if (!done && error->status == PULSE_OK && chain->fault.status == PULSE_ERROR_CORRUPT)
        pl_fail(error, chain->fault.status, "%s", chain->fault.text);
    done = done && check_parts(sync, stack.top, error);
    free_patch_stack(&stack);
    return done;
}

/* A checkpoint, and for a folder the files that it was read from. */
typedef struct reading {
    source source;
    listing files;
} reading;

/* Reads the files that would make the folder this step, unless they are those that were read last.
 */
static bool read_as_step(pulse_sync *sync, const char *folder, const pulse_patch *step,
                         reading *own, pl_error *error) {
    listing files;
    bool done = select_files(folder, &(selection){.patch = step}, &files, error);
    const pl_store *last = &own->files.taken;
    bool is_same = last->size > 0 && last->size == files.taken.size &&
                   memcmp(last->data, files.taken.data, last->size) == 0;
    free_listing(&own->files);
    own->files = files;
    if (!done || is_same)
        return done;
    close_source(&own->source);
    if (!open_listed(&own->source, folder, &files, error))
        return false;
    begin_phase("checking", &own->source.checkpoint);
    return pl_take_digests(sync, &own->source.checkpoint, error);
}

/* Prints the latest step that the checkpoint equals. */
static bool name_step(pulse_sync *sync, const request *asked, pl_chain *chain, pl_error *error) {
    const char *path = asked->paths[1];
    const pl_chain_step *found = NULL;
    reading own = {0};
    const pl_checkpoint *checkpoint = &own.source.checkpoint;
    bool has_files = is_folder(path);
    bool done = has_files || open_with_digests(sync, &own.source, path, NULL, error);
    for (size_t i = chain->count; done && i > 0 && !found; i--) {
        pl_chain_step *step = &chain->steps[i - 1];
        pulse_patch *patch = pl_step_open(chain, step);
        done = pl_had_access(chain, error) && check_signal(error) &&
               (!patch || !has_files || read_as_step(sync, path, patch, &own, error));
        if (done && patch && pl_holds(checkpoint, &patch->result))
            found = step;
        pulse_patch_destroy(patch);
    }
    close_source(&own.source);
    free_listing(&own.files);
    if (done && found)
        print_info(asked, "%s is step %" PRIu64, path, found->number);
    return done && (found || pl_fail(error, PULSE_ERROR_WRONG_BASE,
                                     "%s is none of the chain's steps", pl_brief(path)));
}

static bool verify_chain(pulse_sync *sync, const request *asked, pl_error *error) {
    const char *directory = asked->paths[0];
    pl_chain chain;
    size_t faults = 0;
    bool done =
        pl_chain_list(&chain, directory, error) && pl_chain_find(&chain, PULSE_ANY_STEP, error);
    for (size_t i = 0; done && i < chain.count; i++) {
        faults += check_files(&chain, &chain.steps[i]);
        done = pl_had_access(&chain, error) && check_signal(error);
    }
    done = done && check_gaps(&chain, &faults, error);
    if (faults > 0)
        done = pl_fail(error, PULSE_ERROR_CORRUPT, "%s has %zu fault%s", pl_brief(directory),
                       faults, faults == 1 ? "" : "s");
    done = done && pl_follow(directory, PULSE_ANY_STEP, NULL, rebuild, sync, error);
    if (done)
        print_info(asked, "%s is whole, from step %" PRIu64 " to step %" PRIu64, directory,
                   chain.steps->number, chain.steps[chain.count - 1].number);
    done = done && (!asked->paths[1] || name_step(sync, asked, &chain, error));
    pl_chain_free(&chain);
    return done;
}

bool run_verify(pulse_sync *sync, const request *asked, pl_error *error) {
    return (is_chain(asked->paths[0]) ? verify_chain : verify_patch)(sync, asked, error) ||
           try_as_run(verify_run, sync, asked, error);
}
