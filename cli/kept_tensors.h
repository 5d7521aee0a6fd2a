/* Chooses what stays of a checkpoint when a run's tensors are written over it: frozen weights, and
 * whatever else of the same model the run does not have. */
#ifndef CLI_KEPT_TENSORS_H
#define CLI_KEPT_TENSORS_H

#include "run/manifest.h"
#include "source.h"

typedef struct tensor_merge {
    const pl_manifest *manifest;
    json_t *frozen; /* these two are from saved_names.h */
    const json_t *renamed;
    const pl_checkpoint *pulled; /* the run's tensors and buffers, by their saved names */
    const pl_checkpoint *old;    /* may be empty */
    const char *path;            /* of the old one, for messages */
    bool force;
    /* What the old one lacks: a trained tensor, if any, and frozen weights. */
    const char *absent;
    size_t missing;
    const char *first_missing;
} tensor_merge;

/* Adds the tensors that stay to the last file of `to`. Unless forced, it fails with
 * PULSE_ERROR_CONFLICT if the old checkpoint may be of another model, or may have the run's tensors
 * under other names. */
bool add_kept_tensors(tensor_merge *self, source *to, pl_error *error);

#endif
