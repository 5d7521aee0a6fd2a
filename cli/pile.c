#include "pile.h"

#include <inttypes.h>

#include "safetensors.h"

pile start_pile(const pl_checkpoint *bottom) {
    return (pile){.top = bottom, .layout = bottom};
}

static size_t height(const pile *self) {
    return self->patches.size / sizeof(pulse_patch *);
}

static pulse_patch *patch_at(const pile *self, size_t level) {
    return ((pulse_patch **)self->patches.data)[level];
}

void free_pile(pile *self) {
    for (size_t level = 0; level < height(self); level++)
        pulse_patch_destroy(patch_at(self, level));
    pl_store_close(&self->patches);
    close_source(&self->result);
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

bool pile_on(pile *self, pulse_patch *patch, pl_error *error) {
    if (!pl_store_append(&self->patches, &patch, sizeof(pulse_patch *), error)) {
        pulse_patch_destroy(patch);
        return false;
    }
    const pl_checkpoint *base = self->top ? self->top : &(pl_checkpoint){0};
    if (!(patch->header.flags & PL_IS_ANCHOR) && !check_fit(patch, base, error))
        return false;
    for (size_t i = 0; i < patch->result.count; i++)
        patch->result.parts[i].base = pl_find_match(base, &patch->result.parts[i]);
    self->top = &patch->result;
    self->layout = patch->result.file_count > 0 ? self->top : self->layout;
    return true;
}

bool pile_route(pile *self, pl_chain *chain, pl_route route, pl_error *error) {
    for (size_t i = 0; i < route.count; i++) {
        pl_error cause = {0};
        pulse_patch *patch = pl_entry_open(chain, route.entries[i]);
        if (!patch)
            return false;
        if (pile_on(self, patch, &cause))
            continue;
        if (cause.status == PULSE_ERROR_MEMORY)
            return pl_no_memory(error);
        pl_condemn(chain, route.entries[i], &cause);
        return false;
    }
    return true;
}

bool blame_route(const pile *self, pl_chain *chain, pl_route route, const pl_error *cause,
                 pl_error *error) {
    bool blamed = false;
    for (size_t level = 0; level < height(self); level++) {
        if (patch_at(self, level)->at_fault) {
            pl_condemn(chain, route.entries[level], cause);
            blamed = true;
        }
    }
    return !blamed && pl_fail(error, cause->status, "%s", cause->text);
}

static bool layout_fits(const pl_checkpoint *layout, const pl_checkpoint *weights) {
    if (!layout || pl_tensor_count(layout) != pl_tensor_count(weights))
        return false;
    for (size_t i = 0; i < weights->count; i++) {
        const pl_part *place = pl_find_match(layout, &weights->parts[i]);
        if (!place || !pl_has_shape_of(place, &weights->parts[i]))
            return false;
    }
    return true;
}

static bool copy_layout(pile *self, pl_error *error) {
    const pl_checkpoint *layout = self->layout;
    const pl_part *part = layout->parts;
    for (const pl_file *file = layout->files; file < layout->files + layout->file_count; file++) {
        if (!add_file(&self->result, file->path, file->flags, error))
            return false;
        for (const pl_part *end = part + file->parts; part < end; part++)
            if (!add_part(&self->result,
                          part->dtype == PL_NO_TENSOR ? *part : *pl_find_match(self->top, part),
                          error))
                return false;
    }
    return true;
}

bool lay_out_pile(pile *self, const char *target, pl_error *error) {
    source *result = &self->result;
    if (layout_fits(self->layout, self->top))
        return copy_layout(self, error) && finish_source(result, error);
    bool in_folder = is_folder(target);
    return (!in_folder || add_side_files(result, target, error)) &&
           add_file(result, in_folder ? "model.safetensors" : "", 0, error) &&
           lay_out_safetensors(result, self->top, error) && finish_source(result, error);
}
