#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Returns the size of the multibyte UTF-8 sequence at `bytes`, or 1 if there is no well-formed one.
 * mblen is not used because it depends on the locale. */
static size_t sequence_size(const unsigned char *bytes) {
    unsigned lead = bytes[0];
    if (lead < 0xC2 || lead > 0xF4 || (lead == 0xE0 && bytes[1] < 0xA0) ||
        (lead == 0xF0 && bytes[1] < 0x90))
        return 1;
    size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    for (size_t i = 1; i < size; i++)
        if ((bytes[i] & 0xC0) != 0x80)
            return 1;
    return size;
}

unsigned pl_code_point(const char *text, size_t size) {
    unsigned code = (unsigned char)text[0] & (size == 1 ? 0xFFU : 0x7FU >> size);
    for (size_t i = 1; i < size; i++)
        code = code << 6 | ((unsigned char)text[i] & 0x3FU);
    return code;
}

size_t pl_next_character(const char *text, bool *is_control) {
    const size_t size = sequence_size((const unsigned char *)text);
    const unsigned code = pl_code_point(text, size);
    const bool moves_text = code == 0x061C || code == 0x200E || code == 0x200F ||
                            (code >= 0x2028 && code <= 0x202E) ||
                            (code >= 0x2066 && code <= 0x2069);
    *is_control = code < 0x20 || (code >= 0x7F && code < 0xA0) || moves_text;
    return size;
}

void pl_make_printable(char *text) {
    char *out = text;
    while (*text) {
        bool is_control;
        size_t size = pl_next_character(text, &is_control);
        memmove(out, is_control ? "?" : text, is_control ? 1 : size);
        out += is_control ? 1 : size;
        text += size;
    }
    *out = 0;
}

bool pl_fail(pl_error *error, pulse_status status, const char *format, ...) {
    if (error->status == PULSE_OK) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(error->text, sizeof error->text, format, arguments);
        va_end(arguments);
        pl_make_printable(error->text);
        error->status = status;
    }
    return false;
}

const char *pl_without_rank(const char *text) {
    static const char ranked[] = "rank 0: ";
    return strncmp(text, ranked, strlen(ranked)) == 0 ? text + strlen(ranked) : text;
}
