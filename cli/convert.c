/* Implements `pulseloco diff` and `pulseloco apply`. */
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "commands.h"
#include "export.h"
#include "folder_swap.h"
#include "messages.h"
#include "outgoing.h"
#include "output_layout.h"
#include "patch_stack.h"
#include "paths.h"
#include "progress.h"
#include "read_checkpoint.h"
#include "sync/atomic_file.h"
#include "sync/patch_write.h"

static bool is_same_file(const char *path, const pl_store *file) {
    struct stat named;
    struct stat open;
    return stat(path, &named) == 0 && fstat(file->descriptor, &open) == 0 &&
           named.st_dev == open.st_dev && named.st_ino == open.st_ino;
}

static bool check_not_input(const char *output, const pl_store *file, pl_error *error) {
    return !is_same_file(output, file) ||
           pl_fail(error, PULSE_ERROR_CONFLICT, "the output would replace %s, which is an input",
                   pl_brief(file->path));
}

static bool check_not_in_source(const char *output, const source *input, pl_error *error) {
    for (size_t i = 0; i < input->stores.size / sizeof(pl_store *); i++)
        if (!check_not_input(output, ((pl_store **)input->stores.data)[i], error))
            return false;
    return true;
}

static bool check_patch_path(const char *output, pl_error *error) {
    struct stat status;
    return stat(output, &status) != 0 || S_ISREG(status.st_mode) ||
           pl_fail(error, PULSE_ERROR_CONFLICT, "%s is not a regular file, as a patch must be",
                   pl_brief(output));
}

static void summarise(const request *asked, const pl_atomic_file *temporary) {
    pulse_patch *patch = pl_patch_open(temporary->store.path, &(pl_error){0});
    pulse_patch_info info = PULSE_PATCH_INFO_INIT;
    if (patch && pulse_patch_get_info(patch, &info) == PULSE_OK)
        print_info(asked,
                   "%s: %" PRIu64 " bytes for %" PRIu64 " changed of %" PRIu64 " weights (%.2f%%)",
                   asked->output, info.bytes, info.changed, info.elements,
                   info.elements ? 100 * (double)info.changed / (double)info.elements : 0);
    pulse_patch_destroy(patch);
}

bool run_diff(pulse_sync *sync, const request *asked, pl_error *error) {
    pl_header header = {.base_step = asked->base_step, .step = asked->step};
    if (header.base_step == PULSE_ANY_STEP)
        header.base_step = header.step == PULSE_ANY_STEP || header.step == 0 ? 0 : header.step - 1;
    if (header.step == PULSE_ANY_STEP)
        header.step = header.base_step + 1;
    source old;
    source new = {0};
    pl_atomic_file temporary = {0};
    bool done =
        open_source(&old, asked->paths[0], &(selection){asked->includes}, error) &&
        open_outgoing(&new, asked, error) && check_not_in_source(asked->output, &old, error) &&
        check_not_in_source(asked->output, &new, error) && check_patch_path(asked->output, error);
    readers allowed = {0};
    narrow_to_checkpoint(&allowed, &old.checkpoint, asked->paths[0]);
    narrow_to_checkpoint(&allowed, &new.checkpoint, asked->paths[1]);
    narrow_to_parents(&allowed, asked->paths[0], asked->output);
    narrow_to_parents(&allowed, asked->paths[1], asked->output);
    mode_t mode = 0;
    done = done && open_draft(&temporary, asked->output, false, &allowed, &mode, error);
    begin_phase("comparing", &new.checkpoint);
    done = done &&
           pl_diff(sync, &old.checkpoint, &new.checkpoint, &header, &temporary.store, error) &&
           finish_file(&temporary.store, mode, error) &&
           pl_atomic_file_commit(&temporary, true, error);
    if (done)
        summarise(asked, &temporary);
    pl_atomic_file_close(&temporary);
    close_source(&old);
    close_source(&new);
    return done;
}

bool run_apply(pulse_sync *sync, const request *asked, pl_error *error) {
    source base = {0};
    /* This error is held back, because one in the base is reported first. */
    pl_error unreadable = {0};
    pulse_patch *patch = pl_patch_open(asked->paths[1], &unreadable);
    bool done = finish_killed_swap(asked->output, error);
    bool is_in_place =
        lies_in(asked->paths[0], asked->output) && lies_in(asked->output, asked->paths[0]);
    /* A patch from memory has no files, so a new folder gets the base's side files. */
    bool copies_layout = patch && patch->result.file_count == 0 && !is_in_place;
    const selection wanted = {.patch = copies_layout ? NULL : patch, .takes_removed = true};
    done = done && open_source(&base, asked->paths[0], &wanted, error) &&
           (patch || pl_fail(error, unreadable.status, "%s", unreadable.text));
    begin_phase("checking", &base.checkpoint);
    if (!done || !patch || !check_not_input(asked->output, &patch->store, error) ||
        !pl_take_digests(sync, &base.checkpoint, error)) {
        pulse_patch_destroy(patch);
        close_source(&base);
        return false;
    }
    patch_stack stack = start_patch_stack(&base.checkpoint);
    destination out = {
        .path = asked->output, .stack = &stack, .base = &base.checkpoint, .force = asked->force};
    narrow_to_path(&out.readers, asked->paths[1]);
    narrow_to_parents(&out.readers, asked->paths[0], asked->output);
    narrow_to_parents(&out.readers, asked->paths[1], asked->output);
    /* In place, each file keeps the limits of its own mode. */
    if (!is_in_place)
        narrow_to_checkpoint(&out.readers, &base.checkpoint, asked->paths[0]);
    done = push_patch(&stack, patch, error) && lay_out_result(&stack, NULL, asked->output, error) &&
           write_output(sync, &out, error);
    if (done)
        print_info(asked, "%s: step %" PRIu64, asked->output, patch->header.step);
    free_patch_stack(&stack);
    close_source(&base);
    return done;
}
