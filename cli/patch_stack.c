#include "patch_stack.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "copy_parts.h"
#include "messages.h"

/* Flattening writes the whole model, so a larger model may have more memory for its patches. */
enum {
    LEAST_BUDGET = 32 << 20,
    BUDGET_SHARE = 64,     /* Patches may take one part in this many of the model's bytes. */
    PATCH_COST = 512 << 10 /* Each open patch is charged this much on top of its index. */
};

patch_stack start_patch_stack(const pl_checkpoint *bottom) {
    return (patch_stack){.top = bottom, .layout = bottom};
}

static size_t patch_count(const patch_stack *self) {
    return self->patches.size / sizeof(pulse_patch *);
}

static pulse_patch *patch_at(const patch_stack *self, size_t level) {
    return ((pulse_patch **)self->patches.data)[level];
}

/* Destroys a patch. If it describes the top or the layout, it only closes its file, and stores the
 * patch in `kept`. */
static void close_patch(const patch_stack *self, pulse_patch *patch, pulse_patch *kept[2]) {
    if (patch && (&patch->result == self->top || &patch->result == self->layout)) {
        pl_store_close(&patch->store);
        kept[&patch->result != self->top] = patch;
    } else {
        pulse_patch_destroy(patch);
    }
}

static void close_patches(patch_stack *self) {
    pulse_patch *kept[2] = {0};
    for (size_t level = 0; level < patch_count(self); level++)
        close_patch(self, patch_at(self, level), kept);
    close_patch(self, self->flat[0], kept);
    close_patch(self, self->flat[1], kept);
    memcpy(self->flat, kept, sizeof kept);
    self->flattened += patch_count(self);
    self->patches.size = self->cost = 0;
}

void free_patch_stack(patch_stack *self) {
    self->top = self->layout = NULL;
    close_patches(self);
    pl_store_close(&self->patches);
    free_keys(&self->removed);
    pl_store_close(&self->scratch);
    close_source(&self->result);
    pulse_patch_destroy(self->side_files);
}

static bool check_fit(const pulse_patch *patch, const pl_checkpoint *base, pl_error *error) {
    if (!pl_check_base(patch, base, error))
        return false;
    if (pl_weights_digest(base) == patch->header.base_digest)
        return true;
    if (pl_holds(base, &patch->result))
        return pl_repeated(patch, error);
    return pl_fail(error, PULSE_ERROR_WRONG_BASE,
                   "wrong base: its tensors are not those of step %" PRIu64
                   ", which the patch was made from",
                   patch->header.base_step);
}

bool push_patch(patch_stack *self, pulse_patch *patch, pl_error *error) {
    if (!pl_store_append(&self->patches, &patch, sizeof(pulse_patch *), error)) {
        pulse_patch_destroy(patch);
        return false;
    }
    const pl_checkpoint *base = self->top ? self->top : &(pl_checkpoint){0};
    if (!(patch->header.flags & PL_IS_ANCHOR) && !check_fit(patch, base, error))
        return false;
    for (size_t i = 0; i < patch->result.count; i++)
        patch->result.parts[i].base = pl_find_match(base, &patch->result.parts[i]);
    for (size_t i = 0; i < patch->removal_count; i++)
        if (patch->removals[i].is_file &&
            !add_key(&self->removed, text_key(patch->removals[i].name), error))
            return false;
    if (patch->removal_count > 0)
        sort_keys(&self->removed);
    self->last = patch;
    self->top = &patch->result;
    self->layout = patch->result.file_count > 0 ? self->top : self->layout;
    return true;
}

/* Estimates the memory that an open patch takes. */
static uint64_t cost_of(const pulse_patch *patch) {
    const pl_checkpoint *result = &patch->result;
    uint64_t cost = PATCH_COST + patch->record_count * sizeof(pl_record);
    for (size_t i = 0; i < result->count; i++)
        cost += sizeof(pl_part) + 64 + strlen(result->parts[i].name);
    for (size_t i = 0; i < result->file_count; i++)
        cost += sizeof(pl_file) + strlen(result->files[i].path);
    for (size_t i = 0; i < patch->removal_count; i++)
        cost += 2 * sizeof(pl_removal) + strlen(patch->removals[i].name);
    return cost;
}

static bool is_full(const patch_stack *self) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < self->top->count; i++)
        bytes += pl_part_bytes(&self->top->parts[i]);
    struct rlimit files;
    return self->cost > PL_MAX(LEAST_BUDGET, bytes / BUDGET_SHARE) ||
           (getrlimit(RLIMIT_NOFILE, &files) == 0 && patch_count(self) >= files.rlim_cur / 4);
}

/* Lists what the result can still need: the top's parts, and the layout's headers and side files.
 */
static size_t list_live_parts(const patch_stack *self, pl_part **live) {
    size_t count = 0;
    for (size_t i = 0; i < self->top->count; i++)
        live[count++] = &self->top->parts[i];
    const pl_checkpoint *layout = self->layout;
    for (size_t i = 0; layout && layout != self->top && i < layout->count; i++) {
        pl_part *part = &layout->parts[i];
        if (part->dtype == PL_NO_TENSOR && (part->patch || part->file == &self->scratch))
            live[count++] = part;
    }
    return count;
}

/* Writes the result so far to a temporary file, and closes the patches. On failure, the patch stack
 * is as it was. */
static bool flatten(pulse_sync *sync, patch_stack *self, pl_error *error) {
    size_t most = self->top->count + (self->layout ? self->layout->count : 0) + 1;
    pl_part **live = calloc(most, sizeof(pl_part *));
    pl_pair *pairs = calloc(most, sizeof *pairs);
    pl_store scratch = {0};
    bool done = live && pairs;
    size_t count = done ? list_live_parts(self, live) : 0;
    for (uint64_t i = 0, offset = 0; i < count; offset += pl_part_bytes(live[i++]))
        pairs[i] = (pl_pair){.part = live[i], .out = &scratch, .offset = offset};
    done = (done || pl_no_memory(error)) && pl_store_open_temporary(&scratch, error) &&
           copy_pairs(sync, pairs, count, error);
    for (size_t i = 0; done && i < count; i++) {
        live[i]->patch = NULL;
        live[i]->file = &self->scratch;
        live[i]->offset = pairs[i].offset;
    }
    pl_store_close(done ? &self->scratch : &scratch);
    if (done) {
        self->scratch = scratch;
        close_patches(self);
    }
    free(live);
    free(pairs);
    return done;
}

/* Flattens the stack once its patches take too much memory or too many open files. If no temporary
 * file can be written, it warns and goes on with more memory. */
static bool flatten_if_full(pulse_sync *sync, patch_stack *self, pl_chain *chain, pl_route route,
                            pl_error *error) {
    pl_error cause = {0};
    if (patch_count(self) < 2 || self->cannot_flatten || !is_full(self) ||
        flatten(sync, self, &cause))
        return true;
    pl_error unexplained = {0};
    mark_bad_entries(self, chain, route, &cause, &unexplained);
    self->cannot_flatten = unexplained.status == PULSE_ERROR_IO;
    if (self->cannot_flatten)
        print_error("%s; going on with more memory instead (TMPDIR says where temporary files go)",
                    cause.text);
    else if (unexplained.status != PULSE_OK)
        pl_fail(error, cause.status, "%s", cause.text);
    return self->cannot_flatten;
}

bool push_route(pulse_sync *sync, patch_stack *self, pl_chain *chain, pl_route route,
                pl_error *error) {
    for (size_t i = 0; i < route.count; i++) {
        if (!flatten_if_full(sync, self, chain, route, error))
            return false;
        pl_error cause = {0};
        pulse_patch *patch = pl_entry_open(chain, route.entries[i]);
        if (!patch)
            return false;
        self->cost += cost_of(patch);
        if (push_patch(self, patch, &cause))
            continue;
        if (cause.status == PULSE_ERROR_MEMORY)
            return pl_no_memory(error);
        pl_mark_bad(chain, route.entries[i], &cause);
        return false;
    }
    return true;
}

bool mark_bad_entries(const patch_stack *self, pl_chain *chain, pl_route route,
                      const pl_error *cause, pl_error *error) {
    bool marked = false;
    for (size_t level = 0; level < patch_count(self); level++) {
        if (patch_at(self, level)->at_fault) {
            pl_mark_bad(chain, route.entries[self->flattened + level], cause);
            marked = true;
        }
    }
    return !marked && pl_fail(error, cause->status, "%s", cause->text);
}
