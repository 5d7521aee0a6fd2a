/* The text: its first part is for pretraining, and the rest for fine-tuning, less every sixth
 * block of that, which is held out. */
#ifndef CORPUS_H
#define CORPUS_H

#include <stdbool.h>

#include "model.h"

typedef enum part {
    PRETRAINING,
    FINE_TUNING,
    HELD_OUT
} part;

typedef struct corpus {
    uint8_t *bytes;
    size_t size;
} corpus;

/* Joins the files, or without any, licence texts that Debian and Ubuntu always have. Any encoding
 * will do. Says on stderr why it failed. */
bool corpus_read(corpus *text, char **paths, int count);

/* Examples at random places in a part. */
batch corpus_draw(const corpus *text, part from, unsigned short seed[3]);

#endif
