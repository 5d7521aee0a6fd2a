/* Checks that all ranks are making the same call, and reports one rank's failure on all. */
#ifndef PL_AGREEMENT_H
#define PL_AGREEMENT_H

#include "comm/comm.h"

/* Opens the channel, with this rank's call header from comm->headers as its opening. */
void pl_open_with_header(pulse_comm *comm);

/* Call this once all openings have arrived. It reads the other ranks' headers into comm->headers.
 * If they differ, it sets the channel's error, which names the first field that differs and a rank
 * that stands out. */
bool pl_compare_headers(pulse_comm *comm);

/* Call this after a round has failed. If the ranks differed, all adopt the highest round number, so
 * that a mismatch in it is reported only once. Weights that really differ are still caught by their
 * fingerprint. */
void pl_agree_on_round_number(pulse_comm *comm);

/* If the open round's abort has been asked for, this sets the channel's error and returns true. */
bool pl_fail_if_aborted(pulse_comm *comm);

/* Call this once the open round has all that it needs. Returns whether it voted. */
bool pl_vote_yes_unless_held(pulse_comm *comm);

/* Collective, in place of whichever collective the other ranks are in. Every rank's call
 * then fails with this status and message, or with those of a lower rank that has failed too. */
pulse_status pl_fail_on_all_ranks(pulse_comm *comm, pulse_status status, const char *message);

/* Two ranks whose values differ. `usual` has the most common value, and `odd` has another. */
typedef struct pl_mismatch {
    int odd;
    int usual;
} pl_mismatch;

/* Compares one value of `size` bytes from each rank. The values lie `stride` bytes apart. Returns
 * true, and sets *found, if any differ. */
bool pl_find_mismatch(const void *values, size_t size, size_t stride, int ranks,
                      pl_mismatch *found);

#endif
