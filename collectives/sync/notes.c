#include "sync/notes.h"

#include <time.h>
#include <xxhash.h>

#include "sync/patch_write.h"

typedef struct stored_note {
    pl_note note;
    uint64_t check;
} stored_note;

bool pl_is_note(const pl_extra_file *file) {
    return strcmp(file->name.text, pl_note_name(file->step).text) == 0;
}

bool pl_read_note(const pl_chain *chain, uint64_t step, pl_note *note) {
    const pl_location *at = &chain->location;
    pl_store file;
    stored_note stored;
    if (!at->ops->open(at, pl_note_name(step).text, sizeof stored, &file, &(pl_error){0}))
        return false;
    const bool is_read =
        file.size == sizeof stored &&
        pl_store_read_now(&file, 0, sizeof stored, (uint8_t *)&stored, &(pl_error){0}) &&
        stored.check == XXH3_64bits(&stored.note, sizeof stored.note);
    pl_store_close(&file);
    if (is_read)
        *note = stored.note;
    return is_read;
}

static uint64_t training_step_before(const pl_chain *chain, uint64_t step) {
    const pl_extra_file *extras = (const pl_extra_file *)chain->extras.data;
    const pl_extra_file *last = NULL;
    for (size_t i = 0; i < chain->extras.size / sizeof *extras; i++)
        if (extras[i].step < step && (!last || extras[i].step > last->step) &&
            pl_is_note(&extras[i]))
            last = &extras[i];
    pl_note note;
    return last && pl_read_note(chain, last->step, &note) ? note.training_step : 0;
}

bool pl_write_note(const char *directory, uint64_t step, uint64_t training_step, uint64_t *earlier,
                   pl_error *error) {
    stored_note stored = {{training_step, (uint64_t)time(NULL)}};
    stored.check = XXH3_64bits(&stored.note, sizeof stored.note);
    pl_chain chain;
    const bool done = pl_chain_list_near(&chain, directory, PL_LIST_RECENT, step, error) &&
                      pl_check_writes(&chain.location, error) &&
                      pl_chain_find(&chain, step, error) &&
                      pl_create_from(&chain.location, pl_note_name(step).text,
                                     (pl_span){(uint8_t *)&stored, sizeof stored}, false, error);
    *earlier = done ? training_step_before(&chain, step) : 0;
    pl_chain_free(&chain);
    return done;
}

bool pl_write_side_files(pulse_sync *sync, const char *directory, pl_checkpoint *files,
                         pl_error *error) {
    pl_location at;
    if (!pl_locate(directory, &at, error) || !pl_check_writes(&at, error) ||
        (!at.is_remote && !pl_make_folder(directory, error)))
        return false;
    pulse_patch *anchor = pl_make_patch(sync, NULL, files, (pl_header){0}, error);
    const bool done =
        anchor && pl_create_from(&at, PL_SIDE_FILES,
                                 (pl_span){anchor->store.data, anchor->store.size}, false, error);
    pulse_patch_destroy(anchor);
    return done;
}

bool pl_open_side_files(const pl_chain *chain, pulse_patch **files, pl_error *error) {
    const pl_location *at = &chain->location;
    *files = NULL;
    if (!chain->has_side_files && !pl_is_unlisted(chain))
        return true;
    pl_store file;
    pl_error cause = {0};
    /* Some web servers answer for a missing file as for a forbidden one. */
    if (!at->ops->open(at, PL_SIDE_FILES, sizeof(pl_header), &file, &cause))
        return pl_is_unlisted(chain) || pl_fail(error, cause.status, "%s", cause.text);
    *files = pl_patch_from(file, error);
    return *files && ((*files)->header.flags & PL_IS_ANCHOR ||
                      pl_damaged(&(*files)->store, "its header", error));
}
