/* An updater on the GPU, and one on the host to compare it with. */
#ifndef UPDATERS_H
#define UPDATERS_H

#include "fixture.h"

enum {
    CUT_SHARDS = 3
};

/* A trainer's buffers as shards "a", which has 1,000 elements, "b", which is empty, and "c". */
typedef struct cut_trainer {
    trainer buffers;
    size_t counts[CUT_SHARDS];
    pulse_shard shards[CUT_SHARDS];
    pulse_updater *updater;
} cut_trainer;

/* Both start with the same bits. */
typedef struct twins {
    cut_trainer host;
    cut_trainer device;
    float *pinned; /* the device's theta, momentum and residual if they are offloaded, or NULL */
} twins;

/* The calling thread must have taken a GPU. */
twins *make_twins(size_t count, bool offloads, const pulse_cuda_allocator *allocator);
void free_twins(twins *self);

/* Makes the device's buffers those of the host again, or the other way round. */
void send_twin(twins *self);
void fetch_twin(twins *self);
bool twins_match(twins *self);

/* Device memory or pinned memory, at random. */
void *allocate_anywhere(size_t size);
void release_anywhere(void *memory);

/* Makes a GPU's updater work on at most two chunks, and few entries, at a time. */
void shrink_windows(pulse_updater *updater);

typedef enum update_call {
    CALL_SELECT,
    CALL_APPLY,
    CALL_REBASE,
    CALL_ADD_RESIDUAL,
    UPDATE_CALLS
} update_call;

/* Makes a call with the default rule. Apply and rebase take `update` as the site's own. `grad` and
 * `out` stand for the new theta, and for a departed site's weights. */
pulse_status call_updater(const cut_trainer *self, update_call call, pulse_update update);

/* The host's update, from a dry run. It lasts until the host selects again. */
pulse_update host_update(const twins *self);

#endif
