#include "sync/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

static const struct {
    const char *name;
    pl_layout layout;
} types[PL_LAST_DTYPE + 1] = {
    [PL_NO_TENSOR] = {"bytes", {1}},
    [PULSE_BF16] = {"BF16", {2, 7, 0xFF}},
    [PULSE_F16] = {"F16", {2, 10, 0x1F}},
    [PULSE_F32] = {"F32", {4, 23, 0xFF}},
    [PULSE_F64] = {"F64", {8}},
    [PULSE_F8_E4M3] = {"F8_E4M3", {1, 3, 0x0F}},
    [PULSE_F8_E5M2] = {"F8_E5M2", {1, 2, 0x1F}},
    [PULSE_I8] = {"I8", {1}},
    [PULSE_U8] = {"U8", {1}},
    [PULSE_I16] = {"I16", {2}},
    [PULSE_U16] = {"U16", {2}},
    [PULSE_I32] = {"I32", {4}},
    [PULSE_U32] = {"U32", {4}},
    [PULSE_I64] = {"I64", {8}},
    [PULSE_U64] = {"U64", {8}},
    [PULSE_BOOL] = {"BOOL", {1}},
};

pl_layout pl_layout_of(unsigned dtype) {
    return types[dtype].layout;
}

const char *pl_dtype_name(unsigned dtype) {
    return types[dtype].name;
}

const char *pl_type_name(const pl_part *part) {
    static const char *const names[] = {[PL_F8_E8M0] = "F8_E8M0",
                                        [PL_F8_E4M3FNUZ] = "F8_E4M3FNUZ",
                                        [PL_F8_E5M2FNUZ] = "F8_E5M2FNUZ",
                                        [PL_F4] = "F4",
                                        [PL_C64] = "C64"};
    return part->label ? names[part->label] : pl_dtype_name(part->dtype);
}

pl_title pl_title_of(const pl_part *part) {
    pl_title title;
    /* A part that is not a tensor is named by its number in its file, a colon and the file's
     * path. */
    const char *path = part->dtype == PL_NO_TENSOR ? strchr(part->name, ':') : NULL;
    if (path && !path[1])
        snprintf(title.text, sizeof title.text, "the header");
    else
        snprintf(title.text, sizeof title.text, "%s \"%s\"", path ? "file" : "tensor",
                 pl_brief(path ? path + 1 : part->name));
    return title;
}

bool pl_shape_fits(const size_t *shape, int ndim, size_t count) {
    if (ndim < 0 || ndim > PL_MOST_DIMENSIONS)
        return false;
    size_t product = 1;
    bool overflows = false;
    bool empty = false;
    for (int i = 0; i < ndim; i++) {
        overflows |= __builtin_mul_overflow(product, shape[i], &product);
        empty |= shape[i] == 0;
    }
    return (empty || !overflows) && product == count;
}

bool pl_label_fits(const pl_part *part) {
    return !part->label ||
           (part->label <= PL_LAST_LABEL && part->dtype == PULSE_U8 && part->ndim >= 0 &&
            (part->label != PL_C64 || (part->ndim > 0 && part->shape[part->ndim - 1] == 8)));
}

static const char *tensor_problem(const pulse_tensor *tensor, const pl_part *part) {
    if (part->dtype - 1 >= PL_LAST_DTYPE || !pl_label_fits(part))
        return "its dtype is not a pulse_dtype";
    if (tensor->count > 0 && !tensor->data)
        return "its data is NULL";
    if (tensor->count > PTRDIFF_MAX / 8)
        return "its count is more than memory holds";
    bool fits = tensor->shape ? pl_shape_fits(tensor->shape, tensor->ndim, tensor->count)
                              : tensor->ndim == 0;
    return fits ? NULL : "its ndim and shape do not multiply to its count";
}

bool pl_part_from(const pulse_tensor *tensor, const char *label, size_t index, pl_part *part,
                  pl_error *error) {
    if (!tensor->name)
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "%s[%zu].name is NULL", label, index);
    bool is_master = tensor->dtype == PULSE_F32_AS_BF16;
    unsigned dtype = is_master ? PULSE_BF16 : (unsigned)tensor->dtype;
    *part = (pl_part){.name = tensor->name,
                      .dtype = dtype % (1U << PL_LABEL_SHIFT),
                      .label = (pl_type_label)(dtype >> PL_LABEL_SHIFT),
                      .count = tensor->count,
                      .ndim = tensor->shape ? tensor->ndim : -1,
                      .shape = tensor->shape,
                      .data = tensor->data,
                      .is_master = is_master};
    const char *problem = tensor_problem(tensor, part);
    return !problem || pl_fail(error, PULSE_ERROR_ARGUMENT, "%s[%zu], \"%s\": %s", label, index,
                               pl_brief(tensor->name), problem);
}

bool pl_checkpoint_from(const pulse_tensor *tensors, size_t count, const char *label,
                        pl_checkpoint *checkpoint, pl_error *error) {
    const pulse_status bad = PULSE_ERROR_ARGUMENT;
    *checkpoint = (pl_checkpoint){0};
    if (count > 0 && !tensors)
        return pl_fail(error, bad, "%s is NULL, and its count is not 0", label);
    checkpoint->parts = calloc(PL_MAX(count, 1), sizeof(pl_part));
    if (!checkpoint->parts)
        return pl_no_memory(error);
    for (size_t i = 0; i < count; checkpoint->count = ++i)
        if (!pl_part_from(&tensors[i], label, i, &checkpoint->parts[i], error))
            return false;
    return pl_sort_parts(checkpoint, bad, error);
}

static int by_name(const void *left, const void *right) {
    const pl_part *a = *(const pl_part *const *)left;
    const pl_part *b = *(const pl_part *const *)right;
    int order = (a->dtype == PL_NO_TENSOR) - (b->dtype == PL_NO_TENSOR);
    return order ? order : strcmp(a->name, b->name);
}

static int by_text(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static bool sort_paths(pl_checkpoint *checkpoint, pl_error *error) {
    if (checkpoint->paths || checkpoint->file_count == 0)
        return true;
    if (!(checkpoint->paths = calloc(checkpoint->file_count, sizeof(char *))))
        return pl_no_memory(error);
    for (size_t i = 0; i < checkpoint->file_count; i++)
        checkpoint->paths[i] = checkpoint->files[i].path;
    qsort(checkpoint->paths, checkpoint->file_count, sizeof(char *), by_text);
    return true;
}

bool pl_sort_parts(pl_checkpoint *checkpoint, pulse_status status, pl_error *error) {
    if (!sort_paths(checkpoint, error))
        return false;
    free(checkpoint->by_name);
    pl_part **sorted = checkpoint->by_name = calloc(checkpoint->count + 1, sizeof(pl_part *));
    if (!sorted)
        return pl_no_memory(error);
    for (size_t i = 0; i < checkpoint->count; i++)
        sorted[i] = &checkpoint->parts[i];
    qsort(sorted, checkpoint->count, sizeof(pl_part *), by_name);
    for (size_t i = 1; i < checkpoint->count; i++)
        if (by_name(&sorted[i - 1], &sorted[i]) == 0)
            return pl_fail(error, status, "%s is listed twice", pl_title_of(sorted[i]).text);
    return true;
}

void pl_checkpoint_free(pl_checkpoint *checkpoint) {
    free(checkpoint->parts);
    free(checkpoint->files);
    free(checkpoint->by_name);
    free(checkpoint->paths);
    *checkpoint = (pl_checkpoint){0};
}

pl_part *pl_find_namesake(const pl_checkpoint *checkpoint, const pl_part *part) {
    if (checkpoint->count == 0 || (checkpoint->tensors_only && part->dtype == PL_NO_TENSOR))
        return NULL;
    pl_part **found =
        bsearch(&part, checkpoint->by_name, checkpoint->count, sizeof(pl_part *), by_name);
    return found ? *found : NULL;
}

pl_part *pl_find_match(const pl_checkpoint *checkpoint, const pl_part *part) {
    pl_part *found = pl_find_namesake(checkpoint, part);
    return found && found->dtype == part->dtype && found->count == part->count ? found : NULL;
}

bool pl_has_shape_of(const pl_part *part, const pl_part *other) {
    bool same = part->ndim == other->ndim;
    for (int i = 0; same && i < part->ndim; i++)
        same = part->shape[i] == other->shape[i];
    return same || part->ndim < 0 || other->ndim < 0;
}

typedef struct shape_text {
    char text[64];
} shape_text;

static shape_text text_of_shape(const pl_part *part) {
    shape_text out = {""};
    for (int i = 0; i < part->ndim; i++) {
        size_t used = strlen(out.text);
        snprintf(out.text + used, sizeof out.text - used, i ? ", %zu" : "%zu", part->shape[i]);
    }
    return out;
}

bool pl_check_label(const pl_part *published, const pl_part *own, pl_error *error) {
    return !own->label || !published->label || own->label == published->label ||
           pl_fail(error, PULSE_ERROR_MISMATCH, "%s was published as %s, and is %s here",
                   pl_title_of(published).text, pl_type_name(published), pl_type_name(own));
}

bool pl_check_shape(const pl_part *published, const pl_part *own, pl_error *error) {
    if (!pl_check_label(published, own, error))
        return false;
    /* A complex tensor's bytes have a dimension that a plain view of them lacks. */
    return own->dtype != published->dtype || own->count != published->count ||
           (own->label == PL_C64) != (published->label == PL_C64) ||
           pl_has_shape_of(published, own) ||
           pl_fail(error, PULSE_ERROR_MISMATCH,
                   "%s was published with shape (%s), and has shape (%s) here; give a view of it "
                   "that has the published shape",
                   pl_title_of(published).text, text_of_shape(published).text,
                   text_of_shape(own).text);
}

bool pl_check_shapes(const pl_checkpoint *published, const pl_checkpoint *own, pl_error *error) {
    for (const pl_part *part = own->parts; part < own->parts + own->count; part++) {
        const pl_part *namesake = pl_find_namesake(published, part);
        if (namesake && !pl_check_shape(namesake, part, error))
            return false;
    }
    return true;
}

bool pl_has_file(const pl_checkpoint *checkpoint, const char *path) {
    return checkpoint->file_count > 0 &&
           bsearch(&path, checkpoint->paths, checkpoint->file_count, sizeof path, by_text);
}

size_t pl_tensor_count(const pl_checkpoint *checkpoint) {
    size_t count = 0;
    for (size_t i = 0; i < checkpoint->count; i++)
        count += checkpoint->parts[i].dtype != PL_NO_TENSOR;
    return count;
}

uint64_t pl_weights_digest(const pl_checkpoint *checkpoint) {
    uint64_t sum = checkpoint->unlisted_digest;
    for (size_t i = 0; i < checkpoint->count; i++) {
        const pl_part *part = &checkpoint->parts[i];
        const uint64_t words[] = {XXH3_64bits(part->name, strlen(part->name)), part->dtype,
                                  part->count, part->digest};
        sum += part->dtype == PL_NO_TENSOR ? 0 : XXH3_64bits(words, sizeof words);
    }
    return sum;
}

bool pl_holds(const pl_checkpoint *own, const pl_checkpoint *wanted) {
    if (pl_weights_digest(own) != pl_weights_digest(wanted))
        return false;
    for (size_t i = 0; own->file_count > 0 && i < wanted->count; i++) {
        const pl_part *part = pl_find_match(own, &wanted->parts[i]);
        if (part && !pl_has_shape_of(part, &wanted->parts[i]))
            return false;
    }
    if (own->file_count == 0 || wanted->file_count == 0)
        return true;
    bool same = own->count == wanted->count && own->file_count == wanted->file_count;
    for (size_t i = 0; same && i < own->count; i++)
        same = own->parts[i].digest == wanted->parts[i].digest &&
               own->parts[i].count == wanted->parts[i].count;
    for (size_t i = 0; same && i < own->file_count; i++)
        same = strcmp(own->files[i].path, wanted->files[i].path) == 0 &&
               own->files[i].parts == wanted->files[i].parts &&
               own->files[i].flags == wanted->files[i].flags;
    return same;
}
