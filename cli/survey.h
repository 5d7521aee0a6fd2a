/* Learns what a run's sites have done, from a bounded number of its files. */
#ifndef CLI_SURVEY_H
#define CLI_SURVEY_H

#include "run_reader.h"

/* One process that has had a site's name. */
typedef struct site_process {
    uint64_t tag;
    uint64_t number;
    /* Its files in sites/. Each is NULL if it is not listed, and JSON's null until it is read. */
    json_t *joined;
    json_t *left;
    /* The last round in which it was found, or 0, with that round's time and its entry there. */
    uint64_t round;
    uint64_t time;
    json_t *entry;
    json_t *metrics; /* for each name, the last round that had it, and the value */
    /* The search for its last round. */
    uint64_t probe_width; /* in rounds */
    uint64_t scanned;     /* the round after which the next few were last read, plus 1 */
    bool is_traced;       /* it has ended */
} site_process;

/* Start from zeros and a run. */
typedef struct survey {
    pulse_run *run;
    uint64_t head; /* the latest round */
    /* By number in decimal: a round's file, false if it is unreadable, or true once it is old. */
    json_t *rounds;
    site_process *processes; /* sorted by tag, and then by number */
    size_t count;
    json_t *offers;     /* the names in the open round's folder */
    json_t *snapshot;   /* the index of the latest, or NULL */
    json_t *unreadable; /* has the path of each file that is damaged or missing */
} survey;

/* Brings the survey up to date. It then has the last `recent` rounds, and up to `spread` more from
 * all through the log. */
bool update_survey(survey *self, uint64_t recent, uint64_t spread, pl_error *error);
void free_survey(survey *self);

/* Returns NULL unless the survey has that round's file. */
json_t *surveyed_round(const survey *self, uint64_t round);

#endif
