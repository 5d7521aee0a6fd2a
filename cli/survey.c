#include "survey.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    LEAST_RECENT = 128,
    MOST_SITE_FILES = 1024,
    MOST_PROBES = 2048, /* rounds read in search of the processes that are not in recent ones */
    LONGEST_ABSENCE = 16
};

static pl_path key_of(uint64_t round) {
    return pl_make_path("%" PRIu64, round);
}

json_t *surveyed_round(const survey *self, uint64_t round) {
    json_t *file = json_object_get(self->rounds, key_of(round).text);
    return json_is_object(file) ? file : NULL;
}

/* Returns NULL if out of memory. */
static site_process *process_of(survey *self, uint64_t tag, uint64_t number) {
    size_t low = 0;
    for (size_t high = self->count; low < high;) {
        const size_t middle = (low + high) / 2;
        site_process *each = &self->processes[middle];
        if (each->tag == tag && each->number == number)
            return each;
        if (each->tag < tag || (each->tag == tag && each->number < number))
            low = middle + 1;
        else
            high = middle;
    }
    site_process *all = realloc(self->processes, (self->count + 1) * sizeof *all);
    if (!all)
        return NULL;
    memmove(all + low + 1, all + low, (self->count++ - low) * sizeof *all);
    all[low] = (site_process){tag, number, .metrics = json_object(), .probe_width = 1};
    self->processes = all;
    return &all[low];
}

/* ---- Rounds ---------------------------------------------------------------------------------- */

typedef struct reading {
    survey *survey;
    json_t *wanted;
} reading;

static void note_entry(site_process *process, const json_t *file, json_t *entry) {
    const uint64_t round = pl_count_in(file, "round");
    const char *name;
    json_t *value;
    json_object_foreach(json_object_get(json_object_get(entry, "report"), "metrics"), name, value) {
        const json_t *known = json_object_get(process->metrics, name);
        if (json_is_number(value) && pl_count_in(known, "round") < round)
            pl_put(process->metrics, name,
                   json_pack("{so sO}", "round", pl_count(round), "value", value));
    }
    if (round < process->round)
        return;
    json_decref(process->entry);
    process->entry = json_incref(entry);
    process->round = round;
    process->time = pl_count_in(file, "time");
}

static uint64_t wanted_at(const reading *job, size_t index) {
    return (uint64_t)json_integer_value(json_array_get(job->wanted, index));
}

static pl_request ask_for_round(void *job, size_t index) {
    return pl_read_document(pl_round_path(wanted_at(job, index)));
}

static bool take_round(void *job, size_t index, const pl_request *reply, pl_error *error) {
    survey *self = ((reading *)job)->survey;
    const uint64_t round = wanted_at(job, index);
    pl_error fault = reply->error;
    const bool is_valid = fault.status == PULSE_OK &&
                          pl_check_round(&self->run->manifest, round, reply->found, &fault);
    if (fault.status == PULSE_ERROR_MISMATCH && round == self->head)
        return pl_fail(error, fault.status, "%s", fault.text);
    json_object_set(self->rounds, key_of(round).text, is_valid ? reply->found : json_false());
    if (!is_valid)
        pl_put(self->unreadable, reply->path.text, json_true());
    for (size_t i = 0; is_valid && i < json_array_size(pl_entries_of(reply->found)); i++) {
        json_t *entry = json_array_get(pl_entries_of(reply->found), i);
        const pl_offer offer = pl_offer_of(entry);
        site_process *process = process_of(self, offer.tag, offer.process);
        if (!process)
            return pl_no_memory(error);
        note_entry(process, reply->found, entry);
    }
    return true;
}

/* Has a round read, unless it has been. Returns whether its file is yet to come. */
static bool want(reading *job, uint64_t round) {
    const json_t *known = json_object_get(job->survey->rounds, key_of(round).text);
    if (known || round == 0 || round > job->survey->head)
        return json_is_null(known);
    pl_put(job->survey->rounds, key_of(round).text, json_null());
    return pl_push(job->wanted, pl_count(round));
}

static bool read_wanted(reading *job, pl_error *error) {
    const size_t count = json_array_size(job->wanted);
    pl_carry_out_batch(&job->survey->run->client, (pl_batch){count, ask_for_round, take_round, job},
                       error);
    for (size_t i = 0; i < count; i++) {
        const pl_path key = key_of(wanted_at(job, i));
        if (json_is_null(json_object_get(job->survey->rounds, key.text)))
            json_object_del(job->survey->rounds, key.text);
    }
    json_array_clear(job->wanted);
    return error->status == PULSE_OK;
}

/* ---- The search for a process's last round --------------------------------------------------- */

static bool is_replaced(const survey *self, size_t index) {
    return index + 1 < self->count && self->processes[index + 1].tag == self->processes[index].tag;
}

/* Wants rounds at doubling distances after the last one known, on a grid that processes share, and
 * then the next few. Returns false if all of those have been read, and so lack the process. */
static bool probe(reading *job, size_t index) {
    const survey *self = job->survey;
    site_process *process = &self->processes[index];
    const uint64_t from = PL_MAX(process->round, pl_count_in(process->joined, "round"));
    const uint64_t patience = LONGEST_ABSENCE + (uint64_t)self->run->manifest.fragments;
    const uint64_t until = is_replaced(self, index) && json_is_object(process[1].joined)
                               ? pl_count_in(process[1].joined, "round") + patience
                               : self->head;
    /* The grid has missed it, as it may a slow site that is in only some rounds. */
    if (process->scanned > 0 && from >= process->scanned)
        process->probe_width = PL_MIN(2 * process->probe_width, LONGEST_ABSENCE);
    process->scanned = 0;
    bool is_waiting = false;
    for (uint64_t stride = LONGEST_ABSENCE; stride <= until; stride *= 2) {
        const uint64_t mark = (from / stride + 1) * stride;
        for (uint64_t round = mark; round < mark + process->probe_width && round <= until; round++)
            is_waiting |= want(job, round);
    }
    if (is_waiting)
        return true;
    for (uint64_t round = from + 1; round <= PL_MIN(from + patience, until); round++)
        is_waiting |= want(job, round);
    process->scanned = is_waiting ? from + 1 : 0;
    return is_waiting;
}

static bool trace_processes(reading *job, bool are_replaced, size_t *budget, pl_error *error) {
    survey *self = job->survey;
    for (;;) {
        for (size_t i = 0; i < self->count; i++)
            if (is_replaced(self, i) == are_replaced && !json_is_null(self->processes[i].joined) &&
                json_array_size(job->wanted) < *budget)
                self->processes[i].is_traced = !probe(job, i);
        const size_t count = json_array_size(job->wanted);
        *budget -= PL_MIN(*budget, count);
        if (count == 0 || !read_wanted(job, error))
            return error->status == PULSE_OK;
    }
}

/* ---- Sites' files ---------------------------------------------------------------------------- */

/* Each process has two files, so a file is known by twice its process's index, plus 1 for "left".
 */
static json_t **site_file(const survey *self, size_t file) {
    return file % 2 ? &self->processes[file / 2].left : &self->processes[file / 2].joined;
}

static pl_request ask_for_site_file(void *job, size_t index) {
    const size_t file = wanted_at(job, index);
    const site_process *process = &((reading *)job)->survey->processes[file / 2];
    return pl_read_document(
        pl_site_path(process->tag, process->number, file % 2 ? "left" : "json"));
}

static bool take_site_file(void *job, size_t index, const pl_request *reply, pl_error *error) {
    (void)error;
    survey *self = ((reading *)job)->survey;
    const bool is_valid = reply->error.status == PULSE_OK;
    *site_file(self, wanted_at(job, index)) = is_valid ? json_incref(reply->found) : json_false();
    return is_valid || pl_put(self->unreadable, reply->path.text, json_true());
}

static bool note_site_file(survey *self, const char *name, pl_error *error) {
    uint64_t tag;
    uint64_t number;
    char kind[8];
    if (sscanf(name, "%16" SCNx64 "-%15" SCNu64 ".%7s", &tag, &number, kind) != 3 ||
        strcmp(name, pl_site_path(tag, number, kind).text + strlen("sites/")) != 0 ||
        (strcmp(kind, "json") != 0 && strcmp(kind, "left") != 0))
        return true;
    site_process *process = process_of(self, tag, number);
    if (!process)
        return pl_no_memory(error);
    json_t **file = strcmp(kind, "left") == 0 ? &process->left : &process->joined;
    *file = *file ? *file : json_null();
    return true;
}

/* Every site's latest process is read, and as many earlier ones as the bound allows. */
static bool read_site_files(reading *job, pl_error *error) {
    survey *self = job->survey;
    json_t *names = pl_carry_out(&self->run->client, (pl_request){PL_LIST, {"sites"}, true}, error);
    for (size_t i = 0; i < json_array_size(names); i++)
        note_site_file(self, json_string_value(json_array_get(names, i)), error);
    json_decref(names);
    for (size_t file = 0; file < 2 * self->count; file++)
        if (json_is_null(*site_file(self, file)) &&
            (!is_replaced(self, file / 2) || json_array_size(job->wanted) < MOST_SITE_FILES))
            pl_push(job->wanted, pl_count(file));
    pl_carry_out_batch(
        &self->run->client,
        (pl_batch){json_array_size(job->wanted), ask_for_site_file, take_site_file, job}, error);
    json_array_clear(job->wanted);
    return error->status == PULSE_OK;
}

/* ---- All of it ------------------------------------------------------------------------------- */

/* The log goes at least as far as a snapshot, so the search for its end starts there. */
static bool find_head_and_snapshot(survey *self, pl_error *error) {
    pulse_run *run = self->run;
    size_t count;
    pl_snapshot_name *names = pl_list_snapshots(&run->client, &count, error);
    for (size_t i = 0; i < count && error->status == PULSE_OK; i++) {
        if (self->snapshot && names[i].round <= pl_count_in(self->snapshot, "round"))
            break;
        pl_error fault = {0};
        json_t *index = pl_fetch_index(&run->client, &run->manifest, names[i], &fault);
        if (index) {
            json_decref(self->snapshot);
            self->snapshot = index;
        } else if (pl_is_damage(&fault)) {
            pl_put(self->unreadable, pl_index_path(&names[i]).text, json_true());
        } else {
            pl_fail(error, fault.status, "%s", fault.text);
        }
    }
    free(names);
    uint64_t head = PL_MAX(self->head, pl_count_in(self->snapshot, "round"));
    if (error->status == PULSE_OK && pl_find_latest_round(&run->client, &head, error))
        self->head = head;
    return error->status == PULSE_OK;
}

static void forget_rounds_before(survey *self, uint64_t first, uint64_t stride) {
    for (void *at = json_object_iter(self->rounds); at;
         at = json_object_iter_next(self->rounds, at)) {
        const uint64_t round = pl_count_in(json_object_iter_value(at), "round");
        if (round < first && (stride == 0 || round % stride != 0))
            json_object_iter_set_new(self->rounds, at, json_true());
    }
}

static bool read_run(reading *job, uint64_t recent, uint64_t spread, pl_error *error) {
    survey *self = job->survey;
    if (!find_head_and_snapshot(self, error))
        return false;
    const uint64_t first = self->head + 1 - PL_MIN(PL_MAX(recent, LEAST_RECENT), self->head);
    /* A power of 3 keeps some of the last look's rounds, and is less likely than an even stride to
     * keep missing a slow site. */
    uint64_t stride = spread > 0;
    while (spread > 0 && first / stride > spread)
        stride *= 3;
    forget_rounds_before(self, first, stride);
    for (uint64_t round = first; round <= self->head; round++)
        want(job, round);
    for (uint64_t round = stride; stride > 0 && round < first; round += stride)
        want(job, round);
    size_t budget = MOST_PROBES;
    if (!read_wanted(job, error) || !read_site_files(job, error) ||
        !trace_processes(job, false, &budget, error) || !trace_processes(job, true, &budget, error))
        return false;
    json_decref(self->offers);
    self->offers = pl_carry_out(&self->run->client,
                                (pl_request){PL_LIST, pl_offers_folder(self->head + 1)}, error);
    return self->offers != NULL;
}

bool update_survey(survey *self, uint64_t recent, uint64_t spread, pl_error *error) {
    if (!self->rounds) {
        self->rounds = json_object();
        self->unreadable = json_object();
    }
    reading job = {self, json_array()};
    pl_lock(&self->run->client);
    const bool is_read = read_run(&job, recent, spread, error);
    pl_unlock(&self->run->client);
    json_decref(job.wanted);
    return is_read;
}

void free_survey(survey *self) {
    for (size_t i = 0; i < self->count; i++) {
        json_decref(self->processes[i].joined);
        json_decref(self->processes[i].left);
        json_decref(self->processes[i].entry);
        json_decref(self->processes[i].metrics);
    }
    free(self->processes);
    json_decref(self->rounds);
    json_decref(self->offers);
    json_decref(self->snapshot);
    json_decref(self->unreadable);
    *self = (survey){0};
}
