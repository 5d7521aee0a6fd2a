#include "sync/publish.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/vfs.h>
#include <xxhash.h>

#include "sync/chain_lock.h"
#include "sync/claim.h"
#include "sync/patch_write.h"
#include "sync/prune.h"

enum {
    FUSE_TYPE = 0x65735546, /* FUSE_SUPER_MAGIC, which Linux's headers have only from 5.17 */
    RACES = 64 /* how often a publisher that wants the next step may lose it to another */
};

typedef struct step_mark {
    bool is_set;
    uint64_t step;
    uint64_t digest;
} step_mark;

/* What a pulse_sync remembers of a chain, to tell its own steps from another run's. */
typedef struct chain_history {
    uint64_t name_hash;
    step_mark published;
    step_mark attempted; /* a step may be in the chain though its call failed */
} chain_history;

typedef struct publication {
    pulse_sync *sync;
    pl_chain chain;
    chain_history *history;
    pl_checkpoint *next;
    uint64_t step;
    bool is_new;   /* the step was not there already */
    bool reshaped; /* the tensors' names, types or shapes differ from the latest step's */
    bool lost_race;
    bool stands; /* the step is in the chain, whatever fails afterwards */
    pl_draft drafts[PL_ENTRY_KINDS];
} publication;

static bool has_draft(const publication *own, pl_entry_kind kind) {
    return own->drafts[kind].file.store.path != NULL;
}

static bool write_entry(publication *own, pl_entry_kind kind, pl_checkpoint *base,
                        uint64_t base_step, pl_error *error) {
    const pl_location *at = &own->chain.location;
    pl_draft *draft = &own->drafts[kind];
    draft->header = (pl_header){.base_step = base_step, .step = own->step};
    return at->ops->draft(at, pl_entry_name(own->step, kind).text, &draft->file, error) &&
           pl_diff(own->sync, base, own->next, &draft->header, &draft->file.store, error) &&
           (at->is_remote || pl_atomic_file_flush(&draft->file, error));
}

static bool has_tensors_of(const pl_checkpoint *own, const pl_checkpoint *other) {
    for (size_t i = 0; i < other->count; i++) {
        const pl_part *part = &other->parts[i];
        const pl_part *match = pl_find_match(own, part);
        if (part->dtype != PL_NO_TENSOR && !(match && pl_has_shape_of(match, part)))
            return false;
    }
    return pl_tensor_count(own) == pl_tensor_count(other);
}

/* Writes a patch under a temporary name, if `base` holds the latest step. If `base` has no digests
 * yet, the diff computes them, and the patch is discarded if they prove wrong. */
static bool write_patch(publication *own, pl_checkpoint *base, pl_error *error) {
    pl_chain_step *latest = pl_chain_find(&own->chain, PULSE_ANY_STEP, &(pl_error){0});
    pulse_patch *head = base && latest ? pl_step_open(&own->chain, latest) : NULL;
    bool done = true;
    if (head && (!base->has_digests || pl_holds(base, &head->result))) {
        /* If the latest step had no files, its readers have only tensors, so the patch must not
         * rely on other parts. */
        pl_checkpoint weights = *base;
        if (head->result.file_count == 0) {
            weights.file_count = 0;
            weights.tensors_only = true;
        }
        done = write_entry(own, PL_PATCH_FILE, &weights, latest->number, error);
        base->has_digests = weights.has_digests;
        own->reshaped = !has_tensors_of(own->next, &head->result);
        if (done && !pl_holds(base, &head->result))
            pl_atomic_file_close(&own->drafts[PL_PATCH_FILE].file);
    }
    pulse_patch_destroy(head);
    return done;
}

/* Decides from the headers alone whether this step needs an anchor. Besides every `every` steps,
 * one is due after a broken link, which it repairs, and when the set of tensors changes, since a
 * reader's buffers fit the steps on only one side of that change. */
static bool anchor_is_due(publication *own, uint64_t every) {
    pl_chain_step *step = has_draft(own, PL_PATCH_FILE) && !own->reshaped
                              ? pl_step_before(&own->chain, &own->drafts[PL_PATCH_FILE].header)
                              : NULL;
    for (uint64_t since = 1; step && since < every; since++) {
        if (pl_entry_header(&own->chain, &step->entries[PL_ANCHOR_FILE]))
            return false;
        const pl_header *patch = pl_entry_header(&own->chain, &step->entries[PL_PATCH_FILE]);
        step = patch ? pl_step_before(&own->chain, patch) : NULL;
    }
    return true;
}

static bool conflict(const publication *own, const char *clause, pl_error *error) {
    const pl_chain *chain = &own->chain;
    uint64_t latest = chain->count ? chain->steps[chain->count - 1].number : 0;
    return pl_fail(error, PULSE_ERROR_CONFLICT,
                   "step %" PRIu64 " %s in %s; publish a step above %" PRIu64, own->step, clause,
                   pl_brief(chain->directory), PL_MAX(latest, own->step));
}

/* Writes a patch from the latest step without having its weights. Every part is stored whole, as if
 * it were added, so the base need list only what the patch removes. */
static bool write_whole_patch(publication *own, const pulse_patch *head, pl_error *error) {
    const pl_checkpoint *latest = &head->result;
    pl_checkpoint base = {calloc(latest->count + 1, sizeof(pl_part)), .has_digests = true};
    for (size_t i = 0; base.parts && i < latest->count; i++)
        if (!pl_find_namesake(own->next, &latest->parts[i]))
            base.parts[base.count++] = latest->parts[i];
    base.unlisted_digest = head->header.digest - pl_weights_digest(&base);
    bool done = base.parts ? pl_sort_parts(&base, PULSE_ERROR_CORRUPT, error) : pl_no_memory(error);
    pl_checkpoint with_files = base;
    with_files.files = latest->files;
    with_files.file_count = latest->file_count;
    done = done && write_entry(own, PL_PATCH_FILE, &with_files, head->header.step, error);
    pl_checkpoint_free(&base);
    return done;
}

/* Another publisher's claim says that the file of *first decides the step, and we have no draft of
 * that kind. That publisher may be dead, so unless its file is there, we must bring one. */
static void meet_claim(publication *own, pl_entry_kind *first, pl_error *error) {
    if (pl_entry_header(&own->chain, &(pl_entry){PL_UNREAD, *first, own->step})) {
        *first = *first == PL_PATCH_FILE ? PL_ANCHOR_FILE : PL_PATCH_FILE;
    } else if (!pl_had_access(&own->chain, error)) {
        return;
    } else if (*first == PL_ANCHOR_FILE) {
        write_entry(own, PL_ANCHOR_FILE, NULL, 0, error);
    } else {
        pl_chain_step *latest = pl_chain_find(&own->chain, PULSE_ANY_STEP, &(pl_error){0});
        pulse_patch *head = latest ? pl_step_open(&own->chain, latest) : NULL;
        if (head)
            write_whole_patch(own, head, error);
        else if (pl_had_access(&own->chain, error))
            pl_fail(error, PULSE_ERROR_CONFLICT, "the step is taken");
        pulse_patch_destroy(head);
    }
}

static step_mark mark_of(const publication *own) {
    return (step_mark){true, own->step, pl_weights_digest(own->next)};
}

/* Fails if another run has added a step since this publisher's last. Were both to go on, workers
 * would alternate between two models. A copy of this run, with the same weights, is no rival. */
static bool check_no_rival(publication *own, pl_chain_step *latest, pl_error *error) {
    chain_history *history = own->history;
    const pl_header *head =
        latest && history->published.is_set ? pl_step_header(&own->chain, latest) : NULL;
    if (!head || head->step < history->published.step || head->digest == history->published.digest)
        return pl_had_access(&own->chain, error);
    const bool is_own = head->digest == pl_weights_digest(own->next) ||
                        (history->attempted.is_set && head->digest == history->attempted.digest);
    if (!is_own)
        return pl_fail(
            error, PULSE_ERROR_CONFLICT,
            "another publisher has written step %" PRIu64
            " to %s since this one wrote step %" PRIu64
            "; give each run a chain of its own, or take this one over with a new publisher",
            head->step, pl_brief(own->chain.directory), history->published.step);
    history->published = (step_mark){true, head->step, head->digest};
    return true;
}

static bool commit_drafts(publication *own, pulse_sync_report *report, pl_error *error) {
    const pl_location *at = &own->chain.location;
    pl_entry_kind first = has_draft(own, PL_PATCH_FILE) ? PL_PATCH_FILE : PL_ANCHOR_FILE;
    pl_error cause = {0};
    chain_history *history = own->history;
    history->attempted = mark_of(own);
    if (pl_claim_step(at, own->step, &first, &cause) && !has_draft(own, first))
        meet_claim(own, &first, &cause);
    if (has_draft(own, PL_PATCH_FILE) && has_draft(own, PL_ANCHOR_FILE) &&
        own->drafts[PL_PATCH_FILE].header.digest != own->drafts[PL_ANCHOR_FILE].header.digest)
        pl_fail(&cause, PULSE_ERROR_ARGUMENT, "the weights changed while they were published");
    if (cause.status == PULSE_OK &&
        pl_name_drafts(at, own->drafts, first, own->next, report, &cause)) {
        history->published = history->attempted;
        return true;
    }
    own->lost_race = cause.status == PULSE_ERROR_CONFLICT;
    return own->lost_race ? conflict(own, "was taken by another publisher", error)
                          : pl_fail(error, cause.status, "%s", cause.text);
}

static bool is_repeat(publication *own, pulse_sync_report *report, pl_error *error) {
    pl_chain_step *step = pl_chain_find(&own->chain, own->step, &(pl_error){0});
    if (!step)
        return conflict(own, "is older than the latest", error);
    pulse_patch *stored = pl_step_open(&own->chain, step);
    if (!stored)
        return pl_had_access(&own->chain, error) &&
               conflict(own, "is there already, but damaged", error);
    bool same = pl_take_digests(own->sync, own->next, error) &&
                (pl_holds(own->next, &stored->result) ||
                 conflict(own, "is there already, with other contents", error));
    pulse_patch_destroy(stored);
    if (same)
        report->step = own->step;
    /* A trainer that has resumed may repeat old steps, and the later ones are then no rival's. */
    if (same && step == &own->chain.steps[own->chain.count - 1])
        own->history->published = mark_of(own);
    return same;
}

/* If the step is left open, it will be at least `least`. */
static bool publish_listed(publication *own, pl_checkpoint *base, uint64_t least,
                           uint64_t anchor_every, pulse_sync_report *report, pl_error *error) {
    pl_chain_step *latest = pl_chain_find(&own->chain, PULSE_ANY_STEP, &(pl_error){0});
    if (own->step == PULSE_ANY_STEP)
        own->step = PL_MAX(latest ? latest->number + 1 : 0, least);
    if (own->step == PULSE_ANY_STEP)
        return pl_fail(error, PULSE_ERROR_CONFLICT, "the chain has used up its step numbers");
    if (latest && own->step <= latest->number)
        return is_repeat(own, report, error);
    own->is_new = true;
    return write_patch(own, base, error) && pl_had_access(&own->chain, error) &&
           (!anchor_is_due(own, anchor_every) ||
            write_entry(own, PL_ANCHOR_FILE, NULL, 0, error)) &&
           pl_had_access(&own->chain, error) && check_no_rival(own, latest, error) &&
           commit_drafts(own, report, error);
}

/* Without a lock, others may have published this step, gone on and pruned it, all while its files
 * were uploaded. Those files are then the chain's first, and the next step does not follow them. */
static bool was_overtaken(publication *own) {
    pl_chain *chain = &own->chain;
    if (!chain->location.is_remote || chain->count < 2 || chain->steps->number != own->step ||
        !own->is_new)
        return false;
    const pl_header *next = pl_entry_header(chain, &chain->steps[1].entries[PL_PATCH_FILE]);
    return next && next->base_step >= own->step &&
           next->base_digest != pl_weights_digest(own->next);
}

/* Prunes, and rewrites the file of recent entries. The step stands even if those fail, unless it
 * was overtaken. */
static bool tidy_up(publication *own, uint64_t keep, pl_error *error) {
    pl_chain *chain = &own->chain;
    const char *directory = chain->directory;
    pl_chain_free(chain);
    pl_error cause = {0};
    const bool is_listed = pl_chain_list_near(chain, directory, keep ? PL_LIST_ALL : PL_LIST_RECENT,
                                              own->step, &cause);
    if (is_listed && was_overtaken(own)) {
        for (pl_entry_kind kind = 0; kind < PL_ENTRY_KINDS; kind++)
            chain->location.ops->remove(&chain->location, pl_entry_name(own->step, kind).text,
                                        &(pl_error){0});
        return conflict(own, "is older than the latest", error);
    }
    own->stands = true;
    const bool is_pruned = !is_listed || !keep || pl_prune_listed(chain, keep, &cause);
    if (is_listed)
        pl_write_recent(chain, &cause);
    return cause.status == PULSE_OK ||
           pl_fail(error, cause.status, "step %" PRIu64 " is published, but %s: %s", own->step,
                   is_pruned ? "workers that read .recent will not see it" : "pruning failed",
                   cause.text);
}

static void close_publication(publication *own, pl_store *written) {
    pl_atomic_file *file =
        &own->drafts[has_draft(own, PL_PATCH_FILE) ? PL_PATCH_FILE : PL_ANCHOR_FILE].file;
    if (own->stands && written) {
        *written = file->store;
        file->store = (pl_store){0};
    }
    pl_atomic_file_close(&own->drafts[PL_PATCH_FILE].file);
    pl_atomic_file_close(&own->drafts[PL_ANCHOR_FILE].file);
    pl_chain_free(&own->chain);
}

/* Pruning first may free the disk space that the step needs. If it fails, so will the pruning
 * after the step, which reports that. */
static void make_room(const pl_location *at, uint64_t keep) {
    pl_chain chain = {0};
    if (keep && !at->is_remote && pl_chain_list(&chain, at->path, &(pl_error){0}))
        pl_prune_listed(&chain, keep, &(pl_error){0});
    pl_chain_free(&chain);
}

/* Mounted buckets are FUSE file systems, and most can neither rewrite a header nor rename. */
static const char *advice_for(const pl_location *at, pulse_status status) {
    struct statfs system;
    bool is_fuse = status == PULSE_ERROR_IO && !at->is_remote && statfs(at->path, &system) == 0 &&
                   system.f_type == FUSE_TYPE;
    return is_fuse ? "; if this is a mounted bucket, publish to its URL instead" : "";
}

/* Returns NULL on failure. */
static chain_history *history_of(pulse_sync *sync, const char *directory, pl_error *error) {
    const chain_history added = {XXH3_64bits(directory, strlen(directory))};
    pl_store *all = &sync->histories;
    const size_t count = all->size / sizeof added;
    for (size_t i = 0; i < count; i++)
        if (((chain_history *)all->data)[i].name_hash == added.name_hash)
            return (chain_history *)all->data + i;
    return pl_store_append(all, &added, sizeof added, error) ? (chain_history *)all->data + count
                                                             : NULL;
}

/* A run starts its run.json like this, and a user's own file of that name is no reason to refuse.
 */
static bool check_not_a_run(const pl_location *at, pl_error *error) {
    static const char START[] = "{\"check\":\"";
    uint8_t start[sizeof START - 1];
    pl_store file = {0};
    const bool is_run = at->ops->open(at, "run.json", sizeof start, &file, &(pl_error){0}) &&
                        file.size > sizeof start &&
                        pl_store_read_now(&file, 0, sizeof start, start, &(pl_error){0}) &&
                        memcmp(start, START, sizeof start) == 0;
    pl_store_close(&file);
    return !is_run ||
           pl_fail(error, PULSE_ERROR_ARGUMENT,
                   "%s holds a run, and a chain needs a place of its own", pl_brief(at->path));
}

bool pl_publish(pulse_sync *sync, const char *directory, pl_checkpoint *base, pl_checkpoint *next,
                uint64_t step, const pulse_chain_config *config, pulse_sync_report *report,
                pl_store *written, pl_error *error) {
    pl_location at;
    int lock;
    if (!pl_locate(directory, &at, error) || !pl_check_writes(&at, error))
        return false;
    if (config->anchor_every == 0)
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "anchor_every must be at least 1");
    chain_history *history = history_of(sync, directory, error);
    if (!history || (!at.is_remote && !pl_make_folder(directory, error)) ||
        !pl_lock_chain(&at, sync, &lock, error))
        return false;
    make_room(&at, config->keep);
    pl_error cause;
    publication own = {0};
    int races = 0;
    do {
        uint64_t least = own.lost_race ? own.step + 1 : 0;
        own = (publication){.sync = sync, .history = history, .next = next, .step = step};
        cause = (pl_error){0};
        if (pl_chain_list_near(&own.chain, directory, PL_LIST_RECENT, step, &cause) &&
            (own.chain.count > 0 || check_not_a_run(&at, &cause)) &&
            publish_listed(&own, base, least, config->anchor_every, report, &cause))
            tidy_up(&own, config->keep, &cause);
        close_publication(&own, written);
    } while (own.lost_race && step == PULSE_ANY_STEP && ++races < RACES);
    pl_unlock_chain(lock);
    if (!own.stands)
        *report = (pulse_sync_report)PULSE_SYNC_REPORT_INIT;
    return cause.status == PULSE_OK ||
           pl_fail(error, cause.status, "%s%s", cause.text, advice_for(&at, cause.status));
}
