/* rounds/N.json, which the site that closes round N creates. */
#ifndef PL_RUN_ROUND_FILE_H
#define PL_RUN_ROUND_FILE_H

#include "run/manifest.h"
#include "run/offer.h"

pl_path pl_round_path(uint64_t round);

/* Checks a document, so that its members may then be read without checks. One of another run gives
 * PULSE_ERROR_MISMATCH. */
bool pl_check_round(const pl_manifest *manifest, uint64_t number, const json_t *round,
                    pl_error *error);

/* Its "updates". A round that ends the run has none. */
static inline json_t *pl_entries_of(const json_t *round) {
    return json_object_get(round, "updates");
}

static inline bool pl_is_end(const json_t *round) {
    return pl_flag_in(round, "end");
}

/* The fragment of a round that takes updates. */
static inline int pl_fragment_of(const pl_manifest *manifest, const json_t *round) {
    return pl_fragment_after(manifest, pl_count_in(round, "count") - 1);
}

/* The offer that an entry's file first was. */
pl_offer pl_offer_of(const json_t *entry);

/* Returns the index of a site's entry, or -1. */
int pl_find_entry(const json_t *round, const char *site);

/* With the lock. Reads and checks one round, and waits for that. */
json_t *pl_fetch_round(pl_client *client, const pl_manifest *manifest, uint64_t number,
                       pl_error *error);

/* With the lock. Sets *latest to the number of the last round, which is at least what it is now. */
bool pl_find_latest_round(pl_client *client, uint64_t *latest, pl_error *error);

#endif
