#include "run/manifest.h"

#include <stdlib.h>

static bool read_record(const json_t *record, pl_declared *into) {
    const json_t *shape = json_object_get(record, "shape");
    const json_t *saved_as = json_object_get(record, "saved_as");
    size_t ndim = json_array_size(shape);
    *into = (pl_declared){json_string_value(json_object_get(record, "name")), record,
                          .whole = {.ndim = (int)PL_MAX(ndim, 1), .whole = {1}}};
    if (!into->name || ndim > PL_BLOCK_DIMENSIONS ||
        !pl_read_sizes(shape, (int)ndim, into->whole.whole) ||
        (saved_as && json_array_size(saved_as) == 0))
        return false;
    for (size_t i = 0; i < json_array_size(saved_as); i++)
        if (!json_is_string(json_array_get(saved_as, i)))
            return false;
    memcpy(into->whole.shape, into->whole.whole, sizeof into->whole.shape);
    if (pl_block_fault(&into->whole))
        return false;
    into->count = pl_block_count(&into->whole);
    return true;
}

static bool read_list(const json_t *records, pl_declared **list, size_t *count, size_t *elements,
                      pl_error *error) {
    *count = json_array_size(records);
    if (!(*list = calloc(*count + 1, sizeof **list)))
        return pl_no_memory(error);
    for (size_t i = 0; i < *count; i++) {
        pl_declared *each = &(*list)[i];
        if (!read_record(json_array_get(records, i), each))
            return pl_invalid(PL_MANIFEST_PATH, "a tensor has a wrong name or shape", error);
        if (i > 0 && strcmp(each[-1].name, each->name) >= 0)
            return pl_invalid(PL_MANIFEST_PATH, "its tensors are not in the order of names", error);
        each->first = *elements;
        if ((*elements += each->count) >= PL_COUNT_LIMIT)
            return pl_invalid(PL_MANIFEST_PATH, "it has 2^53 elements or more", error);
    }
    return true;
}

bool pl_read_manifest(json_t *document, pl_manifest *manifest, pl_error *error) {
    *manifest = (pl_manifest){document};
    if (!document)
        return pl_no_memory(error);
    uint64_t version = pl_count_in(document, "version");
    uint64_t fragments = pl_count_in(document, "fragments");
    if (strcmp(pl_text_in(document, "format"), "pulseloco run") != 0 || version == 0)
        return pl_invalid(PL_MANIFEST_PATH, "it is not that of a pulseloco run", error);
    if (version > PL_RUN_VERSION)
        return pl_fail(error, PULSE_ERROR_MISMATCH,
                       "the run has format version %llu, and this pulseloco reads up to %d; "
                       "upgrade it",
                       (unsigned long long)version, PL_RUN_VERSION);
    if (!pl_read_hex(json_object_get(document, "run"), &manifest->id) || fragments < 1 ||
        fragments > PL_MOST_FRAGMENTS || !json_is_object(json_object_get(document, "terms")))
        return pl_invalid(PL_MANIFEST_PATH, "its run, fragments or terms are wrong", error);
    manifest->fragments = (int)fragments;
    if (!read_list(json_object_get(document, "tensors"), &manifest->tensors,
                   &manifest->tensor_count, &manifest->elements, error) ||
        !read_list(json_object_get(document, "buffers"), &manifest->buffers,
                   &manifest->buffer_count, &manifest->buffer_elements, error))
        return false;
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        pl_declared *each = &manifest->tensors[i];
        uint64_t fragment;
        if (!pl_read_count(json_object_get(each->record, "fragment"), &fragment) ||
            fragment >= fragments ||
            !pl_read_hex(json_object_get(each->record, "digest"), &each->digest))
            return pl_invalid(PL_MANIFEST_PATH, "a tensor has a wrong fragment or digest", error);
        each->fragment = (int)fragment;
    }
    return manifest->tensor_count > 0 || pl_invalid(PL_MANIFEST_PATH, "it has no tensors", error);
}

void pl_free_manifest(pl_manifest *manifest) {
    json_decref(manifest->document);
    free(manifest->tensors);
    free(manifest->buffers);
    *manifest = (pl_manifest){0};
}

static int compare_name(const void *name, const void *declared) {
    return strcmp(name, ((const pl_declared *)declared)->name);
}

const pl_declared *pl_find_declared(const pl_declared *list, size_t count, const char *name) {
    return bsearch(name, list, count, sizeof *list, compare_name);
}

static int largest_first(const void *a, const void *b) {
    const pl_declared *left = a;
    const pl_declared *right = b;
    return left->count != right->count ? left->count < right->count ? 1 : -1
                                       : strcmp(left->name, right->name);
}

bool pl_assign_fragments(json_t *tensors, int fragments) {
    pl_declared *list;
    size_t count;
    size_t elements = 0;
    size_t sizes[PL_MOST_FRAGMENTS] = {0};
    bool is_assigned = read_list(tensors, &list, &count, &elements, &(pl_error){0});
    if (is_assigned)
        qsort(list, count, sizeof *list, largest_first);
    for (size_t i = 0; is_assigned && i < count; i++) {
        int smallest = 0;
        for (int k = 1; k < fragments; k++)
            smallest = sizes[k] < sizes[smallest] ? k : smallest;
        sizes[smallest] += list[i].count;
        is_assigned = pl_put((json_t *)list[i].record, "fragment", json_integer(smallest));
    }
    free(list);
    return is_assigned;
}

static bool compare_lists(const char *verb, const pl_declared *run, size_t run_count,
                          const pl_declared *own, size_t own_count, pl_error *error) {
    for (size_t i = 0; i < own_count; i++) {
        const pl_declared *theirs = pl_find_declared(run, run_count, own[i].name);
        if (!theirs)
            return pl_fail(error, PULSE_ERROR_MISMATCH,
                           "this site %s \"%.160s\", and the run does not", verb, own[i].name);
        if (!pl_same_whole(&theirs->whole, &own[i].whole))
            return pl_fail(error, PULSE_ERROR_MISMATCH,
                           "\"%.160s\" has shape %s at this site, and %s in the run", own[i].name,
                           pl_show_whole(&own[i].whole).text, pl_show_whole(&theirs->whole).text);
    }
    for (size_t i = 0; i < run_count; i++)
        if (!pl_find_declared(own, own_count, run[i].name))
            return pl_fail(error, PULSE_ERROR_MISMATCH,
                           "the run %s \"%.160s\", and this site does not", verb, run[i].name);
    return true;
}

static bool compare_terms(json_t *listed, const json_t *run, const json_t *own, pl_error *error) {
    for (void *at = json_object_iter(listed); at; at = json_object_iter_next(listed, at)) {
        const char *name = json_object_iter_key(at);
        const json_t *ours = json_object_get(own, name);
        const json_t *theirs = json_object_get(run, name);
        if (!json_equal(ours, theirs))
            return pl_fail(error, PULSE_ERROR_MISMATCH,
                           "%.140s is not the run's: it is %.60s at this site, and %.60s there",
                           name, ours ? pl_text_in(own, name) : "absent",
                           theirs ? pl_text_in(run, name) : "absent");
    }
    return true;
}

bool pl_compare_manifests(const pl_manifest *run, const pl_manifest *own, pl_error *error) {
    json_t *theirs = json_object_get(run->document, "terms");
    json_t *ours = json_object_get(own->document, "terms");
    return compare_lists("trains", run->tensors, run->tensor_count, own->tensors, own->tensor_count,
                         error) &&
           compare_lists("averages the buffer", run->buffers, run->buffer_count, own->buffers,
                         own->buffer_count, error) &&
           compare_terms(ours, theirs, ours, error) && compare_terms(theirs, theirs, ours, error);
}
