/* Checks and copies the slices that a caller lists. The functions are declared in slice_map.h. */
#include <stdlib.h>

#include "sync/slice_map.h"

pl_strides pl_make_strides(int ndim, const size_t *sizes, const size_t *strides, bool keeps_last) {
    pl_strides view = {0};
    for (int i = 0; i < ndim; i++) {
        if (sizes[i] == 1 && !(keeps_last && i == ndim - 1))
            continue;
        if (view.ndim > 0 && view.strides[view.ndim - 1] == sizes[i] * strides[i])
            view.sizes[view.ndim - 1] *= sizes[i];
        else
            view.sizes[view.ndim++] = sizes[i];
        view.strides[view.ndim - 1] = strides[i];
    }
    return view.ndim > 0 ? view : (pl_strides){1, {1}, {1}};
}

/* Sets how many elements there are from the view's first to its last. */
static bool find_extent(const pl_strides *view, size_t *extent) {
    bool is_valid = true;
    *extent = 1;
    for (uint32_t i = 0; i < view->ndim; i++) {
        size_t reach;
        is_valid &= view->strides[i] > 0 &&
                    !__builtin_mul_overflow(view->sizes[i] - 1, view->strides[i], &reach) &&
                    !__builtin_add_overflow(*extent, reach, extent);
    }
    return is_valid && *extent <= PTRDIFF_MAX / 8;
}

static const char *describe_slice(const pulse_slice *given, pl_slice *slice) {
    const pl_part *part = &slice->part;
    slice->memory = (pl_strides){1, {part->count}, {1}};
    if (part->is_master)
        return "it is PULSE_F32_AS_BF16, which cannot be written";
    if (given->whole_shape && !given->offsets)
        return "it has a whole shape, and no offsets";
    if (!given->offsets && !given->strides)
        return NULL;
    if (part->ndim < 0 || part->ndim > PL_STRIDED_DIMENSIONS)
        return "offsets and strides need a shape, of at most 8 dimensions";
    const size_t size = (size_t)part->ndim * sizeof(size_t);
    slice->ndim = part->ndim;
    memcpy(slice->sizes, part->shape, size);
    if ((slice->has_offsets = given->offsets != NULL))
        memcpy(slice->offsets, given->offsets, size);
    if ((slice->has_whole = given->whole_shape != NULL))
        memcpy(slice->whole, given->whole_shape, size);
    if (!given->strides || part->count == 0)
        return NULL;
    size_t extent;
    slice->memory = pl_make_strides(part->ndim, part->shape, given->strides, false);
    return find_extent(&slice->memory, &extent) ? NULL : "a stride is 0, negative or too large";
}

static bool copy_slice(const pulse_slice *given, size_t index, pl_slice *slice, pl_error *error) {
    pl_part *part = &slice->part;
    bool is_valid = pl_part_from(&given->tensor, "slices", index, part, error);
    const char *problem = is_valid ? describe_slice(given, slice) : NULL;
    if (problem)
        is_valid = pl_fail(error, PULSE_ERROR_ARGUMENT, "slices[%zu], \"%s\": %s", index,
                           pl_brief(part->name), problem);
    if (!is_valid)
        return false;
    const size_t size = (size_t)PL_MAX(part->ndim, 0) * sizeof(size_t);
    size_t *shape = malloc(size + 1);
    if (!shape || !(part->name = strdup(part->name))) {
        free(shape);
        return pl_no_memory(error);
    }
    part->shape = size > 0 ? memcpy(shape, part->shape, size) : shape;
    return true;
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const pl_slice *)left)->part.name, ((const pl_slice *)right)->part.name);
}

static int by_address(const void *left, const void *right) {
    uintptr_t a = (uintptr_t)(*(pl_slice *const *)left)->part.data;
    uintptr_t b = (uintptr_t)(*(pl_slice *const *)right)->part.data;
    return (a > b) - (a < b);
}

static bool is_tied(const pl_slice *a, const pl_slice *b) {
    bool same = a->part.data == b->part.data &&
                pl_part_bytes(&a->part) == pl_part_bytes(&b->part) &&
                a->memory.ndim == b->memory.ndim;
    for (uint32_t i = 0; same && i < a->memory.ndim; i++)
        same = a->memory.sizes[i] == b->memory.sizes[i] &&
               a->memory.strides[i] == b->memory.strides[i];
    return same;
}

/* `later` does not start before `slice`. Strided slices may interleave, and of those it can tell
 * only for blocks of one matrix. */
static bool overlaps(const pl_slice *slice, const pl_slice *later) {
    const pl_strides *a = &slice->memory;
    const pl_strides *b = &later->memory;
    const size_t width = pl_layout_of(slice->part.dtype).width;
    const size_t distance = ((uintptr_t)later->part.data - (uintptr_t)slice->part.data) / width;
    if (pl_is_contiguous(a))
        return distance < slice->part.count;
    if (a->ndim != 2 || b->ndim != 2 || a->strides[0] != b->strides[0] || a->strides[1] != 1 ||
        b->strides[1] != 1 || later->part.dtype != slice->part.dtype)
        return distance == 0;
    const size_t row = distance / a->strides[0];
    const size_t column = distance % a->strides[0];
    return (row < a->sizes[0] && column < a->sizes[1]) ||
           (row + 1 < a->sizes[0] && column + b->sizes[1] > a->strides[0]);
}

/* Finds tied slices, and fails if neighbours in memory overlap. */
static bool find_twins(pl_slice_map *map, pl_error *error) {
    pl_slice **sorted = calloc(map->slice_count + 1, sizeof(pl_slice *));
    if (!sorted)
        return pl_no_memory(error);
    size_t count = 0;
    for (size_t i = 0; i < map->slice_count; i++)
        if (map->slices[i].part.count > 0)
            sorted[count++] = &map->slices[i];
    qsort(sorted, count, sizeof(pl_slice *), by_address);
    bool are_apart = true;
    for (size_t i = 1; are_apart && i < count; i++) {
        const pl_slice *last = sorted[i - 1]->twin ? sorted[i - 1]->twin : sorted[i - 1];
        if (is_tied(last, sorted[i]))
            sorted[i]->twin = last;
        else if (overlaps(last, sorted[i]))
            are_apart =
                pl_fail(error, PULSE_ERROR_ARGUMENT, "the slices of %s and %s overlap in memory",
                        pl_title_of(&last->part).text, pl_title_of(&sorted[i]->part).text);
    }
    free(sorted);
    return are_apart;
}

static bool check_memory(pulse_sync *sync, const pl_slice_map *map, pl_error *error) {
    for (size_t i = 0; sync->backend->accept && i < map->slice_count; i++) {
        pl_part span = map->slices[i].part;
        if (span.count > 0)
            find_extent(&map->slices[i].memory, &span.count);
        if (!sync->backend->accept(sync, &(pl_checkpoint){&span, 1}, error))
            return false;
    }
    return true;
}

bool pl_accept_slices(pulse_sync *sync, const pulse_slice *slices, size_t count, pl_slice_map *map,
                      pl_error *error) {
    *map = (pl_slice_map){0};
    if (count > 0 && !slices)
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "slices is NULL, and its count is not 0");
    map->slices = calloc(PL_MAX(count, 1), sizeof *map->slices);
    map->tensors = calloc(PL_MAX(count, 1), sizeof *map->tensors);
    if (!map->slices || !map->tensors)
        return pl_no_memory(error);
    for (size_t i = 0; i < count; map->slice_count = ++i)
        if (!copy_slice(&slices[i], i, &map->slices[i], error))
            return false;
    qsort(map->slices, count, sizeof *map->slices, by_name);
    for (pl_slice *slice = map->slices; slice < map->slices + count; slice++) {
        if (slice == map->slices || by_name(slice - 1, slice) != 0)
            map->tensors[map->tensor_count++].slices = slice;
        map->tensors[map->tensor_count - 1].slice_count++;
    }
    return find_twins(map, error) && check_memory(sync, map, error);
}

void pl_free_slices(pl_slice_map *map) {
    pl_unmap_slices(map);
    for (size_t i = 0; i < map->slice_count; i++) {
        free((char *)map->slices[i].part.name);
        free((size_t *)map->slices[i].part.shape);
    }
    free(map->slices);
    free(map->tensors);
    *map = (pl_slice_map){0};
}
