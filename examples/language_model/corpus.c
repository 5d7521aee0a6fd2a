#include "corpus.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    BLOCK = 256,
    GROUP = 6 * BLOCK,
    FEWEST_BYTES = 5 * GROUP,
    MOST_BYTES = 64 << 20 /* far more than a run reads */
};

static bool append(corpus *text, const char *path) {
    FILE *file = fopen(path, "rb");
    if (file)
        text->size += fread(text->bytes + text->size, 1, MOST_BYTES - text->size, file);
    bool read = file && !ferror(file);
    if (!read)
        fprintf(stderr, "finetune: cannot read %s: %s\n", path, strerror(errno));
    if (file)
        fclose(file);
    return read;
}

/* The GNU licences come first, so that fine-tuning meets other authors. */
static bool append_licences(corpus *text) {
    static const char *const names[] = {"GPL-3",   "GFDL-1.3",   "LGPL-2.1", "Artistic",
                                        "CC0-1.0", "Apache-2.0", "MPL-2.0"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        char path[64];
        snprintf(path, sizeof path, "/usr/share/common-licenses/%s", names[i]);
        if (!append(text, path)) {
            fprintf(stderr, "finetune: name a text file to train on\n");
            return false;
        }
    }
    return true;
}

bool corpus_read(corpus *text, char **paths, int count) {
    *text = (corpus){.bytes = malloc(MOST_BYTES)};
    if (!text->bytes) {
        fprintf(stderr, "finetune: out of memory\n");
        return false;
    }
    bool read = count > 0 || append_licences(text);
    for (int i = 0; read && i < count; i++)
        read = append(text, paths[i]);
    if (read && text->size < FEWEST_BYTES)
        fprintf(stderr, "finetune: the text has %zu bytes, and needs at least %d\n", text->size,
                FEWEST_BYTES);
    return read && text->size >= FEWEST_BYTES;
}

static size_t below(size_t bound, unsigned short seed[3]) {
    return (size_t)(erand48(seed) * (double)bound);
}

batch corpus_draw(const corpus *text, part from, unsigned short seed[3]) {
    size_t groups = text->size / 4 / GROUP;
    size_t boundary = text->size - groups * GROUP;
    batch drawn;
    for (size_t e = 0; e < BATCH; e++) {
        size_t group = boundary + GROUP * below(groups, seed);
        if (from == PRETRAINING)
            drawn.examples[e] = text->bytes + below(boundary - CONTEXT, seed);
        else if (from == HELD_OUT)
            drawn.examples[e] = text->bytes + group + below(BLOCK - CONTEXT, seed);
        else
            drawn.examples[e] = text->bytes + group + BLOCK + below(GROUP - BLOCK - CONTEXT, seed);
    }
    return drawn;
}
