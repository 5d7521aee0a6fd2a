/* A chunk's elements, whole, to bytes and back. Each byte of an element is compressed with its
 * like, since the one with a float's exponent varies little, and the others are noise. */
#ifndef PL_WHOLE_H
#define PL_WHOLE_H

#include "base/bytes.h"

enum {
    PL_WHOLE_OVERHEAD = 8 * 4 /* the most bytes beyond the elements' own */
};

typedef struct pl_whole_codec {
    struct ZSTD_CCtx_s *compressor;
    struct ZSTD_DCtx_s *decompressor;
    uint8_t *plane; /* room for a byte of each element */
} pl_whole_codec;

/* Sets the first two fields. Returns false if out of memory. */
bool pl_whole_init(pl_whole_codec *codec);
void pl_whole_destroy(pl_whole_codec *codec);

/* Returns the size. */
size_t pl_write_whole(pl_whole_codec *codec, const uint8_t *elements, size_t count, size_t width,
                      uint8_t *out);

/* Any bytes are safe: this returns false if they are malformed. It allocates nothing. */
bool pl_read_whole(pl_whole_codec *codec, pl_span bytes, size_t count, size_t width,
                   uint8_t *elements);

#endif
