/* An update stays in the folder of the round to which it was first offered, and any later round may
 * take it from there. So its age is no reason to remove it. It goes only if a round up to the base
 * has taken it or made it void (offer.h), since no site offers it after that. */
#include "run/prune.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "run/batch.h"
#include "run/round_file.h"
#include "run/snapshot.h"

enum {
    /* Nearly every round has offers, so this many empty folders show where an earlier pruning
     * ended. */
    EMPTY_FOLDERS = 128
};

typedef struct pruning {
    pl_client *client;
    const pl_manifest *manifest;
    uint64_t base;
    uint64_t first; /* the earliest round that is looked at */
    json_t *paths;  /* those that have been listed, and then those to remove */
    /* What the rounds up to the base have done. */
    uint64_t last_end;
    json_t *fragments; /* by round */
    json_t *taken;     /* by tag and fragment, the last round that took such an update */
    json_t *named;     /* the files that later rounds take, or that are on offer */
} pruning;

static const char *path_at(const json_t *paths, size_t index) {
    return json_string_value(json_array_get(paths, index));
}

/* ---- Listing --------------------------------------------------------------------------------- */

static bool take_listing(void *owner, size_t index, const pl_request *reply, pl_error *error) {
    (void)index;
    pruning *self = owner;
    for (size_t i = 0; i < json_array_size(reply->found); i++) {
        const pl_path path = pl_make_path("%s/%s", reply->path.text, path_at(reply->found, i));
        if (!pl_push(self->paths, json_string_nocheck(path.text)))
            return pl_no_memory(error);
    }
    return true;
}

static pl_request ask_for_offers(void *owner, size_t index) {
    return (pl_request){PL_LIST, pl_offers_folder(((pruning *)owner)->first + index)};
}

static bool has_offers_from(const json_t *paths, size_t first) {
    pl_offer offer;
    while (first < json_array_size(paths) && !pl_read_offer_path(path_at(paths, first), &offer))
        first++;
    return first < json_array_size(paths);
}

/* A bucket does not list its folders, so they are tried in turn, from the base backwards. */
static bool list_offers(pruning *self, pl_error *error) {
    self->first = self->base + 1;
    for (bool has_more = true; has_more && self->first > 0;) {
        const size_t before = json_array_size(self->paths);
        const size_t count = PL_MIN(self->first, EMPTY_FOLDERS);
        self->first -= count;
        if (!pl_carry_out_batch(self->client, (pl_batch){count, ask_for_offers, take_listing, self},
                                error))
            return false;
        has_more = has_offers_from(self->paths, before);
    }
    return true;
}

/* ---- What the log needs ---------------------------------------------------------------------- */

static pl_path key_of(uint64_t number, uint64_t fragment) {
    return pl_make_path("%" PRIu64 " %" PRIu64, number, fragment);
}

static pl_request ask_for_round(void *owner, size_t index) {
    return pl_read_document(pl_round_path(((pruning *)owner)->first + 1 + index));
}

/* A round that cannot be read makes nothing void. */
static bool take_round(void *owner, size_t index, const pl_request *reply, pl_error *error) {
    pruning *self = owner;
    const json_t *file = reply->found;
    const uint64_t round = self->first + 1 + index;
    if (reply->error.status != PULSE_OK ||
        !pl_check_round(self->manifest, round, file, &(pl_error){0}))
        return true;
    if (pl_is_end(file)) {
        self->last_end = round <= self->base ? round : self->last_end;
        return true;
    }
    const uint64_t fragment = (uint64_t)pl_fragment_of(self->manifest, file);
    bool is_noted = pl_put(self->fragments, key_of(round, 0).text, pl_count(fragment));
    for (size_t i = 0; is_noted && i < json_array_size(pl_entries_of(file)); i++) {
        const json_t *entry = json_array_get(pl_entries_of(file), i);
        is_noted = round > self->base
                       ? pl_put(self->named, pl_text_in(entry, "file"), json_true())
                       : pl_put(self->taken, key_of(pl_offer_of(entry).tag, fragment).text,
                                pl_count(round));
    }
    return is_noted || pl_no_memory(error);
}

static bool note_open_offers(pruning *self, uint64_t round, pl_error *error) {
    const pl_path folder = pl_offers_folder(round);
    json_t *names = pl_carry_out(self->client, (pl_request){PL_LIST, folder}, error);
    for (size_t i = 0; i < json_array_size(names); i++) {
        pl_offer offer;
        if (pl_read_offer_path(pl_make_path("%s/%s", folder.text, path_at(names, i)).text,
                               &offer) &&
            !pl_put(self->named, pl_update_path(&offer).text, json_true()))
            pl_no_memory(error);
    }
    json_decref(names);
    return error->status == PULSE_OK;
}

static bool is_spent(const pruning *self, const char *path) {
    pl_offer offer;
    if (!pl_read_offer_path(path, &offer) || json_object_get(self->named, path))
        return false;
    const bool is_empty = !pl_has_update(&offer) || strcmp(path, pl_update_path(&offer).text) != 0;
    uint64_t fragment;
    return is_empty || offer.first.basis < self->last_end ||
           (pl_read_count(json_object_get(self->fragments, key_of(offer.first.round, 0).text),
                          &fragment) &&
            offer.first.basis < pl_count_in(self->taken, key_of(offer.tag, fragment).text));
}

/* ---- Removing -------------------------------------------------------------------------------- */

static pl_request ask_to_remove(void *paths, size_t index) {
    return (pl_request){PL_REMOVE, pl_make_path("%s", ((const char **)paths)[index])};
}

static int by_text(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Removes those of the listed paths that are chosen, and empties the list. The earliest go first,
 * so that the next pruning finds what an interrupted one has left. */
static bool remove_listed(pruning *self, bool (*is_chosen)(const pruning *, const char *),
                          uint64_t *removed, pl_error *error) {
    const char **sorted = (const char **)calloc(json_array_size(self->paths) + 1, sizeof *sorted);
    if (!sorted)
        return pl_no_memory(error);
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(self->paths); i++)
        if (is_chosen(self, path_at(self->paths, i)))
            sorted[count++] = path_at(self->paths, i);
    qsort((void *)sorted, count, sizeof *sorted, by_text);
    if (pl_carry_out_batch(self->client, (pl_batch){count, ask_to_remove, NULL, (void *)sorted},
                           error))
        *removed += count;
    free((void *)sorted);
    json_array_clear(self->paths);
    return error->status == PULSE_OK;
}

static pl_path parts_folder(uint64_t round) {
    return pl_make_path("snapshots/%010" PRIu64, round);
}

static pl_request ask_for_indexes(void *owner, size_t index) {
    (void)owner;
    (void)index;
    return (pl_request){PL_LIST, {"snapshots"}, true};
}

static pl_request ask_for_parts(void *owner, size_t index) {
    return (pl_request){PL_LIST, parts_folder(((pruning *)owner)->first + index)};
}

static bool is_earlier_index(const pruning *self, const char *path) {
    pl_snapshot_name name;
    return pl_read_index_path(path, &name) && name.round < self->base;
}

static bool is_part(const pruning *self, const char *path) {
    (void)self;
    pl_snapshot_name name;
    size_t part;
    return sscanf(path, "snapshots/%15" SCNu64 "/%16" SCNx64 "-%15" SCNu64 "-%15" SCNu64 "-%15zu",
                  &name.round, &name.tag, &name.process, &name.rank, &part) == 5 &&
           strcmp(path, pl_part_path(&name, part).text) == 0;
}

/* Indexes go before their parts, so that no reader chooses a snapshot that is half gone. */
static bool remove_indexes(pruning *self, uint64_t *removed, pl_error *error) {
    return pl_carry_out_batch(self->client, (pl_batch){1, ask_for_indexes, take_listing, self},
                              error) &&
           remove_listed(self, is_earlier_index, removed, error);
}

/* Every round's folder is tried, since the parts of an abandoned snapshot have no index. */
static bool remove_parts(pruning *self, uint64_t *removed, pl_error *error) {
    const pl_batch batch = {self->base - self->first, ask_for_parts, take_listing, self};
    return pl_carry_out_batch(self->client, batch, error) &&
           remove_listed(self, is_part, removed, error);
}

static void remove_empty_folders(const pruning *self) {
    for (uint64_t i = 2 * self->first; !self->client->at.is_remote && i <= 2 * self->base; i++) {
        char *path = pl_join(self->client->at.path,
                             (i % 2 ? parts_folder(i / 2) : pl_offers_folder(i / 2)).text);
        if (path)
            rmdir(path);
        free(path);
    }
}

bool pl_prune_run(pl_client *client, const pl_manifest *manifest, uint64_t base, uint64_t latest,
                  pl_pruned *removed, pl_error *error) {
    pruning self = {
        client,        manifest,     base, .paths = json_array(), .fragments = json_object(),
        json_object(), json_object()};
    json_t *offers = NULL;
    if (pl_check_writes(&client->at, error) && list_offers(&self, error) &&
        pl_carry_out_batch(
            client, (pl_batch){latest - self.first, ask_for_round, take_round, &self}, error) &&
        note_open_offers(&self, latest + 1, error)) {
        offers = self.paths;
        self.paths = json_array();
    }
    /* The updates go last, since they show the next pruning how far back to look. */
    if (offers && remove_indexes(&self, &removed->snapshots, error) &&
        remove_parts(&self, &removed->snapshots, error) &&
        (json_array_extend(self.paths, offers) == 0 || pl_no_memory(error)) &&
        remove_listed(&self, is_spent, &removed->updates, error))
        remove_empty_folders(&self);
    json_decref(offers);
    json_decref(self.paths);
    json_decref(self.fragments);
    json_decref(self.taken);
    json_decref(self.named);
    return error->status == PULSE_OK;
}
