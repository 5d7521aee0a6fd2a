/* Writes and reads a modelled packet's positions and values, which are predicted from theta.
 * Writers return the end of their output, or NULL if out of memory, and may overwrite eight bytes
 * past that end. Readers consume their part of the packet. */
#ifndef PL_MODELLED_H
#define PL_MODELLED_H

#include "codec/coder.h"

enum {
    PL_SAMPLES = 256, /* entries that the encoder looks at to fit a model */
    PL_THETA_SAMPLES = 2 * PL_SAMPLES,
    /* Fewer entries than this do not pay for the models' parameters. */
    PL_FEWEST_MODELLED = 24
};

/* Limits on the distance exponent that divide a chunk's elements into classes. */
typedef struct pl_classes {
    size_t count;
    uint8_t limits[PL_CLASSES];
} pl_classes;

/* The distance exponents of elements sampled evenly over a chunk. Empty in a lossless round. */
typedef struct pl_sample {
    size_t count;
    uint8_t exponents[PL_THETA_SAMPLES];
} pl_sample;

void pl_sample_theta(const pl_chunk *chunk, pl_sample *sample);

/* In the functions below, `weights` holds theta at each entry. */
pl_classes pl_choose_classes(size_t words, const pl_sample *sample, pl_sparse entries,
                             const float *weights);
uint8_t *pl_write_classes(pl_classes classes, uint8_t *out);
bool pl_read_classes(pl_span *packet, bool has_theta, pl_classes *classes, pl_error *error);

size_t pl_positions_bound(size_t words, size_t count);
uint8_t *pl_write_positions(pl_codec *codec, const pl_chunk *chunk, pl_classes classes,
                            const uint64_t *mask, uint8_t *out, pl_error *error);
bool pl_read_positions(pl_codec *codec, const pl_chunk *chunk, pl_span *packet, uint64_t *mask,
                       pl_error *error);

size_t pl_values_bound(size_t count);
uint8_t *pl_write_values(pl_codec *codec, pl_sparse entries, const float *weights, float gate_scale,
                         uint8_t *out, pl_error *error);
bool pl_read_values(pl_codec *codec, pl_span *packet, const float *weights, pl_sparse entries,
                    pl_error *error);

#endif
