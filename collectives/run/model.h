/* A caller's model, checked and put in the order of the run's tensors. */
#ifndef PL_RUN_MODEL_H
#define PL_RUN_MODEL_H

#include "pulseloco_run.h"
#include "run/manifest.h"
#include "run/ranks.h"

typedef struct pl_model {
    const pulse_run_model *given;
    size_t count;
    const pulse_run_tensor **tensors; /* sorted by name, as the next two are */
    const pulse_run_tensor **buffers;
    pulse_shard *shards;
    pulse_shard *chosen; /* room for a list of some of them */
    /* These are fixed by the first call. */
    pl_block *blocks;
    bool *is_copy; /* an earlier rank has the same block, and is the one to send it */
} pl_model;

/* Takes the model of a call. After the first, `manifest` is the run's, and the model must fit it.
 */
bool pl_bind_model(pl_model *model, const pulse_run_model *given, const pl_manifest *manifest,
                   pl_error *error);
void pl_free_model(pl_model *model);

/* Collective. Checks that the ranks' blocks cover each tensor, and finds the copies. */
bool pl_compare_ranks(pl_model *model, pl_ranks *ranks, pl_error *error);

/* Collective. Returns, on the first rank, the manifest of a run that began with this model. */
json_t *pl_describe_model(pl_model *model, pl_ranks *ranks, const pulse_run_config *config,
                          const char *site, pl_error *error);

/* This rank's term of the sum that is the digest of a fragment's theta. */
bool pl_digest_fragment(pl_model *model, const pl_manifest *manifest, int fragment,
                        uint64_t *digest, pl_error *error);

/* The "rates" and "groups" of an update's header, as an object. */
json_t *pl_rates_of(const pl_model *model);
const pulse_run_group *pl_group_of(const pl_model *model, size_t group);

/* A shard of no elements, by which a call lists a tensor that it must leave alone. */
pulse_shard pl_empty_shard(const pl_declared *tensor);

/* Turns the status of a public call into *error. */
static inline bool pl_succeeds(pulse_status status, pl_error *error) {
    return status == PULSE_OK || pl_fail(error, status, "%s", pulse_last_error());
}

#endif
