/* Prints the command's messages. Control characters in them are shown as question marks. */
#ifndef CLI_MESSAGES_H
#define CLI_MESSAGES_H

#include <jansson.h>

#include "commands.h"

/* These print a line on stdout, unless --quiet was given. */
void print_info(const request *asked, const char *format, ...) PL_PRINTF(2, 3);
void print_report(const request *asked, const char *verb, const pulse_sync_report *report);
/* Prints an error or a warning on stderr, even with --quiet. */
void print_error(const char *format, ...) PL_PRINTF(1, 2);

/* Prints text on stdout, with no newline, whatever --quiet says. */
void print_text(const char *text);
/* Prints a value and a newline, with control characters escaped. `style` has Jansson's flags. */
bool print_json(const json_t *value, size_t style);

#endif
