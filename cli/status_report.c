/* A site's report is unchecked, so each value is taken only if it has the right type. */
#include "status_report.h"

#include <math.h>
#include <stdlib.h>

/* A site is silent once it has been away for a few times as long as it needs to answer, and at
 * least for this long. A first inner step may take longer than any other. */
enum {
    PATIENCE = 4,
    LEAST_ROUNDS = 6,
    LEAST_SECONDS = 10,
    FIRST_ROUNDS = 32,
    FIRST_SECONDS = 120,
    TIMED_ROUNDS = 16
};

static const json_t *report_of(const json_t *entry) {
    return json_object_get(entry, "report");
}

static json_t *count_or_null(const json_t *object, const char *key) {
    uint64_t value;
    return pl_read_count(json_object_get(object, key), &value) ? pl_count(value) : json_null();
}

static json_t *seconds_or_null(const json_t *report, const char *key) {
    const double seconds = pl_number_in(report, key);
    return json_is_number(json_object_get(report, key)) && seconds >= 0 ? json_real(seconds)
                                                                        : json_null();
}

static json_t *outer_step(const survey *seen, const json_t *round) {
    return pl_count(pl_count_in(round, "count") / (uint64_t)seen->run->manifest.fragments);
}

/* ---- Rounds ---------------------------------------------------------------------------------- */

static json_t *describe_update(const json_t *entry) {
    json_t *metrics = json_object();
    const char *name;
    json_t *value;
    json_object_foreach(json_object_get(report_of(entry), "metrics"), name, value) {
        if (json_is_number(value))
            json_object_set(metrics, name, value);
    }
    return json_pack("{ss so so so so so}", "site", pl_text_in(entry, "site"), "process",
                     pl_count(pl_offer_of(entry).process), "bytes", count_or_null(entry, "bytes"),
                     "inner_steps", count_or_null(report_of(entry), "inner_steps"), "step_seconds",
                     seconds_or_null(report_of(entry), "step_seconds"), "metrics", metrics);
}

static json_t *describe_round(const survey *seen, const json_t *round) {
    json_t *updates = json_array();
    for (size_t i = 0; i < json_array_size(pl_entries_of(round)); i++)
        pl_push(updates, describe_update(json_array_get(pl_entries_of(round), i)));
    return json_pack("{so so so sb so}", "round", count_or_null(round, "round"), "outer_step",
                     outer_step(seen, round), "time", count_or_null(round, "time"), "is_end",
                     pl_is_end(round), "updates", updates);
}

static int by_round(const void *a, const void *b) {
    const uint64_t left = pl_count_in(*(json_t *const *)a, "round");
    const uint64_t right = pl_count_in(*(json_t *const *)b, "round");
    return (left > right) - (left < right);
}

static int by_name(const void *a, const void *b) {
    return strcmp(pl_text_in(*(json_t *const *)a, "name"), pl_text_in(*(json_t *const *)b, "name"));
}

/* Takes over the array. Returns NULL if out of memory. */
static json_t *sorted(json_t *array, int (*compare)(const void *, const void *)) {
    const size_t count = json_array_size(array);
    json_t **items = (json_t **)calloc(count + 1, sizeof(json_t *));
    json_t *result = items ? json_array() : NULL;
    for (size_t i = 0; items && i < count; i++)
        items[i] = json_array_get(array, i);
    if (items)
        qsort((void *)items, count, sizeof(json_t *), compare);
    for (size_t i = 0; items && i < count; i++)
        json_array_append(result, items[i]);
    free((void *)items);
    json_decref(array);
    return result;
}

static json_t *describe_rounds(const survey *seen, uint64_t recent) {
    json_t *rounds = json_array();
    const char *key;
    json_t *round;
    json_object_foreach(seen->rounds, key, round) {
        if (json_is_object(round) && seen->head - pl_count_in(round, "round") < recent)
            pl_push(rounds, describe_round(seen, round));
    }
    return sorted(rounds, by_round);
}

/* The latest round whose file could be read, or NULL. */
static const json_t *last_readable(const survey *seen) {
    const json_t *round = NULL;
    for (uint64_t back = 0; !round && back < PL_MIN(seen->head, TIMED_ROUNDS); back++)
        round = surveyed_round(seen, seen->head - back);
    return round;
}

/* The seconds that a round has lately taken. Times are whole seconds, so this errs upwards. The
 * longest gap is left out, since the run may have stood still. */
static double pace_of(const survey *seen) {
    double sum = 0;
    double longest = 0;
    int gaps = 0;
    for (uint64_t back = 0; back < PL_MIN(seen->head, TIMED_ROUNDS); back++) {
        const json_t *round = surveyed_round(seen, seen->head - back);
        const json_t *before = surveyed_round(seen, seen->head - back - 1);
        if (!round || !before || pl_is_end(before))
            continue;
        const double gap =
            fmax((double)pl_count_in(round, "time") - (double)pl_count_in(before, "time"), 0);
        sum += gap;
        longest = fmax(longest, gap);
        gaps++;
    }
    return gaps > 1 ? (sum - longest + 1) / (gaps - 1) : sum + 1;
}

/* ---- Sites ----------------------------------------------------------------------------------- */

static uint64_t last_seen(const site_process *process) {
    const uint64_t noted =
        PL_MAX(pl_count_in(process->joined, "time"), pl_count_in(process->left, "time"));
    return PL_MAX(process->time, noted);
}

static const char *state_of(const survey *seen, const site_process *process, uint64_t now) {
    if (process->left || pl_flag_in(process->entry, "has_left"))
        return pl_flag_in(process->left, "has_finished") ? "finished" : "left";
    const uint64_t since = PL_MAX(process->round, pl_count_in(process->joined, "round"));
    const double missed = (double)(seen->head - PL_MIN(since, seen->head));
    const json_t *report = report_of(process->entry);
    const double answer =
        fmax(pl_number_in(report, "step_seconds") + pl_number_in(report, "link_seconds"), 0);
    const double pace = pace_of(seen);
    const double seconds = PATIENCE * (fmax(pace, pl_number_in(report, "round_seconds")) + answer) +
                           (process->entry ? LEAST_SECONDS : FIRST_SECONDS);
    const double rounds = pl_is_end(last_readable(seen)) ? 1
                          : process->entry               ? LEAST_ROUNDS + PATIENCE * answer / pace
                                                         : FIRST_ROUNDS;
    return missed > rounds || (double)now > (double)last_seen(process) + seconds ? "silent"
                                                                                 : "training";
}

static json_t *sum_of(const site_process *processes, size_t count, const char *key) {
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum = PL_MIN(sum + pl_count_in(report_of(processes[i].entry), key), PL_COUNT_LIMIT);
    return pl_count(sum);
}

static json_t *idle_share(const json_t *report) {
    const double share = pl_number_in(report, "idle_seconds") / pl_number_in(report, "seconds");
    return json_is_number(json_object_get(report, "idle_seconds")) && isfinite(share) && share >= 0
               ? json_real(fmin(share, 1))
               : json_null();
}

static json_t *latest_metrics(const site_process *processes, size_t count) {
    json_t *metrics = json_object();
    for (size_t i = 0; i < count; i++) {
        const char *name;
        json_t *latest;
        json_object_foreach(processes[i].metrics, name, latest) {
            json_object_set(metrics, name, json_object_get(latest, "value"));
        }
    }
    return metrics;
}

static bool has_offered(const survey *seen, const site_process *process) {
    for (size_t i = 0; i < json_array_size(seen->offers); i++) {
        const pl_path path = pl_make_path("%s/%s", pl_offers_folder(seen->head + 1).text,
                                          json_string_value(json_array_get(seen->offers, i)));
        pl_offer offer;
        if (pl_read_offer_path(path.text, &offer) && pl_has_update(&offer) &&
            offer.tag == process->tag && offer.process == process->number &&
            offer.place.basis >= process->round)
            return true;
    }
    return false;
}

static json_t *describe_process(const site_process *process) {
    return json_pack("{so so so so so}", "process", pl_count(process->number), "joined_round",
                     count_or_null(process->joined, "round"), "joined_time",
                     count_or_null(process->joined, "time"), "last_round",
                     process->round ? pl_count(process->round) : json_null(), "left_time",
                     count_or_null(process->left, "time"));
}

/* Returns NULL if no file that can be read has the site's name. */
static json_t *describe_site(const survey *seen, const site_process *processes, size_t count,
                             uint64_t now) {
    const site_process *current = &processes[count - 1];
    const site_process *heard = current; /* the one that was in a round last */
    const char *name = NULL;
    uint64_t time = 0;
    bool is_partial = false;
    json_t *all = json_array();
    for (const site_process *each = processes; each <= current; each++) {
        const char *own = pl_text_in(each->entry ? each->entry : each->joined, "site");
        name = pl_tag_of(own) == each->tag ? own : name;
        heard = each->round > heard->round ? each : heard;
        time = PL_MAX(time, last_seen(each));
        is_partial |= !each->is_traced;
        pl_push(all, describe_process(each));
    }
    const json_t *report = report_of(heard->entry);
    return json_pack(
        "{ss ss so so sb so so so so sb so so so so so}", "name", name, "state",
        state_of(seen, current, now), "last_seen", time ? pl_count(time) : json_null(),
        "last_round", heard->round ? pl_count(heard->round) : json_null(), "has_offered",
        has_offered(seen, current), "ranks", count_or_null(current->joined, "ranks"), "inner_steps",
        sum_of(processes, count, "all_inner_steps"), "bytes_sent", sum_of(processes, count, "sent"),
        "bytes_received", sum_of(processes, count, "received"), "is_partial", is_partial,
        "idle_share", idle_share(report), "step_seconds", seconds_or_null(report, "step_seconds"),
        "update_bytes", count_or_null(heard->entry, "bytes"), "metrics",
        latest_metrics(processes, count), "processes", all);
}

static json_t *describe_sites(const survey *seen, uint64_t now) {
    json_t *sites = json_array();
    for (size_t first = 0, end = 0; first < seen->count; first = end) {
        while (end < seen->count && seen->processes[end].tag == seen->processes[first].tag)
            end++;
        pl_push(sites, describe_site(seen, seen->processes + first, end - first, now));
    }
    return sorted(sites, by_name);
}

json_t *report_status(const survey *seen, uint64_t recent, uint64_t now) {
    const pl_manifest *manifest = &seen->run->manifest;
    const json_t *last = last_readable(seen);
    json_t *unreadable = json_array();
    for (void *at = json_object_iter(seen->unreadable); at;
         at = json_object_iter_next(seen->unreadable, at))
        pl_push(unreadable, json_string(json_object_iter_key(at)));
    json_t *snapshot =
        seen->snapshot ? json_pack("{so so so}", "round", count_or_null(seen->snapshot, "round"),
                                   "outer_step", outer_step(seen, seen->snapshot), "bytes",
                                   count_or_null(seen->snapshot, "bytes"))
                       : json_null();
    return json_pack("{so so si sb so so so so so}", "round", pl_count(seen->head), "outer_step",
                     outer_step(seen, last), "fragments", manifest->fragments, "has_ended",
                     pl_is_end(surveyed_round(seen, seen->head)), "time",
                     count_or_null(last, "time"), "snapshot", snapshot, "sites",
                     describe_sites(seen, now), "rounds", describe_rounds(seen, recent),
                     "unreadable", unreadable);
}
