/* Errors: a status with its message, and the thread-local text behind pulse_last_error. */
#ifndef PL_ERROR_H
#define PL_ERROR_H

#include <stdbool.h>

#include "pulseloco.h"

#define PL_PRINTF(string, first) __attribute__((format(printf, string, first)))

enum {
    PL_ERROR_TEXT = 320
};

typedef struct pl_error {
    pulse_status status;
    char text[PL_ERROR_TEXT];
} pl_error;

/* Returns the size of the first character of `text`, which must not be empty, and sets whether it
 * is a control character (C0, DEL, C1, or one that breaks a line or sets the direction of text). A
 * byte that is not UTF-8 counts as a Latin-1 character. */
size_t pl_next_character(const char *text, bool *is_control);
/* The number of that character, given its size. */
unsigned pl_code_point(const char *text, size_t size);
/* Replaces each control character with a question mark. */
void pl_make_printable(char *text);

/* Records a failure, unless *error already holds one: the first cause is the one to report. The
 * text is made printable, since it may quote names from files. Returns false, so that callers can
 * write `return pl_fail(...)`. */
bool pl_fail(pl_error *error, pulse_status status, const char *format, ...) PL_PRINTF(3, 4);

/* A public call returns through one of these two. They set the text that pulse_last_error gives on
 * this thread, and return the status. */
pulse_status pl_report(const pl_error *error);
pulse_status pl_refuse(pulse_status status, const char *format, ...) PL_PRINTF(2, 3);

/* Shared code starts its messages with a rank, which is 0 for an object that has none. */
const char *pl_without_rank(const char *text);

#endif
