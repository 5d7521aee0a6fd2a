/* A pull in two halves, into slices: what is behind pulse_follower. */
#ifndef PL_FOLLOWER_H
#define PL_FOLLOWER_H

#include "sync/slice_map.h"

struct pulse_follower {
    pulse_sync *sync;
    char *directory;
    bool takes_subset;
    /* The slices are a publisher's snapshot, in whole chunks. Preparing writes them at once, since
     * there is no room for a second copy and their next diff verifies them. */
    bool is_snapshot;
    pl_slice_map map;

    /* If has_digests is set, the slices and margins were last seen at the step with this digest. */
    pl_checkpoint held;
    bool holds_all_chunks; /* there are margins even for the chunks that have no segment */

    bool has_committed;
    bool is_prepared;
    uint64_t next_digest;
    uint64_t next_layout; /* a hash of the prepared step's names, types and shapes */
    bool will_hold_all_chunks;
    bool has_margin_edits; /* a commit leaves them to the next prepare, to keep the pause short */
};

/* These do the work of the public calls with the same names. */
bool pl_follower_prepare(pulse_follower *own, uint64_t step, pulse_sync_report *report,
                         pl_error *error);
bool pl_follower_commit(pulse_follower *own, pl_error *error);

#endif
