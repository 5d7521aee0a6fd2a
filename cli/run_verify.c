/* Implements `pulseloco verify` for a run. It first checks each file of the log, so that it can
 * name all that are damaged, and then replays the stretches that are whole. */
#include <stdlib.h>

#include "messages.h"
#include "run_commands.h"
#include "run_model.h"

enum {
    ROUNDS_AT_ONCE = 256
};

typedef struct verifier {
    const request *asked;
    pulse_run *run;
    pl_snapshot_name *snapshots; /* the latest first */
    size_t snapshot_count;
    uint64_t latest;
    size_t faults;
    pl_store bad_rounds; /* those that cannot be replayed, as uint64_t in ascending order */
    /* The rounds that are being checked, and for each of their updates its round and its entry. */
    uint64_t first;
    bool is_bad[ROUNDS_AT_ONCE];
    json_t *updates;
    /* Replay has brought the model to this round, if the model is open. */
    run_model model;
    uint64_t reached;
} verifier;

/* Counts a fault of the run. Any other failure ends the command. */
static bool note_fault(verifier *self, const pl_error *fault, pl_error *error) {
    if (!pl_is_damage(fault))
        return pl_fail(error, fault->status, "%s", fault->text);
    print_error("%s", fault->text);
    self->faults++;
    return true;
}

static uint64_t earliest_snapshot(const verifier *self) {
    return self->snapshot_count > 0 ? self->snapshots[self->snapshot_count - 1].round : 0;
}

/* ---- The log's files ------------------------------------------------------------------------- */

static pl_error fault_of(const pl_request *reply) {
    pl_error fault = {0};
    if (reply->error.status != PULSE_ERROR_NOT_FOUND)
        return reply->error;
    pl_fail(&fault, PULSE_ERROR_NOT_FOUND, "%s is missing", reply->path.text);
    return fault;
}

static pl_request ask_for_round(void *owner, size_t index) {
    return pl_read_document(pl_round_path(((verifier *)owner)->first + index));
}

static bool take_round(void *owner, size_t index, const pl_request *reply, pl_error *error) {
    verifier *self = owner;
    pl_error fault = fault_of(reply);
    self->is_bad[index] =
        fault.status != PULSE_OK ||
        !pl_check_round(&self->run->manifest, self->first + index, reply->found, &fault);
    if (self->is_bad[index])
        return note_fault(self, &fault, error);
    for (size_t i = 0; i < json_array_size(pl_entries_of(reply->found)); i++)
        pl_push(self->updates, json_pack("{sO sO}", "round", reply->found, "entry",
                                         json_array_get(pl_entries_of(reply->found), i)));
    return true;
}

static const json_t *update_at(const verifier *self, size_t index, const char *key) {
    return json_object_get(json_array_get(self->updates, index), key);
}

static bool examine_update(pl_request *reply) {
    const pulse_run *run = reply->owner;
    const char *path = reply->path.text;
    json_decref(reply->found);
    reply->found = pl_open_update_file(&run->manifest, path, reply->bytes, &reply->error);
    return reply->found && pl_validate_update_file(&run->manifest, run->log.kernels, path,
                                                   reply->found, reply->bytes, &reply->error);
}

static pl_request ask_for_update(void *owner, size_t index) {
    const verifier *self = owner;
    const json_t *entry = update_at(self, index, "entry");
    return (pl_request){PL_READ,
                        pl_make_path("%s", pl_text_in(entry, "file")),
                        true,
                        pl_count_in(entry, "bytes"),
                        .examine = examine_update,
                        .owner = self->run};
}

static bool take_update(void *owner, size_t index, const pl_request *reply, pl_error *error) {
    verifier *self = owner;
    const json_t *round = update_at(self, index, "round");
    const uint64_t number = pl_count_in(round, "round");
    pl_error fault = fault_of(reply);
    if (fault.status == PULSE_OK &&
        (pl_hex_in(reply->found, "check") != pl_hex_in(update_at(self, index, "entry"), "check") ||
         pl_count_in(reply->found, "fragment") !=
             (uint64_t)pl_fragment_of(&self->run->manifest, round)))
        pl_invalid(reply->path.text, "it is not the file that its round took", &fault);
    const bool is_pruned =
        fault.status == PULSE_ERROR_NOT_FOUND && number <= earliest_snapshot(self);
    if (fault.status == PULSE_OK || is_pruned)
        return true;
    self->is_bad[number - self->first] = true;
    return note_fault(self, &fault, error);
}

static bool check_rounds(verifier *self, size_t count, pl_error *error) {
    pl_client *client = &self->run->client;
    self->updates = json_array();
    bool done =
        pl_carry_out_batch(client, (pl_batch){count, ask_for_round, take_round, self}, error) &&
        pl_carry_out_batch(
            client, (pl_batch){json_array_size(self->updates), ask_for_update, take_update, self},
            error);
    json_decref(self->updates);
    for (uint64_t round = self->first; done && round < self->first + count; round++)
        done = !self->is_bad[round - self->first] ||
               pl_store_append(&self->bad_rounds, &round, sizeof round, error);
    return done;
}

/* A listing also finds the rounds that follow a missing one. */
static bool find_extent(verifier *self, pl_error *error) {
    pl_client *client = &self->run->client;
    self->snapshots = pl_list_snapshots(client, &self->snapshot_count, error);
    json_t *names = self->snapshots
                        ? pl_carry_out(client, (pl_request){PL_LIST, {"rounds"}, true}, error)
                        : NULL;
    if (!names)
        return false;
    uint64_t furthest = self->snapshot_count > 0 ? self->snapshots->round : 0;
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        const uint64_t round = strtoull(name, NULL, 10);
        if (strcmp(name, pl_round_path(round).text + strlen("rounds/")) == 0)
            furthest = PL_MAX(furthest, round);
    }
    /* A stray file with a huge number must not make it look for every round before. */
    self->latest = PL_MIN(furthest, json_array_size(names) + ROUNDS_AT_ONCE);
    json_decref(names);
    if (self->latest < furthest) {
        print_error("a file is of round %" PRIu64 ", and most rounds before it are missing",
                    furthest);
        self->faults++;
    }
    return true;
}

static bool check_log(verifier *self, pl_error *error) {
    pl_lock(&self->run->client);
    bool done = find_extent(self, error);
    for (self->first = 1; done && self->first <= self->latest; self->first += ROUNDS_AT_ONCE)
        done = check_rounds(self, PL_MIN(self->latest + 1 - self->first, ROUNDS_AT_ONCE), error);
    pl_unlock(&self->run->client);
    return done;
}

/* ---- Replay ---------------------------------------------------------------------------------- */

/* Replays up to `goal`, and closes the model if it cannot get there. */
static bool replay(verifier *self, uint64_t goal, pl_error *error) {
    const uint64_t *bad = (const uint64_t *)self->bad_rounds.data;
    uint64_t last = goal;
    for (size_t i = 0; i < self->bad_rounds.size / sizeof *bad; i++)
        last = bad[i] > self->reached ? PL_MIN(last, bad[i] - 1) : last;
    pl_error fault = {0};
    if (self->model.run && last > self->reached)
        replay_to(&self->model, self->asked, last, 0, &fault);
    if (fault.status != PULSE_OK || last < goal)
        close_run_model(&self->model);
    self->reached = goal;
    return fault.status == PULSE_OK || note_fault(self, &fault, error);
}

static bool compare(const run_model *own, const pl_loaded_snapshot *loaded, pl_snapshot_name name,
                    pl_error *fault) {
    const pl_manifest *manifest = &own->run->manifest;
    const char *differing = NULL;
    for (size_t i = 0; i < manifest->tensor_count && !differing; i++) {
        const pulse_shard *shard = &own->tensors[i].shard;
        const size_t bytes = manifest->tensors[i].count * sizeof(float);
        if (memcmp(shard->theta, loaded->theta[i], bytes) != 0 ||
            memcmp(shard->momentum, loaded->momentum[i], bytes) != 0)
            differing = shard->name;
    }
    if (!differing && memcmp(own->run->buffers.shared, loaded->buffers,
                             manifest->buffer_elements * sizeof(float)) != 0)
        differing = "the buffers";
    return !differing ||
           pl_fail(fault, PULSE_ERROR_CORRUPT, "%s differs from the log's replay, in %.120s",
                   pl_index_path(&name).text, differing);
}

static bool compare_snapshot(run_model *own, const json_t *index, pl_snapshot_name name,
                             pl_error *fault) {
    pulse_run *run = own->run;
    pl_loaded_snapshot loaded = {0};
    const bool is_same = pl_load_snapshot(&run->client, &run->ranks, &run->manifest, &run->model,
                                          index, false, &loaded, fault) &&
                         compare(own, &loaded, name, fault);
    pl_free_loaded_snapshot(&loaded);
    return is_same;
}

/* A model that has been replayed to the snapshot's round is compared with it. Without one, replay
 * starts there. */
static bool check_snapshot(verifier *self, pl_snapshot_name name, pl_error *error) {
    pl_error fault = {0};
    pl_client *client = &self->run->client;
    const pl_manifest *manifest = &self->run->manifest;
    pl_lock(client);
    json_t *index = pl_fetch_index(client, manifest, name, &fault);
    /* Replay would pass over a damaged snapshot in silence, and start from an earlier one. */
    const bool starts = index && !self->model.run &&
                        pl_check_snapshot(client, manifest, self->run->log.kernels, index, &fault);
    pl_unlock(client);
    if (index && self->model.run)
        compare_snapshot(&self->model, index, name, &fault);
    else if (starts && !(open_run_model(&self->model, self->asked, &fault) &&
                         replay_to(&self->model, self->asked, name.round, 0, &fault)))
        close_run_model(&self->model);
    json_decref(index);
    return fault.status == PULSE_OK || note_fault(self, &fault, error);
}

static bool check_replay(verifier *self, pl_error *error) {
    for (size_t i = self->snapshot_count; i-- > 0;)
        if (self->snapshots[i].round <= self->latest &&
            !(replay(self, self->snapshots[i].round, error) &&
              check_snapshot(self, self->snapshots[i], error)))
            return false;
    return replay(self, self->latest, error);
}

static bool was_pruned_meanwhile(verifier *self) {
    size_t count;
    pl_lock(&self->run->client);
    pl_snapshot_name *names = pl_list_snapshots(&self->run->client, &count, &(pl_error){0});
    pl_unlock(&self->run->client);
    const bool was_pruned =
        count > 0 && self->snapshot_count > 0 && names[count - 1].round > earliest_snapshot(self);
    free(names);
    return was_pruned;
}

static bool conclude(verifier *self, pl_error *error) {
    const char *path = self->asked->paths[0];
    if (self->faults > 0 && was_pruned_meanwhile(self))
        return pl_fail(error, PULSE_ERROR_CONFLICT, "%s was pruned meanwhile; verify it again",
                       pl_brief(path));
    if (self->faults > 0)
        return pl_fail(error, PULSE_ERROR_CORRUPT, "%s has %zu fault%s", pl_brief(path),
                       self->faults, self->faults == 1 ? "" : "s");
    if (self->snapshot_count == 0)
        return pl_fail(error, PULSE_ERROR_NOT_FOUND,
                       "the files of %s are whole, but it has no snapshot to replay them from",
                       pl_brief(path));
    print_info(self->asked, "%s is whole, from round %" PRIu64 " to round %" PRIu64, path,
               earliest_snapshot(self), self->latest);
    return true;
}

bool verify_run(pulse_sync *sync, const request *asked, pl_error *error) {
    (void)sync;
    if (asked->paths[1])
        return pl_fail(error, PULSE_ERROR_ARGUMENT,
                       "only a chain can say which step a checkpoint is; give a run alone");
    verifier self = {asked};
    const bool done = open_run(asked, &self.run, error) && check_log(&self, error) &&
                      check_replay(&self, error) && conclude(&self, error);
    close_run_model(&self.model);
    pulse_run_destroy(self.run);
    pl_store_close(&self.bad_rounds);
    free(self.snapshots);
    return done;
}
