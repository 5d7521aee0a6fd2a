#include "messages.h"

#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "progress.h"

static void print_line(FILE *to, const char *prefix, const char *format, va_list arguments) {
    char line[3 * PATH_MAX];
    vsnprintf(line, sizeof line, format, arguments);
    pl_make_printable(line);
    clear_progress();
    fprintf(to, "%s%s\n", prefix, line);
}

void print_info(const request *asked, const char *format, ...) {
    if (asked->quiet)
        return;
    va_list arguments;
    va_start(arguments, format);
    print_line(stdout, "", format, arguments);
    va_end(arguments);
    fflush(stdout);
}

void print_report(const request *asked, const char *verb, const pulse_sync_report *report) {
    if (report->bytes == 0)
        print_info(asked, "step %" PRIu64 " was %s already", report->step, verb);
    else
        print_info(asked,
                   "%s step %" PRIu64 ": %" PRIu64 " patch%s, %" PRIu64 " anchor%s, %" PRIu64
                   " bytes",
                   verb, report->step, report->patches, report->patches == 1 ? "" : "es",
                   report->anchors, report->anchors == 1 ? "" : "s", report->bytes);
}

void print_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    print_line(stderr, "pulseloco: ", format, arguments);
    va_end(arguments);
}

void print_text(const char *text) {
    while (*text) {
        bool is_control;
        size_t size = pl_next_character(text, &is_control);
        fwrite(is_control ? "?" : text, 1, is_control ? 1 : size, stdout);
        text += size;
    }
}

/* Jansson escapes the C0 control characters in strings, so only the others are escaped here. */
bool print_json(const json_t *value, size_t style) {
    char *dump = json_dumps(value, style);
    if (!dump)
        return false;
    for (const char *rest = dump; *rest;) {
        bool is_control;
        size_t size = pl_next_character(rest, &is_control);
        if (is_control && *rest != '\n')
            printf("\\u%04x", pl_code_point(rest, size));
        else
            fwrite(rest, 1, size, stdout);
        rest += size;
    }
    putchar('\n');
    free(dump);
    return true;
}
