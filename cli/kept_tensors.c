#include "kept_tensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "kernels/local_settings.h"
#include "saved_names.h"
#include "update/upkeep.h"

typedef enum fate {
    UNEXPLAINED,
    KEPT,
    REPLACED
} fate;

static bool refuse(const tensor_merge *self, const char *name, const char *clause,
                   pl_error *error) {
    return self->force ||
           pl_fail(error, PULSE_ERROR_CONFLICT,
                   "%s: tensor \"%.80s\" %s; write elsewhere, or add --force to lose it",
                   pl_brief(self->path), name, clause);
}

/* Returns a trained tensor that the old checkpoint has under none of its names, or NULL. */
static const char *find_absent(const tensor_merge *self) {
    for (size_t i = 0; i < self->manifest->tensor_count; i++) {
        const pl_declared *tensor = &self->manifest->tensors[i];
        size_t k = 0;
        while (saved_name(tensor, k, self->renamed) &&
               !find_tensor(self->old, saved_name(tensor, k, self->renamed)))
            k++;
        if (!saved_name(tensor, k, self->renamed))
            return saved_name(tensor, 0, self->renamed);
    }
    return NULL;
}

/* ---- Frozen weights -------------------------------------------------------------------------- */

static bool has_shape_in(const char *term, const pl_part *tensor) {
    const char *rest = strchr(term, '[');
    for (int i = 0; rest && i < tensor->ndim; i++) {
        char *end;
        const bool is_same = strtoull(rest + 1, &end, 10) == tensor->shape[i];
        rest = is_same && *end == (i + 1 < tensor->ndim ? ',' : ']') ? end : NULL;
    }
    return rest && (tensor->ndim != 0 || rest[1] == ']');
}

static bool has_type_in(const char *term, const pl_part *tensor) {
    const char *name = tensor->dtype == PULSE_F32    ? "float32 "
                       : tensor->dtype == PULSE_BF16 ? "bfloat16 "
                       : tensor->dtype == PULSE_F16  ? "float16 "
                                                     : NULL;
    return name && strncmp(term, name, strlen(name)) == 0;
}

/* A tensor that the sites held in another type is taken on trust, since their hash is of its bits.
 */
static bool may_equal(const char *term, const pl_part *tensor, pl_error *error) {
    if (!has_shape_in(term, tensor))
        return false;
    if (!has_type_in(term, tensor) || tensor->ndim < 1 || tensor->ndim > PL_BLOCK_DIMENSIONS)
        return true;
    pl_block block = {tensor->ndim};
    for (int i = 0; i < tensor->ndim; i++)
        block.whole[i] = block.shape[i] = tensor->shape[i];
    int threads = 1;
    const pl_kernels *kernels = pl_local_settings(&threads, error);
    uint8_t *room = malloc(pl_part_bytes(tensor) + 1);
    const bool is_equal =
        kernels && (room || pl_no_memory(error)) &&
        pl_store_read(tensor->file, tensor->offset, pl_part_bytes(tensor), room, error) &&
        pl_digest_block(kernels, &block, room, pl_layout_of(tensor->dtype).width) ==
            strtoull(strrchr(term, ' '), NULL, 16);
    free(room);
    return is_equal;
}

/* A run has one name for tied weights, and a checkpoint may have only another. */
static const pl_part *find_tied(const tensor_merge *self, const char *term, const fate *fates,
                                pl_error *error) {
    for (size_t i = 0; i < self->old->count; i++) {
        const pl_part *each = &self->old->parts[i];
        if (fates[i] == UNEXPLAINED && each->ndim >= 0 &&
            !json_object_get(self->frozen, each->name) &&
            (has_type_in(term, each) || (each->ndim > 1 && !self->absent)) &&
            may_equal(term, each, error))
            return each;
    }
    return NULL;
}

static bool keep_frozen(tensor_merge *self, fate *fates, pl_error *error) {
    const char *name;
    json_t *value;
    json_object_foreach(self->frozen, name, value) {
        const char *term = json_string_value(value);
        const pl_part *found = find_tensor(self->old, name);
        if (found && fates[found - self->old->parts] == REPLACED)
            continue;
        if (found && found->ndim >= 0 && strchr(term, '[') && !may_equal(term, found, error)) {
            refuse(self, name, "is not the frozen weight that the run's sites have", error);
            fates[found - self->old->parts] = REPLACED;
            found = NULL;
        } else if (!found) {
            found = find_tied(self, term, fates, error);
        }
        if (found && found->ndim >= 0)
            fates[found - self->old->parts] = KEPT;
        else if (self->missing++ == 0)
            self->first_missing = name;
        if (error->status != PULSE_OK)
            return false;
    }
    return true;
}

/* ---- The others ------------------------------------------------------------------------------ */

static bool mark_replaced(const tensor_merge *self, fate *fates, pl_error *error) {
    for (size_t i = 0; i < self->old->count; i++) {
        const pl_part *each = &self->old->parts[i];
        const pl_part *newer = find_tensor(self->pulled, each->name);
        fates[i] = newer || each->dtype == PL_NO_TENSOR ? REPLACED : UNEXPLAINED;
        if (newer && (each->count != newer->count || !pl_has_shape_of(each, newer)) &&
            !refuse(self, each->name, "has another shape in the run", error))
            return false;
    }
    return true;
}

/* If the old checkpoint has every trained tensor, it is the same model, and its other tensors are
 * buffers or the like. Otherwise any of them may be old weights under another name. */
static bool keep_others(const tensor_merge *self, fate *fates, pl_error *error) {
    const char *absent = self->absent;
    char clause[160];
    snprintf(clause, sizeof clause, "is not in the run, whose \"%.60s\" it lacks",
             absent ? absent : "");
    for (size_t i = 0; i < self->old->count; i++) {
        const pl_part *each = &self->old->parts[i];
        if (fates[i] != UNEXPLAINED)
            continue;
        if (!absent && each->ndim >= 0)
            fates[i] = KEPT;
        else if (!refuse(self, each->name, absent ? clause : "has an unknown type", error))
            return false;
    }
    return true;
}

bool add_kept_tensors(tensor_merge *self, source *to, pl_error *error) {
    fate *fates = calloc(self->old->count + 1, sizeof *fates);
    if (!fates)
        return pl_no_memory(error);
    self->absent = find_absent(self);
    bool done = mark_replaced(self, fates, error) && keep_frozen(self, fates, error) &&
                keep_others(self, fates, error);
    for (size_t i = 0; done && i < self->old->count; i++)
        done = fates[i] != KEPT || add_part(to, self->old->parts[i], error);
    free(fates);
    return done;
}
