/* The two local halves of an outer step, select and apply. Between them a site's update is a value:
 * bytes that can be kept, sent by any means, and applied later.
 *
 *     select   s = (theta - local) + residual;   sent = rule(s);
 *              residual = s - sent;   local = theta - sent                  the update is `sent`
 *     apply    progress = (theta - own) - local;
 *              Nesterov's step with the mean of a round's updates;   local = theta - progress
 *
 * With no training in between, they give the bits of pulse_outer_step. At all times,
 *
 *     all that a site has done, and that no round has taken, is (theta - local) + residual.
 *
 * So a site may train between the halves. If no round takes its update, it simply forgets it: the
 * work is still in `local`, and goes out with the next one.
 *
 * No call here communicates. One thread at a time may use an updater. Buffers, floating-point modes
 * and errors are as in pulseloco.h, and a call that fails has written nothing, unless it says so.
 */
#ifndef PULSELOCO_UPDATE_H
#define PULSELOCO_UPDATE_H

#include "pulseloco.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Holds the threads and scratch memory that calls reuse. pulse_cuda_updater_create makes one for
 * device memory. */
typedef struct pulse_updater pulse_updater;

/* If `threads` is 0, it uses as many as this process has cores, up to 8. PULSELOCO_ISA is read
 * here. On failure *updater is NULL. */
PULSE_API pulse_status pulse_updater_create(int threads, pulse_updater **updater);
PULSE_API void pulse_updater_destroy(pulse_updater *updater);

/* A rank's part of a named tensor: a block of it, stored contiguously in row-major order. A call
 * ignores the buffers that it does not use. Those that it does use must not overlap. */
typedef struct pulse_shard {
    const char *name; /* unique in its list */
    float *theta;
    float *local;
    float *momentum;
    float *residual;
    int ndim; /* from 0, for a scalar, to 8 */
    const size_t *shape;
    /* Where the block starts in the whole tensor, and that tensor's shape. Both are NULL if the
     * shard is the whole tensor. */
    const size_t *offsets;
    const size_t *whole_shape;
} pulse_shard;

/* A sparse vector of exact floats, in host memory. It names its tensors and their places, so it is
 * read without theta, and in any sharding. Any bytes are safe to pass. */
typedef struct pulse_update {
    const void *data;
    size_t size;
} pulse_update;

/* Start from PULSE_RULE_INIT. The first three settings are those of pulse_config. */
typedef struct pulse_rule {
    size_t size; /* set by PULSE_RULE_INIT */
    int mantissa_bits;
    float gate_scale;
    float dither;
    /* Chooses the dithered rule's phases, as a rank's number does in a round. Give each site a
     * number of its own, and keep it. */
    uint32_t site;
    int dry_run; /* if not 0, select gives the same update, and writes no buffer */
} pulse_rule;

#define PULSE_RULE_INIT                                                                            \
    { sizeof(pulse_rule), 23, 1.0F, 0, 0, 0 }

typedef struct pulse_selection {
    pulse_update update; /* lasts until the updater's next select, or its end */
    uint64_t entries;
    double residual_norm; /* of the new residual, to 5 digits */
    /* Of theta and of a sample of the momentum, for sites with the same shards to compare. */
    uint64_t fingerprint;
} pulse_selection;

/* Makes this site's update, which names every shard, even one with no entries. `rule` may be NULL
 * for the defaults. `momentum` may be NULL, since only the fingerprint reads it. A shard with no
 * `residual` counts it as 0, and is not written: what it does not send stays in `local`.
 *
 * `local` is checked before anything is written. If the call fails later, for lack of memory or at
 * a theta or residual that is out of range, some elements may have been selected already. That is
 * the same as forgetting their update, and loses nothing. */
PULSE_API pulse_status pulse_select(pulse_updater *updater, const pulse_shard *shards, size_t count,
                                    const pulse_rule *rule, pulse_selection *selection);

/* The updates that one round takes. A site of several ranks may give an update from each, if their
 * shards do not overlap. */
typedef struct pulse_step {
    const pulse_update *updates; /* added up in this order */
    size_t count;
    /* NULL, or a factor for each update, by which its values are multiplied first. */
    const float *scales;
    size_t sites; /* the sum is divided by this */
    float lr;
    float mu;
    /* Those of `updates` that this site selected from `local`, which must be adjacent. own_count
     * is 0 if the round has none. */
    size_t own_first;
    size_t own_count;
} pulse_step;

/* Takes the steps in order, with the bits of one call for each, in one pass over memory. A tensor
 * takes a step if any of that step's updates names it, so a step may be of a fragment of the model.
 * The residual is not used. A reader, which does not train, gives NULL for `local`.
 *
 * Each tensor that an update names must be listed, with the same whole shape, or the result is
 * PULSE_ERROR_MISMATCH. A rank that holds none of a tensor lists an empty shard of it; for that,
 * a scalar is the same as a tensor of shape (1). A damaged update gives PULSE_ERROR_CORRUPT, and so
 * does a value that select could not have sent.
 *
 * All updates are decoded first, into 6 bytes for each entry that falls in these shards. */
PULSE_API pulse_status pulse_apply(pulse_updater *updater, const pulse_shard *shards, size_t count,
                                   const pulse_step *steps, size_t step_count);

/* Moves a site's progress onto other shared weights:
 *
 *     local = onto - scale * ((theta - taken) - local)
 *
 * It is for a site that gets a new theta from others, instead of applying the rounds that led
 * there. `taken` has those of its own updates that these rounds took, if any. onto[i] is the new
 * theta of shards[i]. Only `local` is written. With `onto` NULL it stands for theta, and the call
 * merely scales the progress, as a weighted mean needs before pulse_outer_step. */
PULSE_API pulse_status pulse_rebase(pulse_updater *updater, const pulse_shard *shards, size_t count,
                                    const float *const *onto, float scale,
                                    const pulse_update *taken, size_t taken_count);

/* Takes over the unsent work of a site that has left. departed[i] is its state for shards[i]:
 *
 *     residual += (departed.theta - departed.local) + departed.residual
 *
 * If departed.local is NULL, only its residual is added. Both lists must have the same names and
 * blocks. A sum that is out of range gives PULSE_ERROR_RANGE. */
PULSE_API pulse_status pulse_add_residual(pulse_updater *updater, const pulse_shard *shards,
                                          const pulse_shard *departed, size_t count);

#ifdef __cplusplus
}
#endif

#endif
