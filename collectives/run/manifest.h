/* run.json, which is created once and says what a run trains. */
#ifndef PL_RUN_MANIFEST_H
#define PL_RUN_MANIFEST_H

#include "run/document.h"

#define PL_MANIFEST_PATH "run.json"

enum {
    PL_RUN_VERSION = 1
};

/* A trained tensor or a buffer. */
typedef struct pl_declared {
    const char *name;
    const json_t *record; /* in the document */
    pl_block whole;       /* as one block */
    size_t count;
    int fragment;
    uint64_t digest; /* of its first weights */
    size_t first;    /* a buffer's place among the values of all */
} pl_declared;

/* The lists are sorted by name. It never changes, so any thread may read it. */
typedef struct pl_manifest {
    json_t *document;
    uint64_t id; /* random, and in every file that belongs to the run */
    int fragments;
    pl_declared *tensors;
    size_t tensor_count;
    size_t elements;
    pl_declared *buffers;
    size_t buffer_count;
    size_t buffer_elements;
} pl_manifest;

/* Takes over the document. Free the manifest whether or not this succeeds. A newer version gives
 * PULSE_ERROR_MISMATCH. */
bool pl_read_manifest(json_t *document, pl_manifest *manifest, pl_error *error);
void pl_free_manifest(pl_manifest *manifest);

/* Returns NULL if the list has no such name. */
const pl_declared *pl_find_declared(const pl_declared *list, size_t count, const char *name);

/* Gives each record of "tensors" a "fragment", so that the fragments are about as large. */
bool pl_assign_fragments(json_t *tensors, int fragments);

/* Fails with PULSE_ERROR_MISMATCH, and names the first tensor, buffer or term that differs. */
bool pl_compare_manifests(const pl_manifest *run, const pl_manifest *own, pl_error *error);

/* Rounds that take updates are counted from 1, and take the fragments in turn. */
static inline int pl_fragment_after(const pl_manifest *manifest, uint64_t count) {
    return (int)(count % (uint64_t)manifest->fragments);
}

/* Buffers are averaged once in each outer step. */
static inline size_t pl_buffer_bytes(const pl_manifest *manifest, int fragment) {
    return fragment == manifest->fragments - 1 ? manifest->buffer_elements * sizeof(float) : 0;
}

#endif
