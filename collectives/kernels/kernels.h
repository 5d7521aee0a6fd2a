/* The loops that touch every element, behind one table that each instruction set fills.
 *
 * Kernels work on whole words. A word is 64 consecutive elements, and one uint64_t of a mask,
 * with element i at bit i. A sparse vector is a mask and the values at its set bits, packed in
 * order. Kernels may read or write PL_SLACK floats past the end of packed values.
 *
 * All versions give the same bits, provided that the floating-point modes are the default ones. */
#ifndef PL_KERNELS_H
#define PL_KERNELS_H

#include "base/bytes.h"
#include "base/error.h"
#include "kernels/exponent_bucket.h"
#include "kernels/packing_fields.h"
#include "kernels/quantum.h"

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__
#error "pulseloco's results are exact, so it cannot be built with fast-math flags"
#endif

enum {
    PL_WORD = 64, /* elements, as many as one 64-bit word of a mask covers */
    PL_SLACK = 16,
    PL_SCAN_WORDS = 256, /* the most words in one step of a pl_bucket_scan */
    PL_CLASSES = 3,      /* the most classes of pl_distance in a packet */
    PL_LIMIT_BITS = (127 + 100) << 23
};

/* The kind of call, which decides how s, the value that the gate tests, is formed. */
typedef enum pl_form {
    PL_FORM_LOSSLESS, /* s = grad, with no gate */
    PL_FORM_GATED,    /* s = grad + residual */
    PL_FORM_STEP,     /* s = (theta - local) + residual, and Nesterov at commit */
    PL_FORM_LEAN      /* a step with no residual: s = theta - local, and local keeps the unsent */
} pl_form;

static inline bool pl_is_step(pl_form form) {
    return form == PL_FORM_STEP || form == PL_FORM_LEAN;
}

static inline bool pl_has_residual(pl_form form) {
    return form == PL_FORM_GATED || form == PL_FORM_STEP;
}

enum {
    PL_INPUT,
    PL_OUTPUT,
    PL_THETA,
    PL_RESIDUAL,
    PL_ARRAYS
};

/* A tensor's arrays, which may have any alignment. Those that its form does not use are NULL. */
typedef union pl_arrays {
    struct {
        float *input;  /* grad, or local */
        float *output; /* out, or momentum */
        float *theta;
        float *residual;
    };
    float *all[PL_ARRAYS];
} pl_arrays;

/* The arithmetic of one round. */
typedef struct pl_rule {
    pl_form form;
    int mantissa_bits;
    float gate_scale;
    float divisor; /* R for a mean, 1 for a sum */
    float lr;
    float mu;
    bool add_own;   /* the sums lack this rank's entries, which commit adds */
    bool stream;    /* `out` is too large to be worth caching */
    uint8_t dither; /* a pl_dither_code; if it is not 0, the dithered rule replaces the gate */
    uint32_t first_counter; /* this rank's, for the dithered rule's phases */
} pl_rule;

/* Where the withdraw kernel writes. */
typedef struct pl_withdrawal {
    float *local;    /* gets theta - sent, and may be the input */
    float *residual; /* gets s - sent, likewise */
    uint64_t *mask;
    float *values;        /* is advanced past the entries */
    double squares;       /* those of the new residual are added */
    uint64_t *theta_hash; /* as for `gate` */
} pl_withdrawal;

/* How a packet's values are predicted from the weights. See docs/packet-format.md. */
typedef struct pl_value_model {
    int32_t base;  /* the usual exponent */
    int32_t shift; /* how far the gate's scale lets exponents lie below the distance's */
    int32_t grid;  /* mantissa bits of a value that has theta's exponent */
    int32_t cap;   /* the most mantissa bits expected */
} pl_value_model;

/* A pass over a chunk's elements, in step with its changes. Those are sorted by exponent bucket,
 * and then by *place*, which is an element's index in the chunk. */
typedef struct pl_bucket_scan {
    pl_layout layout;
    uint8_t floor;
    uint32_t place; /* of the next element; only to_ordinals needs it */
    struct {
        uint32_t next; /* the bucket's changes from `next` to before `end` are still ahead */
        uint32_t end;
        uint32_t ordinal; /* of its next element; not kept up once no change is ahead */
    } buckets[PL_BUCKETS];
} pl_bucket_scan;

/* The changes in one step of a scan. Their places count from the step's first element. */
typedef struct pl_block_changes {
    size_t count;
    uint16_t places[PL_SCAN_WORDS * PL_WORD];
    int64_t deltas[PL_SCAN_WORDS * PL_WORD + PL_SLACK];
} pl_block_changes;

typedef struct pl_kernels {
    const char *name;

    /* Selects the entries to send, and returns how many. Clears *in_range if any |s| or |theta|
     * is not below 2^100. Unless it is NULL, *theta_hash gets the `hash` of these words of theta.
     */
    size_t (*gate)(const pl_rule *rule, pl_arrays arrays, size_t words, uint64_t *mask,
                   float *values, bool *in_range, uint64_t *theta_hash);
    /* Does the same by the dithered rule, and also gives each word's quantum. The words must be
     * consecutive blocks of one tensor, and `counter` is their first element's. */
    size_t (*dither)(const pl_rule *rule, pl_arrays arrays, size_t words, uint32_t counter,
                     uint8_t *quanta, uint64_t *mask, float *values, bool *in_range,
                     uint64_t *theta_hash);
    /* Writes a round's results, given this rank's entries and the sums over ranks. `own_values` is
     * read only under the dithered rule, since the gate's values follow from s. Returns the number
     * of sums used, and adds the squares of what was not sent to *squares. */
    size_t (*commit)(const pl_rule *rule, pl_arrays arrays, size_t words, const uint64_t *own,
                     const float *own_values, const uint64_t *mask, const float *sums,
                     double *squares);
    /* Adds a sparse vector to `dense`, which must hold no negative zero. */
    void (*accumulate)(float *dense, size_t words, const uint64_t *mask, const float *values);
    /* Packs the elements at the mask, and returns how many. */
    size_t (*gather)(const float *dense, size_t words, const uint64_t *mask, float *values);
    /* XXH3, 64 bits. */
    uint64_t (*hash)(const void *data, size_t size);

    size_t (*popcount)(const uint64_t *mask, size_t words);
    /* Sets near[c * stride + word] to the elements whose pl_distance_exponent is below
     * limits[c], for all PL_CLASSES limits. */
    void (*classify)(const float *theta, size_t words, const uint8_t *limits, uint64_t *near,
                     size_t stride);
    /* Packs the bits of `bits` that lie under `mask` into `stream`, and returns how many. The
     * stream has words + 2 items; the rest of its last word is cleared. */
    size_t (*extract)(const uint64_t *bits, const uint64_t *mask, size_t words, uint64_t *stream);
    /* The inverse of `extract`: spreads the stream over the mask, and ORs that into `bits`. */
    void (*deposit)(const uint64_t *stream, const uint64_t *mask, size_t words, uint64_t *bits);
    /* Splits each value into a symbol and loose (uncompressed) bits. Returns the bytes of loose
     * bits, at most 4 * count; 8 more may be written. `theta` has each value's weight. */
    size_t (*split_values)(pl_value_model model, const float *values, const float *theta,
                           size_t count, uint8_t *symbols, uint8_t *loose);
    /* The inverse of `split_values`. Returns the bytes of loose bits that the symbols call for. */
    size_t (*join_values)(pl_value_model model, const uint8_t *symbols, pl_span loose,
                          const float *theta, size_t count, float *values);
    /* Rice-codes the gaps between the `count` set bits of at most 1024 words, and returns the bytes
     * of the unary part. Up to 8 bytes past either part may be overwritten. */
    size_t (*write_gaps)(const uint64_t *set, size_t words, size_t count, unsigned parameter,
                         uint8_t *low_bits, uint64_t *unary);
    /* The inverse of `write_gaps`, for `words` words of unary part with exactly `count` set bits.
     * `set` must be clear. Returns false if a position is not below `size`. */
    bool (*read_gaps)(const uint64_t *unary, size_t words, size_t count, unsigned parameter,
                      pl_span low_bits, uint64_t *set, size_t size);
    /* Like `read_gaps`, but lists the positions. `size` is at most 65,536. */
    bool (*read_places)(const uint64_t *unary, size_t words, size_t count, unsigned parameter,
                        pl_span low_bits, uint16_t *places, size_t size);
    pl_value_range (*survey_values)(const float *values, size_t count);
    /* Splits each value into a symbol of pl_symbol_bits and loose bits, given a packing that covers
     * the values' range. Returns the bytes of loose bits, at most 4 * count. Up to 8 bytes past
     * either output may be overwritten. */
    size_t (*pack_values)(pl_packing packing, const float *values, size_t count, uint8_t *symbols,
                          uint8_t *loose);
    /* The inverse of `pack_values`. Returns the bytes of loose bits that the symbols call for. */
    size_t (*unpack_values)(pl_packing packing, pl_span symbols, pl_span loose, size_t count,
                            float *values);

    /* The next six are for select and apply. */

    /* Whether every magnitude is below 2^100. */
    bool (*all_in_range)(const float *values, size_t count);
    /* Selects as `gate` or `dither` does, and takes the entries out of the site's buffers. Returns
     * false, without writing it, at the first word that is out of range. With no residual it
     * leaves out->local alone, and checks the local weights' range too. */
    bool (*withdraw)(const pl_rule *rule, pl_arrays arrays, size_t words, uint32_t counter,
                     pl_withdrawal *out);
    /* Lists the positions of the `count` set bits of at most 1024 words. Up to PL_SLACK more items
     * may be written. */
    void (*list_places)(const uint64_t *mask, size_t words, size_t count, uint16_t *places);
    /* Takes Nesterov's step on `count` elements, given dense `sums`, which it clears. If there are
     * local weights, it moves their progress beyond `own` onto the new theta, and clears `own`. */
    void (*take_step)(const pl_rule *rule, pl_arrays arrays, size_t count, float *sums, float *own);
    /* Does `take_step` for each of at least one rule, with `sums` and `own` all zero. It prefetches
     * the `count` elements that follow. */
    void (*coast)(const pl_rule *rules, size_t steps, pl_arrays arrays, size_t count);
    /* Adds up the pl_digest_term of `count` elements of `width` bytes, from number `index` on. */
    uint64_t (*digest)(const void *elements, size_t count, size_t width, uint64_t index);

    /* The kernels below are PULSESync's. Their elements may have any alignment. */

    /* Sets the mask to the elements whose bits differ. */
    void (*find_changes)(const void *before, const void *after, size_t words, size_t width,
                         uint64_t *mask);
    /* Lists the positions of the set bits, and returns how many there are. Up to PL_SLACK more
     * items of `places` may be written. */
    size_t (*list_bits)(const uint64_t *mask, size_t words, uint32_t *places);
    /* These two take a chunk's next `words` words, at most PL_SCAN_WORDS, and advance the scan past
     * them. to_ordinals replaces the place of each change in those words with its ordinal. */
    void (*to_ordinals)(pl_bucket_scan *scan, const void *elements, size_t words, uint32_t *places);
    /* Lists, unsorted, the changes whose ordinals lie in those words. Up to PL_SLACK deltas past
     * the last may be read. */
    void (*to_places)(pl_bucket_scan *scan, const void *elements, size_t words,
                      const uint32_t *ordinals, const int64_t *deltas, pl_block_changes *found);
    /* Sets hashes[0] to the `hash` of a block, and hashes[1] to what that would be with the changes
     * added. For a few changes, this is quicker than hashing a changed copy. `size` is a multiple
     * of 512, up to PL_SCAN_WORDS * PL_WORD, and `scratch` has as many bytes. */
    void (*hash_changed)(const void *block, size_t size, const pl_block_changes *changes,
                         size_t width, uint8_t *scratch, uint64_t hashes[2]);
    /* Does `find_changes`, and sets `hashes` to the `hash` of each block. `size` is as above. */
    void (*compare_blocks)(const void *before, const void *after, size_t size, size_t width,
                           uint64_t *mask, uint64_t hashes[2]);
    void (*cast_to_bf16)(const void *masters, size_t count, uint16_t *cast);
} pl_kernels;

/* The table called `name`, or the fastest if that is NULL, empty or "auto". Returns NULL if the
 * name is unknown or this machine cannot run it, with the reason in *why. */
const pl_kernels *pl_kernels_find(const char *name, const char **why);

/* Each installer overwrites the kernels for which its instruction set has a version. */
void pl_install_scalar(pl_kernels *kernels);
void pl_install_avx2(pl_kernels *kernels);
void pl_install_pext(pl_kernels *kernels);
void pl_install_avx512(pl_kernels *kernels);
void pl_install_neon(pl_kernels *kernels);

/* Prefetches the line `offset` bytes past an address. It goes to the L2 cache, which allows more
 * misses in flight than L1. An offset past the array is harmless. */
static inline void pl_fetch(const void *address, size_t offset) {
    /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
    __builtin_prefetch((const void *)((uintptr_t)address + offset), 0, 2);
}

/* Prefetches a line from a later page, since the hardware prefetcher stops at the end of each. */
static inline void pl_fetch_ahead(const void *address) {
    pl_fetch(address, 6144);
}

/* Returns a mask with a bit for each array that commit writes. */
static inline unsigned pl_written(pl_form form) {
    return pl_is_step(form) ? (1U << PL_ARRAYS) - 1 : 1U << PL_OUTPUT | 1U << PL_RESIDUAL;
}

/* Returns 1 to PL_DITHER_CODES for a power of two from 1/256 to 256, and 0 for any other value. */
static inline uint8_t pl_dither_code(float dither) {
    uint32_t code = (pl_bits(dither) >> 23) - (127 - 9);
    return (pl_bits(dither) & 0x7FFFFF) == 0 && code <= PL_DITHER_CODES ? (uint8_t)code : 0;
}

static inline float pl_element(const float *array, size_t i) {
    return pl_float(pl_load32(array + i));
}

static inline bool pl_in_range(float x) {
    return (pl_bits(x) & 0x7FFFFFFF) < PL_LIMIT_BITS;
}

static inline float pl_form_s(pl_form form, pl_arrays arrays, size_t i) {
    float input = pl_element(arrays.input, i);
    float grad = pl_is_step(form) ? pl_element(arrays.theta, i) - input : input;
    return pl_has_residual(form) ? grad + pl_element(arrays.residual, i) : grad;
}

/* Returns the bits of theta minus its nearest BF16 rounding boundary; the subtraction is exact. The
 * smaller this distance, the likelier the element is to be visible. An entry there is also likely
 * to have the distance's sign. */
static inline uint32_t pl_distance(uint32_t theta) {
    return pl_bits(pl_float(theta) - pl_float((theta & 0xFFFF0000U) | 0x8000U));
}

static inline int32_t pl_exponent(uint32_t bits) {
    return (int32_t)(bits >> 23 & 0xFF);
}

static inline int32_t pl_distance_exponent(uint32_t theta) {
    return pl_exponent(pl_distance(theta));
}

/* Returns the number of mantissa bits down to the lowest that is set. It is written so that
 * compilers vectorise it. */
static inline int32_t pl_mantissa_length(uint32_t bits) {
    uint32_t significand = bits | 0x800000U;
    return 150 - pl_exponent(pl_bits((float)(int32_t)(significand & -significand)));
}

static inline uint64_t pl_hash_pair(const pl_kernels *kernels, uint64_t first, uint64_t second) {
    const uint64_t pair[] = {first, second};
    return kernels->hash(pair, sizeof pair);
}

/* Packs the non-zero elements, and returns how many. */
static inline size_t pl_compact(const pl_kernels *kernels, const float *dense, size_t words,
                                uint64_t *mask, float *values) {
    const pl_rule rule = {.form = PL_FORM_LOSSLESS, .mantissa_bits = 23};
    bool in_range; /* ignored, since sums may exceed the limit */
    return kernels->gate(&rule, (pl_arrays){.input = (float *)dense}, words, mask, values,
                         &in_range, NULL);
}

#endif
