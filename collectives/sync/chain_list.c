/* Finds a chain's steps. An object store lists a thousand names a request and a web server none, so
 * publishers also keep the headers of the latest entries in one file. The functions are declared in
 * chain.h. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "sync/chain.h"

static const char RECENT[] = ".recent";

enum {
    RECENT_STEPS = 128, /* and more, back to the latest anchor */
    USUAL_RECENT_BYTES = 1 << 20,
    MOST_RECENT_BYTES = 1 << 27
};

static pl_file_name name_with(uint64_t step, const char *suffix) {
    pl_file_name name;
    snprintf(name.text, sizeof name.text, "%012" PRIu64 "%s", step, suffix);
    return name;
}

pl_file_name pl_entry_name(uint64_t step, pl_entry_kind kind) {
    return name_with(step, kind == PL_PATCH_FILE ? ".patch" : ".anchor");
}

pl_file_name pl_claim_name(uint64_t step) {
    return name_with(step, ".claim");
}

pl_file_name pl_note_name(uint64_t step) {
    return name_with(step, ".note");
}

pl_file_name pl_body_name(const pl_header *header) {
    char suffix[32];
    snprintf(suffix, sizeof suffix, ".body-%016" PRIx64, header->check);
    return name_with(header->step, suffix);
}

typedef struct listing {
    pl_store steps; /* a pl_chain_step for each file */
    pl_chain *chain;
} listing;

static bool add_entry(listing *found, uint64_t number, pl_entry_kind kind, pl_error *error) {
    pl_chain_step step = {number};
    step.entries[kind] = (pl_entry){PL_UNREAD, kind, number};
    return pl_store_append(&found->steps, &step, sizeof step, error);
}

/* Ignores any file that is not named like one of a chain's. */
static bool add_file(void *context, const char *file, pl_error *error) {
    listing *found = context;
    uint64_t number = strtoull(file, NULL, 10);
    for (pl_entry_kind kind = 0; kind < PL_ENTRY_KINDS && number != PULSE_ANY_STEP; kind++)
        if (strcmp(pl_entry_name(number, kind).text, file) == 0)
            return add_entry(found, number, kind, error);
    found->chain->has_side_files |= strcmp(file, PL_SIDE_FILES) == 0;
    const char *dash = strrchr(file, '-');
    const pl_extra_file extra = {
        number,
        dash ? pl_body_name(&(pl_header){.step = number, .check = strtoull(dash + 1, NULL, 16)})
        : strstr(file, ".note") ? pl_note_name(number)
                                : pl_claim_name(number)};
    return strcmp(extra.name.text, file) != 0 ||
           pl_store_append(&found->chain->extras, &extra, sizeof extra, error);
}

int pl_by_step_number(const void *left, const void *right) {
    uint64_t a = ((const pl_chain_step *)left)->number;
    uint64_t b = ((const pl_chain_step *)right)->number;
    return (a > b) - (a < b);
}

static void merge_steps(pl_chain *chain, const listing *found) {
    size_t files = found->steps.size / sizeof *chain->steps;
    chain->steps = (pl_chain_step *)found->steps.data;
    if (files > 0)
        qsort(chain->steps, files, sizeof *chain->steps, pl_by_step_number);
    for (size_t i = 0; i < files; i++) {
        const pl_chain_step step = chain->steps[i];
        pl_entry_kind kind = step.entries[PL_PATCH_FILE].state ? PL_PATCH_FILE : PL_ANCHOR_FILE;
        if (chain->count > 0 && chain->steps[chain->count - 1].number == step.number)
            chain->steps[chain->count - 1].entries[kind] = step.entries[kind];
        else
            chain->steps[chain->count++] = step;
    }
}

static pl_entry_kind kind_of(const pl_header *header) {
    return header->flags & PL_IS_ANCHOR ? PL_ANCHOR_FILE : PL_PATCH_FILE;
}

/* The headers in the file of recent entries, in ascending order. */
typedef struct recent_entries {
    pl_header *headers;
    size_t count;
} recent_entries;

static bool check_recent(const pl_store *file, const pl_header *headers, pl_error *error) {
    for (size_t i = 0; i < file->size / sizeof *headers; i++) {
        pl_header header;
        pl_error cause = {0};
        const pl_store bytes = {.data = (uint8_t *)&headers[i], .size = sizeof header};
        if (!pl_parse_header(&bytes, &header, &cause) && cause.status == PULSE_ERROR_MISMATCH)
            return pl_fail(error, cause.status, "%s", cause.text);
        if (cause.status != PULSE_OK || header.step == PULSE_ANY_STEP ||
            (i > 0 && header.step < headers[i - 1].step) ||
            (kind_of(&header) == PL_PATCH_FILE && header.base_step >= header.step))
            return pl_damaged(file, "an entry", error);
    }
    return true;
}

/* Where there is a listing to fall back on, a file that is missing or unusable has no entries. */
static bool read_recent(const pl_location *at, recent_entries *recent, pl_error *error) {
    pl_store file;
    pl_error cause = {0};
    if (at->ops->open(at, RECENT, USUAL_RECENT_BYTES, &file, &cause)) {
        if (file.size > MOST_RECENT_BYTES)
            pl_fail(&cause, PULSE_ERROR_CORRUPT, "%s is too large", pl_brief(file.path));
        else if (!(recent->headers = malloc(file.size + 1)))
            pl_no_memory(&cause);
        else if (pl_store_read_now(&file, 0, file.size, (uint8_t *)recent->headers, &cause) &&
                 check_recent(&file, recent->headers, &cause))
            recent->count = file.size / sizeof(pl_header);
        pl_store_close(&file);
    }
    bool is_unusable = cause.status == PULSE_ERROR_CORRUPT || cause.status == PULSE_ERROR_MISMATCH;
    return cause.status == PULSE_OK || cause.status == PULSE_ERROR_NOT_FOUND ||
           (is_unusable && at->store.list) || pl_fail(error, cause.status, "%s", cause.text);
}

/* Takes the first `trusted` recent entries on trust, and lists the files from step `from` on. */
static bool find_steps(pl_chain *chain, recent_entries recent, size_t trusted, uint64_t from,
                       pl_error *error) {
    const pl_location *at = &chain->location;
    listing found = {.chain = chain};
    bool done = true;
    for (size_t i = 0; done && i < trusted; i++)
        done = add_entry(&found, recent.headers[i].step, kind_of(&recent.headers[i]), error);
    if (done && (!at->is_remote || at->store.list))
        done = at->ops->list(at, from ? name_with(from, "").text : "", add_file, &found, error);
    merge_steps(chain, &found);
    return done;
}

static pl_entry *entry_for(const pl_chain *chain, const pl_header *header) {
    pl_chain_step *step = pl_chain_find(chain, header->step, &(pl_error){0});
    pl_entry *entry = step ? &step->entries[kind_of(header)] : NULL;
    return entry && entry->state != PL_ABSENT ? entry : NULL;
}

/* Gives the entries their recent headers, and returns true, unless the last of those shows that the
 * file is left over from another chain. */
static bool adopt_headers(pl_chain *chain, recent_entries recent) {
    const pl_header *last = &recent.headers[recent.count - 1];
    pl_entry *entry = entry_for(chain, last);
    const pl_header *stored = entry ? pl_entry_header(chain, entry) : NULL;
    if (!stored || stored->check != last->check)
        return false;
    for (const pl_header *header = recent.headers; header < last; header++)
        if ((entry = entry_for(chain, header)))
            *entry = (pl_entry){PL_HEADER_READ, entry->kind, entry->step, *header};
    return true;
}

static void forget_steps(pl_chain *chain) {
    free(chain->steps);
    pl_store_close(&chain->extras);
    *chain = (pl_chain){chain->directory, chain->location};
}

static bool list_remote(pl_chain *chain, recent_entries recent, pl_listing extent, uint64_t step,
                        pl_error *error) {
    if (recent.count == 0)
        return find_steps(chain, recent, 0, 0, error);
    const uint64_t first = recent.headers->step;
    const uint64_t last = recent.headers[recent.count - 1].step;
    const bool can_list = chain->location.store.list != NULL;
    /* From 10^12 on, names have more digits, and no longer sort as their numbers do. */
    if (step < first || last >= UINT64_C(100000000000))
        extent = PL_LIST_ALL;
    size_t trusted = can_list && extent != PL_LIST_LATEST ? 0 : recent.count;
    while (can_list && trusted > 0 && recent.headers[trusted - 1].step == last)
        trusted--;
    uint64_t from = extent == PL_LIST_ALL ? 0 : extent == PL_LIST_RECENT ? first : last;
    if (!find_steps(chain, recent, trusted, from, error))
        return false;
    chain->is_partial = can_list && from > 0;
    if (adopt_headers(chain, recent) || !chain->is_partial)
        return pl_had_access(chain, error);
    if (!pl_had_access(chain, error))
        return false;
    forget_steps(chain);
    return find_steps(chain, recent, 0, 0, error);
}

bool pl_chain_list_near(pl_chain *chain, const char *directory, pl_listing extent, uint64_t step,
                        pl_error *error) {
    *chain = (pl_chain){.directory = directory};
    if (!pl_locate(directory, &chain->location, error))
        return false;
    recent_entries recent = {0};
    if (!chain->location.is_remote)
        return find_steps(chain, recent, 0, 0, error);
    bool done = read_recent(&chain->location, &recent, error) &&
                list_remote(chain, recent, extent, step, error);
    free(recent.headers);
    return done;
}

bool pl_chain_list(pl_chain *chain, const char *directory, pl_error *error) {
    return pl_chain_list_near(chain, directory, PL_LIST_ALL, PULSE_ANY_STEP, error);
}

void pl_chain_free(pl_chain *chain) {
    forget_steps(chain);
    *chain = (pl_chain){0};
}

bool pl_write_recent(pl_chain *chain, pl_error *error) {
    size_t first = chain->count;
    for (bool has_anchor = false;
         first > 0 && (!has_anchor || chain->count - first < RECENT_STEPS);)
        has_anchor |= chain->steps[--first].entries[PL_ANCHOR_FILE].state != PL_ABSENT;
    pl_store bytes = {0};
    bool done = true;
    for (size_t i = first; done && i < chain->count; i++) {
        for (pl_entry_kind kind = 0; done && kind < PL_ENTRY_KINDS; kind++) {
            const pl_header *header = pl_entry_header(chain, &chain->steps[i].entries[kind]);
            done = !header || pl_store_append(&bytes, header, sizeof *header, error);
        }
    }
    done = done && pl_had_access(chain, error) &&
           (bytes.size == 0 || pl_create_from(&chain->location, RECENT,
                                              (pl_span){bytes.data, bytes.size}, false, error));
    pl_store_close(&bytes);
    return done;
}
