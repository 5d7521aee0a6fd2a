/* A chunk's entries to packet bytes and back, without loss. docs/wire-format.md has the format. */
#ifndef PL_CODEC_H
#define PL_CODEC_H

#include "base/workspace.h"
#include "codec/plain.h"
#include "kernels/kernels.h"

enum {
    PL_CHUNK_WORDS = 1024 /* the most in a chunk, so that a position fits 16 bits */
};

typedef struct pl_sparse {
    uint64_t *mask;
    float *values; /* followed by PL_SLACK readable floats */
    size_t count;
} pl_sparse;

typedef struct pl_theta_run {
    const float *theta;
    size_t words;
} pl_theta_run;

/* What both ends know of a chunk. */
typedef struct pl_chunk {
    size_t words;
    const pl_theta_run *runs; /* its weights, end to end; none in a lossless round */
    size_t run_count;
    float gate_scale; /* a hint to the encoder */
} pl_chunk;

/* Scratch for one thread. Set the first two fields, and zero the rest. */
typedef struct pl_codec {
    const pl_kernels *kernels;
    pl_workspace *workspace;
    pl_buffer masks;
    pl_buffer weights; /* theta at each entry */
    pl_buffer symbols;
    pl_buffer packet;
    struct ZSTD_CCtx_s *compressor;
    struct ZSTD_DCtx_s *decompressor;
} pl_codec;

/* Frees the scratch. The codec stays usable. */
void pl_codec_release(pl_codec *codec);

/* No value may be zero. The packet lies in `home`, and is never more than
 * one byte larger than the chunk as dense floats. Fails only for lack of memory. */
bool pl_encode(pl_codec *codec, pulse_codec level, const pl_chunk *chunk, pl_sparse entries,
               pl_buffer *home, pl_span *packet, pl_error *error);

/* A packet's kind and count. The reader consumes them, and returns false if they are impossible. */
uint8_t *pl_write_head(uint8_t *out, pl_kind chosen, size_t count);
bool pl_read_head(size_t words, pl_span *packet, pl_kind *found, size_t *count);

/* The most entries that decoding this packet can give, whether or not it is valid. */
size_t pl_packet_capacity(const pl_chunk *chunk, pl_span packet);

/* Fills entries->mask, and entries->values, which has room for pl_packet_capacity + PL_SLACK.
 * Any bytes are safe: a malformed packet gives PULSE_ERROR_CORRUPT, and a clause as its text. */
bool pl_decode(pl_codec *codec, const pl_chunk *chunk, pl_span packet, pl_sparse *entries,
               pl_error *error);

#endif
