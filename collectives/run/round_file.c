#include "run/round_file.h"

#include <float.h>
#include <inttypes.h>

#include "run/update_file.h"

enum {
    PROBES = 12 /* at once, in the search for the last round */
};

pl_path pl_round_path(uint64_t round) {
    return pl_make_path("rounds/%010" PRIu64 ".json", round);
}

static bool is_entry(const json_t *entry, const char *previous_site) {
    const char *site = pl_text_in(entry, "site");
    const json_t *scale = json_object_get(entry, "scale");
    pl_offer offer;
    uint64_t unused;
    return pl_is_site_name(site) && strcmp(previous_site, site) < 0 &&
           pl_read_offer_path(pl_text_in(entry, "file"), &offer) && pl_has_update(&offer) &&
           offer.tag == pl_tag_of(site) && !strchr(pl_text_in(entry, "file"), '.') &&
           pl_read_hex(json_object_get(entry, "check"), &unused) &&
           pl_read_count(json_object_get(entry, "bytes"), &unused) && json_is_number(scale) &&
           json_number_value(scale) >= 0 && json_number_value(scale) <= FLT_MAX;
}

static const char *fault_of(const pl_manifest *manifest, uint64_t number, const json_t *round) {
    const json_t *entries = pl_entries_of(round);
    uint64_t count;
    if (pl_count_in(round, "round") != number ||
        !pl_read_count(json_object_get(round, "count"), &count) || count > number)
        return "its number or its count is wrong";
    if (pl_is_end(round))
        return entries ? "it ends the run, and has updates" : NULL;
    if (count == 0 || json_array_size(entries) == 0 || !pl_has_rates(manifest, round))
        return "it lacks updates or rates";
    for (size_t i = 0; i < json_array_size(entries); i++)
        if (!is_entry(json_array_get(entries, i),
                      pl_text_in(json_array_get(entries, i - 1), "site")))
            return "one of its updates is wrongly named, or out of order";
    return NULL;
}

bool pl_check_round(const pl_manifest *manifest, uint64_t number, const json_t *round,
                    pl_error *error) {
    if (pl_hex_in(round, "run") != manifest->id)
        return pl_fail(error, PULSE_ERROR_MISMATCH,
                       "%s is of another run than run.json was; the run has been replaced",
                       pl_round_path(number).text);
    const char *fault = fault_of(manifest, number, round);
    return !fault || pl_invalid(pl_round_path(number).text, fault, error);
}

pl_offer pl_offer_of(const json_t *entry) {
    pl_offer offer = {0};
    pl_read_offer_path(pl_text_in(entry, "file"), &offer);
    return offer;
}

int pl_find_entry(const json_t *round, const char *site) {
    const json_t *entries = pl_entries_of(round);
    for (size_t i = 0; i < json_array_size(entries); i++)
        if (strcmp(pl_text_in(json_array_get(entries, i), "site"), site) == 0)
            return (int)i;
    return -1;
}

json_t *pl_fetch_round(pl_client *client, const pl_manifest *manifest, uint64_t number,
                       pl_error *error) {
    json_t *round = pl_carry_out(client, pl_read_document(pl_round_path(number)), error);
    if (!round || pl_check_round(manifest, number, round, error))
        return round;
    json_decref(round);
    return NULL;
}

/* Returns the furthest of the rounds 1, 2, 4 and so on after `start` that exists, as a distance. */
static uint64_t probe_after(pl_client *client, uint64_t start, pl_error *error) {
    pl_request *probes[PROBES];
    uint64_t furthest = 0;
    for (int i = 0; i < PROBES; i++)
        probes[i] = pl_submit(client, pl_read_document(pl_round_path(start + (1U << i))));
    for (int i = 0; i < PROBES; i++) {
        pl_error cause = {0};
        if (error->status != PULSE_OK || pl_await(client, probes[i], &cause) ||
            cause.status == PULSE_ERROR_CORRUPT)
            furthest = 1U << i;
        else if (cause.status != PULSE_ERROR_NOT_FOUND)
            pl_fail(error, cause.status, "%s", cause.text);
        pl_release(probes[i]);
    }
    return error->status == PULSE_OK ? furthest : 0;
}

/* In a run that stands still, each jump is shorter than the one before, until the last. */
bool pl_find_latest_round(pl_client *client, uint64_t *latest, pl_error *error) {
    const uint64_t longest = 1U << (PROBES - 1);
    for (uint64_t jump = longest, overtaken = 0; jump > 1 && overtaken < 3;) {
        const uint64_t before = jump;
        *latest += jump = probe_after(client, *latest, error);
        overtaken += jump >= before && jump < longest;
    }
    return error->status == PULSE_OK;
}
