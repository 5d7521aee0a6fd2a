#include "status_text.h"

#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <wchar.h>

#include "messages.h"

typedef struct cell {
    char text[48];
} cell;

static cell show_bytes(const json_t *count) {
    cell shown = {"-"};
    double value = json_number_value(count);
    int unit = 0;
    for (; value >= 999.95 && unit < 5; unit++)
        value /= 1000;
    if (json_is_number(count))
        snprintf(shown.text, sizeof shown.text, unit ? "%.1f %cB" : "%.0f B", value,
                 " kMGTP"[unit]);
    return shown;
}

static cell show_age(const json_t *time, uint64_t now) {
    cell shown = {"-"};
    const uint64_t age = now - PL_MIN(now, (uint64_t)json_integer_value(time));
    const int unit = age < 120 ? 0 : age < 7200 ? 1 : age < 172800 ? 2 : 3;
    if (json_is_integer(time))
        snprintf(shown.text, sizeof shown.text, "%" PRIu64 " %s ago",
                 age / (uint64_t[]){1, 60, 3600, 86400}[unit],
                 (const char *[]){"s", "min", "h", "days"}[unit]);
    return shown;
}

static cell show_time(const json_t *time) {
    cell shown = {"-"};
    struct tm parts;
    if (json_is_integer(time) && gmtime_r(&(time_t){(time_t)json_integer_value(time)}, &parts))
        strftime(shown.text, sizeof shown.text, "%Y-%m-%dT%H:%M:%SZ", &parts);
    return shown;
}

static cell show_number(const json_t *number, double scale, int decimals, const char *unit) {
    cell shown = {"-"};
    if (json_is_number(number))
        snprintf(shown.text, sizeof shown.text, "%.*f%s", decimals,
                 scale * json_number_value(number), unit);
    return shown;
}

/* The columns that a site's name takes in a terminal. */
static int width_of(const char *site) {
    char name[PL_LONGEST_SITE + 1];
    wchar_t wide[sizeof name];
    snprintf(name, sizeof name, "%s", site);
    pl_make_printable(name);
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0);
    locale_t before = uselocale(utf8);
    const size_t count = mbstowcs(wide, name, sizeof name);
    const int width = count < sizeof name ? wcswidth(wide, count) : -1;
    uselocale(before);
    if (utf8)
        freelocale(utf8);
    return width < 0 ? (int)strlen(name) : width;
}

static void print_site(const json_t *site, int width, uint64_t now) {
    const char *name = pl_text_in(site, "name");
    print_text(name);
    printf("%*s  %-8s%12s%9s%13s%10s%10s%7s%10s", width - width_of(name), "",
           pl_text_in(site, "state"), show_age(json_object_get(site, "last_seen"), now).text,
           show_number(json_object_get(site, "last_round"), 1, 0, "").text,
           show_number(json_object_get(site, "inner_steps"), 1, 0,
                       pl_flag_in(site, "is_partial") ? "+" : "")
               .text,
           show_bytes(json_object_get(site, "bytes_sent")).text,
           show_bytes(json_object_get(site, "bytes_received")).text,
           show_number(json_object_get(site, "idle_share"), 100, 1, "%").text,
           show_bytes(json_object_get(site, "update_bytes")).text);
    json_t *value;
    json_object_foreach(json_object_get(site, "metrics"), name, value) {
        fputs("  ", stdout);
        print_text(name);
        printf("=%.5g", json_number_value(value));
    }
    putchar('\n');
}

static void print_sites(const json_t *sites, uint64_t now) {
    int width = (int)strlen("site");
    for (size_t i = 0; i < json_array_size(sites); i++)
        width = PL_MAX(width, width_of(pl_text_in(json_array_get(sites, i), "name")));
    printf("\n%-*s  %-8s%12s%9s%13s%10s%10s%7s%10s  metrics\n", width, "site", "state", "last seen",
           "round", "inner steps", "sent", "received", "idle", "update");
    for (size_t i = 0; i < json_array_size(sites); i++)
        print_site(json_array_get(sites, i), width, now);
}

static void print_rounds_after(const json_t *status, uint64_t earlier) {
    const json_t *rounds = json_object_get(status, "rounds");
    for (size_t i = 0; i < json_array_size(rounds); i++) {
        const json_t *round = json_array_get(rounds, i);
        const json_t *updates = json_object_get(round, "updates");
        if (pl_count_in(round, "round") <= earlier)
            continue;
        printf("%7" PRIu64 "%12" PRIu64 "  %-20s  %s", pl_count_in(round, "round"),
               pl_count_in(round, "outer_step"), show_time(json_object_get(round, "time")).text,
               pl_flag_in(round, "is_end") ? "(ends the run)" : "");
        for (size_t k = 0; k < json_array_size(updates); k++) {
            const json_t *update = json_array_get(updates, k);
            fputs(k > 0 ? ", " : "", stdout);
            print_text(pl_text_in(update, "site"));
            printf(" (%s)", show_number(json_object_get(update, "inner_steps"), 1, 0, "").text);
        }
        putchar('\n');
    }
}

static void print_summary(const json_t *status, uint64_t now) {
    const json_t *snapshot = json_object_get(status, "snapshot");
    const json_t *sites = json_object_get(status, "sites");
    const uint64_t round = pl_count_in(status, "round");
    if (round == 0)
        puts("no round has closed yet");
    else
        printf("round %" PRIu64 ", outer step %" PRIu64 ": %s %s\n", round,
               pl_count_in(status, "outer_step"),
               pl_flag_in(status, "has_ended") ? "the run ended" : "the round closed",
               show_age(json_object_get(status, "time"), now).text);
    size_t offers = 0;
    for (size_t i = 0; i < json_array_size(sites); i++) {
        if (!pl_flag_in(json_array_get(sites, i), "has_offered"))
            continue;
        if (offers++ == 0)
            printf("round %" PRIu64 " is open, with updates from", round + 1);
        fputs(offers > 1 ? ", " : " ", stdout);
        print_text(pl_text_in(json_array_get(sites, i), "name"));
    }
    fputs(offers > 0 ? "\n" : "", stdout);
    if (json_is_object(snapshot))
        printf("the latest snapshot is of round %" PRIu64 ", and has %s\n",
               pl_count_in(snapshot, "round"), show_bytes(json_object_get(snapshot, "bytes")).text);
    else
        puts("there is no snapshot");
    const json_t *unreadable = json_object_get(status, "unreadable");
    if (json_array_size(unreadable) > 0)
        printf("%s%s cannot be read; see pulseloco verify\n",
               json_string_value(json_array_get(unreadable, 0)),
               json_array_size(unreadable) > 1 ? " and other files" : "");
}

void print_status(const json_t *status, uint64_t now) {
    print_summary(status, now);
    print_sites(json_object_get(status, "sites"), now);
    printf("\n%7s%12s  %-20s  sites (inner steps)\n", "round", "outer step", "time");
    print_rounds_after(status, 0);
}

static const json_t *find_site(const json_t *status, const char *name) {
    const json_t *sites = json_object_get(status, "sites");
    for (size_t i = 0; i < json_array_size(sites); i++)
        if (strcmp(pl_text_in(json_array_get(sites, i), "name"), name) == 0)
            return json_array_get(sites, i);
    return NULL;
}

void print_status_changes(const json_t *status, const json_t *before) {
    const json_t *sites = json_object_get(status, "sites");
    print_rounds_after(status, pl_count_in(before, "round"));
    for (size_t i = 0; i < json_array_size(sites); i++) {
        const json_t *site = json_array_get(sites, i);
        const json_t *earlier = find_site(before, pl_text_in(site, "name"));
        const char *state = pl_text_in(site, "state");
        const bool has_joined = json_array_size(json_object_get(site, "processes")) >
                                json_array_size(json_object_get(earlier, "processes"));
        if (!has_joined && strcmp(state, pl_text_in(earlier, "state")) == 0)
            continue;
        fputs("site ", stdout);
        print_text(pl_text_in(site, "name"));
        printf("%s %s %s\n", has_joined ? " has joined, and" : "",
               strcmp(state, "left") == 0 || strcmp(state, "finished") == 0 ? "has" : "is", state);
    }
}
