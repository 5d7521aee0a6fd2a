#include "allreduce/names.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/workspace.h"

bool pl_set_names(pl_names *names, const char *const *given, size_t count, int rank,
                  pl_error *error) {
    size_t size = 0;
    for (size_t i = 0; i < count; i++) {
        if (!given || !given[i])
            return pl_fail(error, PULSE_ERROR_ARGUMENT, "rank %d: names[%zu] is NULL", rank, i);
        size += sizeof *given + strlen(given[i]) + 1;
    }
    char **items = NULL;
    if (count > 0) {
        items = (char **)malloc(size);
        if (!items)
            return pl_out_of_memory(rank, error);
        char *text = (char *)(items + count);
        for (size_t i = 0; i < count; i++) {
            size_t length = strlen(given[i]) + 1;
            items[i] = memcpy(text, given[i], length);
            text += length;
        }
    }
    free((void *)names->items);
    *names = (pl_names){items, count};
    return true;
}

void pl_append_names(const pl_names *names, int rank, pl_error *error) {
    static const char more[] = ", ...";
    char start[48];
    snprintf(start, sizeof start, "; rank %d lists ", rank);
    for (size_t i = 0; i < names->count; i++) {
        size_t used = strlen(error->text);
        size_t room = sizeof error->text - used;
        int length = snprintf(error->text + used, room, "%s%s", i ? ", " : start, names->items[i]);
        if ((size_t)length + sizeof more > room) {
            snprintf(error->text + used, room, "%s", i ? more : "");
            break;
        }
    }
    pl_make_printable(error->text);
}
