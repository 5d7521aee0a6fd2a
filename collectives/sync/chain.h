/* Reads a chain: chain_list.c finds its steps, chain.c opens them, and route.c plans routes through
 * them. A chain is a folder of steps, each with a patch from an earlier step, an anchor, or both.
 * Those files never change, and each one's header names its base and its result, so there is no
 * manifest that must be right. */
#ifndef PL_CHAIN_H
#define PL_CHAIN_H

#include "sync/location.h"
#include "sync/patch.h"

typedef enum pl_entry_kind {
    PL_PATCH_FILE,
    PL_ANCHOR_FILE,
    PL_ENTRY_KINDS
} pl_entry_kind;

typedef struct pl_entry {
    enum {
        PL_ABSENT,
        PL_UNREAD,
        PL_HEADER_READ,
        PL_BAD
    } state;
    pl_entry_kind kind;
    uint64_t step;
    pl_header header;
} pl_entry;

typedef struct pl_chain_step {
    uint64_t number;
    pl_entry entries[PL_ENTRY_KINDS];
} pl_chain_step;

typedef struct pl_file_name {
    char text[48];
} pl_file_name;

/* A file that belongs to a step, and is not an entry. claim.h and notes.h explain them. */
typedef struct pl_extra_file {
    uint64_t step;
    pl_file_name name;
} pl_extra_file;

typedef struct pl_chain {
    const char *directory; /* or a URL */
    pl_location location;
    pl_chain_step *steps; /* in ascending order */
    size_t count;
    pl_store extras;     /* an array of pl_extra_file */
    bool has_side_files; /* the listing had PL_SIDE_FILES */
    bool is_partial;     /* earlier steps may be missing from `steps` */
    pl_error fault;      /* why the first bad entry or missing step was unusable */
    bool lost_access;    /* `fault` says nothing about a file; see pl_had_access */
} pl_chain;

/* How much of an object store is listed. A directory is always listed whole. */
typedef enum pl_listing {
    PL_LIST_ALL,
    PL_LIST_RECENT, /* the steps from the first in the file of recent entries on */
    PL_LIST_LATEST  /* the same steps, though most are taken from that file, and may be gone */
} pl_listing;

/* These two list the steps without opening their files. A missing directory has no steps. All steps
 * are listed if `step` is older than the recent ones. Free the chain whether or not they succeed.
 */
bool pl_chain_list(pl_chain *chain, const char *directory, pl_error *error);
bool pl_chain_list_near(pl_chain *chain, const char *directory, pl_listing extent, uint64_t step,
                        pl_error *error);
/* Rewrites the file of recent entries. */
bool pl_write_recent(pl_chain *chain, pl_error *error);
void pl_chain_free(pl_chain *chain);

/* True for a store that cannot list, such as a web server. */
static inline bool pl_is_unlisted(const pl_chain *chain) {
    return chain->location.is_remote && !chain->location.store.list;
}

/* Finds a step, or the latest for PULSE_ANY_STEP. Returns NULL, with PULSE_ERROR_NOT_FOUND, if
 * there is none. */
pl_chain_step *pl_chain_find(const pl_chain *chain, uint64_t step, pl_error *error);

/* Compares two pl_chain_steps. */
int pl_by_step_number(const void *left, const void *right);

pl_file_name pl_entry_name(uint64_t step, pl_entry_kind kind);
pl_file_name pl_claim_name(uint64_t step);
pl_file_name pl_body_name(const pl_header *header);
pl_file_name pl_note_name(uint64_t step);
/* It sorts after the steps' names, so that a listing of the recent ones has it too. */
#define PL_SIDE_FILES "side-files"

/* These two return NULL for an entry that is absent or unreadable, and mark an unreadable one as
 * bad. */
const pl_header *pl_entry_header(pl_chain *chain, pl_entry *entry);
pulse_patch *pl_entry_open(pl_chain *chain, pl_entry *entry);
/* These two read the step's patch, or its anchor if the patch is absent or bad. */
const pl_header *pl_step_header(pl_chain *chain, pl_chain_step *step);
pulse_patch *pl_step_open(pl_chain *chain, pl_chain_step *step);

/* True if the entry's file has been removed since the listing, for example by pruning. */
bool pl_entry_is_gone(const pl_chain *chain, const pl_entry *entry);
/* Hashes the listed file names, so that a caller can tell whether the directory has changed. */
uint64_t pl_listing_mark(const pl_chain *chain);

void pl_mark_bad(pl_chain *chain, pl_entry *entry, const pl_error *cause);
/* Fails if an entry was found bad for lack of memory, or because its object store did not answer.
 * Neither proves anything about the file. */
bool pl_had_access(const pl_chain *chain, pl_error *error);

/* Returns the step that a patch starts from, or NULL if that is missing or has other weights than
 * the patch's base. */
pl_chain_step *pl_step_before(pl_chain *chain, const pl_header *patch);

/* True if `own` holds that step's contents. `own` must have its digests. */
bool pl_is_at(pl_chain *chain, pl_chain_step *step, const pl_checkpoint *own);

/* Entries in the order to apply them. */
typedef struct pl_route {
    pl_entry **entries; /* from malloc */
    size_t count;
} pl_route;

/* Plans the route with the fewest bytes from `own` to `goal`. `own` must have its digests, or be
 * NULL to start from an anchor. If there is no route, the error says why. */
bool pl_plan_route(pl_chain *chain, pl_chain_step *goal, const pl_checkpoint *own, pl_route *route,
                   pl_error *error);

/* Applies a route's entries. If an entry is bad, the handler marks it and returns false with no
 * error set, and is then called with another route. */
typedef bool (*pl_route_handler)(void *context, pl_chain *chain, pl_chain_step *goal,
                                 pl_route route, pl_error *error);

/* Plans routes and passes them to `take_route`, until the step is reached or no route is left. Each
 * plan starts from what `own` holds at that time. */
bool pl_follow(const char *directory, uint64_t step, const pl_checkpoint *own,
               pl_route_handler take_route, void *context, pl_error *error);

/* Adds an entry to a report. */
void pl_count_entry(pulse_sync_report *report, const pl_header *header);

#endif
