/* Encodes a chunk's entries as a packet, and decodes them, without loss. docs/packet-format.md has
 * the format. */
#ifndef PL_CODEC_H
#define PL_CODEC_H

#include "base/workspace.h"
#include "codec/plain.h"
#include "kernels/kernels.h"

enum {
    PL_CHUNK_WORDS = 1024 /* the most in a chunk, so that a position fits 16 bits */
};

/* How much work the encoder puts into a packet. Each takes longer than the one before, and gives a
 * packet that is no larger than a plain one. Under the dithered rule the last two both give packets
 * of quanta. */
typedef enum pl_coding {
    PL_CODING_PLAIN,
    PL_CODING_PACKED,
    PL_CODING_MODELLED,
    PL_CODINGS
} pl_coding;

typedef struct pl_sparse {
    uint64_t *mask;
    float *values; /* followed by PL_SLACK readable floats */
    size_t count;
} pl_sparse;

typedef struct pl_theta_run {
    const float *theta;
    size_t words;
} pl_theta_run;

/* What the encoder and the decoder both know about a chunk. */
typedef struct pl_chunk {
    size_t words;
    const pl_theta_run *runs; /* its weights, end to end; none unless the gate is used */
    size_t run_count;
    float gate_scale;      /* a hint to the encoder */
    const uint8_t *quanta; /* under the dithered rule, for each word; otherwise NULL */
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

/* A buffer for a packet, and the workspace that counts it. */
typedef struct pl_storage {
    pl_buffer *buffer;
    pl_workspace *workspace;
} pl_storage;

/* Encodes the entries, none of which may be zero. The packet is stored in `storage`, and is never
 * more than one byte larger than the chunk as dense floats. Fails only for lack of memory. */
bool pl_encode(pl_codec *codec, pl_coding coding, const pl_chunk *chunk, pl_sparse entries,
               pl_storage storage, pl_span *packet, pl_error *error);

/* Write and read a packet's head: its kind and its entry count. The reader consumes the head, and
 * returns false if it is invalid. */
uint8_t *pl_write_head(uint8_t *out, pl_kind chosen, size_t count);
bool pl_read_head(size_t words, pl_span *packet, pl_kind *found, size_t *count);

/* The most entries that decoding this packet can give, whether or not it is valid. */
size_t pl_packet_capacity(const pl_chunk *chunk, pl_span packet);

/* Fills entries->mask and entries->values, which needs room for pl_packet_capacity + PL_SLACK
 * floats. Any input is safe: a malformed packet gives PULSE_ERROR_CORRUPT, with a reason for the
 * caller to quote in its own message. */
bool pl_decode(pl_codec *codec, const pl_chunk *chunk, pl_span packet, pl_sparse *entries,
               pl_error *error);

#endif
