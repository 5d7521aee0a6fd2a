#include "allreduce/call.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* The address range of one of the caller's buffers, for the overlap check. */
typedef struct extent {
    uintptr_t start;
    uintptr_t end;
    size_t tensor;
    unsigned array;
    bool written;
} extent;

static bool has_names(const pl_tensors *tensors) {
    return tensors->is_list && tensors->names.count > 0;
}

pl_label pl_name(const pl_tensors *tensors, size_t tensor, unsigned array) {
    static const char *const names[2][PL_ARRAYS] = {{"grad", "out", "theta", "residual"},
                                                    {"local", "momentum", "theta", "residual"}};
    const char *field = names[pl_is_step(tensors->form)][array];
    pl_label result;
    if (has_names(tensors)) {
        /* A long name loses its start, which tells the least. */
        const char *name = tensors->names.items[tensor];
        size_t length = strlen(name);
        size_t cut = length - PL_MIN(length, sizeof result.text - sizeof "....residual");
        snprintf(result.text, sizeof result.text, "%s%s.%s", cut ? "..." : "", name + cut, field);
    } else if (tensors->is_list) {
        snprintf(result.text, sizeof result.text, "tensors[%zu].%s", tensor, field);
    } else {
        snprintf(result.text, sizeof result.text, "%s", field);
    }
    return result;
}

static pl_tensor read_tensor(const pl_call *call, size_t index) {
    if (call->is_step) {
        const pulse_outer_step_tensor *t = (const pulse_outer_step_tensor *)call->list + index;
        return (pl_tensor){.arrays.all = {t->local, t->momentum, t->theta, t->residual},
                           .count = t->count};
    }
    const pulse_allreduce_tensor *t = (const pulse_allreduce_tensor *)call->list + index;
    return (pl_tensor){.arrays.all = {(float *)t->grad, t->out, (float *)t->theta, t->residual},
                       .count = t->count};
}

static pl_form form_of(const pl_call *call, const pl_tensor *tensor) {
    if (call->is_step)
        return tensor->arrays.residual ? PL_FORM_STEP : PL_FORM_LEAN;
    return tensor->arrays.theta ? PL_FORM_GATED : PL_FORM_LOSSLESS;
}

static bool check_scalars(const pl_call *call, int rank, pl_error *error) {
    const pulse_status bad = PULSE_ERROR_ARGUMENT;
    if (call->lacks_round)
        return pl_fail(error, bad, "rank %d: round is NULL", rank);
    if (call->count > 0 && !call->list)
        return pl_fail(error, bad, "rank %d: tensors is NULL, and tensor_count is not 0", rank);
    if (call->count > SIZE_MAX / 1024)
        return pl_fail(error, bad, "rank %d: tensor_count is %zu, more than memory could hold",
                       rank, call->count);
    if (call->op != PULSE_MEAN && call->op != PULSE_SUM)
        return pl_fail(error, bad, "rank %d: op is %d; it must be PULSE_MEAN or PULSE_SUM", rank,
                       (int)call->op);
    if (!isfinite(call->lr) || !isfinite(call->mu))
        return pl_fail(error, bad, "rank %d: lr is %g and mu is %g; both must be finite", rank,
                       call->lr, call->mu);
    return true;
}

static bool check_tensor(const pl_tensors *tensors, size_t index, int rank, pl_error *error) {
    const pulse_status bad = PULSE_ERROR_ARGUMENT;
    const pl_tensor *tensor = &tensors->items[index];
    bool lossless = tensors->form == PL_FORM_LOSSLESS;
    bool lean = tensors->form == PL_FORM_LEAN;
    bool is_step = pl_is_step(tensors->form);
    if (!is_step && !tensor->arrays.theta && tensor->arrays.residual)
        return pl_fail(error, bad,
                       "rank %d: %s is NULL, which asks for a lossless round, so residual must be "
                       "NULL too",
                       rank, pl_name(tensors, index, PL_THETA).text);
    if (!is_step && lossless != !tensor->arrays.theta)
        return pl_fail(error, bad,
                       "rank %d: %s is %sNULL, unlike the first tensor's; a list cannot mix gated "
                       "and lossless tensors",
                       rank, pl_name(tensors, index, PL_THETA).text, lossless ? "not " : "");
    if (is_step && lean != !tensor->arrays.residual)
        return pl_fail(error, bad,
                       "rank %d: %s is %sNULL, unlike the first tensor's; give every tensor a "
                       "residual, or none for a lean step",
                       rank, pl_name(tensors, index, PL_RESIDUAL).text, lean ? "not " : "");
    unsigned needed = lossless ? PL_THETA : lean ? PL_RESIDUAL : PL_ARRAYS;
    for (unsigned array = 0; array < needed; array++) {
        uintptr_t start = (uintptr_t)tensor->arrays.all[array];
        if (!start)
            return pl_fail(error, bad, "rank %d: %s is NULL", rank,
                           pl_name(tensors, index, array).text);
        if (tensor->count > PL_MIN(UINTPTR_MAX - start, PTRDIFF_MAX) / sizeof(float))
            return pl_fail(error, bad, "rank %d: the count of %s is %zu, more than memory holds",
                           rank, pl_name(tensors, index, array).text, tensor->count);
    }
    return true;
}

/* Appends a tensor's buffers at `next`, and returns the new end. An in-place gradient is one
 * buffer, and is listed as `out`. */
static extent *list_extents(const pl_tensors *tensors, size_t index, extent *next) {
    const pl_tensor *tensor = &tensors->items[index];
    bool is_step = pl_is_step(tensors->form);
    bool in_place = !is_step && tensor->arrays.input == tensor->arrays.output;
    for (unsigned array = in_place ? PL_OUTPUT : PL_INPUT; array < PL_ARRAYS; array++) {
        uintptr_t start = (uintptr_t)tensor->arrays.all[array];
        if (start)
            *next++ = (extent){start, start + tensor->count * sizeof(float), index, array,
                               pl_written(tensors->form) >> array & 1};
    }
    return next;
}

static int by_start(const void *left, const void *right) {
    const extent *a = left;
    const extent *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

/* Sorts the extents by address, after which only neighbours need comparing. */
static bool check_overlap(const pl_tensors *tensors, extent *extents, size_t count, int rank,
                          pl_error *error) {
    qsort(extents, count, sizeof *extents, by_start);
    for (size_t i = 1; i < count; i++) {
        const extent *a = &extents[i - 1];
        const extent *b = &extents[i];
        bool same = a->start == b->start && a->end == b->end;
        if (b->start >= a->end || (same && !a->written && !b->written))
            continue;
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "rank %d: %s and %s %s%s", rank,
                       pl_name(tensors, a->tensor, a->array).text,
                       pl_name(tensors, b->tensor, b->array).text,
                       same ? "overlap, being the same buffer" : "partly overlap",
                       same && a->tensor != b->tensor ? "; list tied weights once" : "");
    }
    return true;
}

bool pl_accept_call(const pl_call *call, bool dithered, pl_tensors *tensors,
                    pl_workspace *workspace, pl_error *error) {
    *tensors = (pl_tensors){.form = call->is_step ? PL_FORM_STEP : PL_FORM_LOSSLESS,
                            .is_list = call->is_list,
                            .memory = tensors->memory,
                            .names = tensors->names};
    if (!check_scalars(call, workspace->rank, error))
        return false;
    if (has_names(tensors) && tensors->names.count != call->count)
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "rank %d: there are %zu tensors, and %zu names",
                       workspace->rank, call->count, tensors->names.count);
    pl_tensor *items = pl_buffer_reserve(&tensors->memory,
                                         call->count * (sizeof *items + PL_ARRAYS * sizeof(extent)),
                                         workspace, error);
    if (!items)
        return false;
    tensors->items = items;
    extent *extents = (extent *)(items + call->count);
    extent *end = extents;
    for (size_t index = 0; index < call->count; index++) {
        pl_tensor *tensor = &items[tensors->count++];
        *tensor = read_tensor(call, index);
        if (dithered && tensors->form != PL_FORM_LOSSLESS)
            tensors->extent = pl_ceil_div(tensors->extent, PL_WORD) * PL_WORD;
        tensor->first = tensors->extent;
        if (tensor->count == 0)
            continue;
        if (tensors->elements == 0)
            tensors->form = form_of(call, tensor);
        if (!check_tensor(tensors, index, workspace->rank, error))
            return false;
        end = list_extents(tensors, index, end);
        tensors->elements += tensor->count;
        tensors->extent += tensor->count;
    }
    return check_overlap(tensors, extents, (size_t)(end - extents), workspace->rank, error);
}

uint64_t pl_hash_boundaries(const pl_kernels *kernels, const pl_tensors *tensors) {
    uint64_t hash = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        hash = pl_hash_pair(kernels, hash, tensors->items[i].count);
        const char *name = has_names(tensors) ? tensors->names.items[i] : NULL;
        if (name)
            hash = pl_hash_pair(kernels, hash, kernels->hash(name, strlen(name)));
    }
    return hash;
}

size_t pl_tensor_at(const pl_tensors *tensors, size_t element) {
    size_t low = 0;
    for (size_t high = tensors->count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        if (tensors->items[middle].first <= element)
            low = middle;
        else
            high = middle;
    }
    return low;
}

bool pl_check_element(const pl_tensors *tensors, size_t tensor, size_t i, pl_arrays values,
                      int rank, pl_error *error) {
    static const unsigned suspects[] = {PL_THETA, PL_INPUT, PL_RESIDUAL};
    float value = pl_form_s(tensors->form, values, 0);
    if (pl_in_range(value) && (!values.theta || pl_in_range(pl_element(values.theta, 0))))
        return true;
    unsigned culprit = PL_ARRAYS;
    for (size_t s = 0; s < 3 && culprit == PL_ARRAYS; s++) {
        const float *array = values.all[suspects[s]];
        if (array && !pl_in_range(pl_element(array, 0))) {
            culprit = suspects[s];
            value = pl_element(array, 0);
        }
    }
    /* If every term is in range, their sum is to blame. */
    const char *other_terms = "";
    if (culprit == PL_ARRAYS) {
        other_terms = values.residual ? "the pseudo-gradient plus " : "theta minus ";
        culprit = values.residual ? PL_RESIDUAL : PL_INPUT;
    }
    char shown[32];
    snprintf(shown, sizeof shown, "too large (%g)", value);
    return pl_fail(error, PULSE_ERROR_RANGE,
                   "rank %d: %s%s[%zu] is %s; values must be finite, and below 2^100", rank,
                   other_terms, pl_name(tensors, tensor, culprit).text, i,
                   isnan(value)   ? "NaN"
                   : isinf(value) ? "infinite (Inf)"
                                  : shown);
}

bool pl_blame_range(const pl_tensors *tensors, size_t first, int rank, pl_error *error) {
    for (size_t index = pl_tensor_at(tensors, first); index < tensors->count; index++) {
        const pl_tensor *tensor = &tensors->items[index];
        for (size_t i = first - PL_MIN(first, tensor->first); i < tensor->count; i++) {
            pl_arrays values;
            for (unsigned array = 0; array < PL_ARRAYS; array++)
                values.all[array] =
                    tensor->arrays.all[array] ? tensor->arrays.all[array] + i : NULL;
            if (!pl_check_element(tensors, index, i, values, rank, error))
                return false;
        }
    }
    return pl_blame_change(rank, error);
}

bool pl_blame_change(int rank, pl_error *error) {
    return pl_fail(error, PULSE_ERROR_RANGE,
                   "rank %d: a value was out of range and then changed; buffers must not be "
                   "written during a round",
                   rank);
}
