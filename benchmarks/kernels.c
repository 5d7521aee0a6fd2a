/* Times each kernel of each instruction set on one core, on the standard workload.
 *
 * Kernels that run from memory stand beside a ceiling: a bare loop over the same arrays, with the
 * same reads and writes, timed just before. The codec's kernels run on a chunk that is in cache, as
 * they do in a round. So does each whole coding, whose size is that chunk's, scaled up. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "codec/codec.h"
#include "workload.h"

#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

enum {
    REPEATS = 9,
    WORDS = PL_CHUNK_WORDS,
    CHUNK = WORDS * PL_WORD,
    CHUNKS = STANDARD_COUNT / CHUNK,
    RICE_PARAMETER = 4 /* the best for 5% */
};

typedef struct bench {
    const pl_kernels *kernels;
    pl_rule rule;
    workload data;
    float *out;
    float *residual;
    uint32_t sink;

    /* The first chunk's. */
    size_t count;
    size_t loose_size;
    uint64_t mask[WORDS];
    uint64_t near[PL_CLASSES][WORDS];
    uint64_t stream[WORDS + 2];
    uint64_t other_mask[WORDS];
    float values[CHUNK + PL_SLACK];
    float weights[CHUNK + PL_SLACK];
    float other_values[CHUNK + PL_SLACK];
    uint8_t symbols[CHUNK + 8];
    uint8_t loose[4 * CHUNK + 8];
    uint8_t low_bits[CHUNK + 8];
    size_t unary_size;

    pl_codec codec;
    pl_coding coding;
    pl_buffer storage;
    pl_span packet;
} bench;

static const pl_value_model MODEL = {.base = 107, .grid = 23, .cap = 23};
/* It covers any float. */
static const pl_packing PACKING = {
    .exponent_bits = 3, .length_bits = 4, .window = 104, .escape_bits = 8, .shortest = 8};

static double processor_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static pl_arrays arrays_at(const bench *b, size_t first) {
    return (pl_arrays){
        .all = {b->data.grad + first, b->out + first, b->data.theta + first, b->residual + first}};
}

VECTORISED static void read_one(bench *b, size_t first) {
    uint32_t any = 0;
    for (size_t i = 0; i < CHUNK; i++)
        any |= pl_bits(b->data.theta[first + i]);
    b->sink |= any;
}

VECTORISED static void read_three(bench *b, size_t first) {
    pl_arrays a = arrays_at(b, first);
    uint32_t any = 0;
    for (size_t i = 0; i < CHUNK; i++)
        any |= pl_bits(a.input[i]) | pl_bits(a.theta[i]) | pl_bits(a.residual[i]);
    b->sink |= any;
}

VECTORISED static void update_two(bench *b, size_t first) {
    const float *restrict grad = b->data.grad + first;
    float *restrict residual = b->residual + first;
    float *restrict out = b->out + first;
    for (size_t i = 0; i < CHUNK; i++)
        out[i] = residual[i] += grad[i];
}

static void gate(bench *b, size_t first) {
    bool in_range;
    b->kernels->gate(&b->rule, arrays_at(b, first), WORDS, b->other_mask, b->other_values,
                     &in_range, NULL);
}

static void dither(bench *b, size_t first) {
    const pl_rule rule = {.form = PL_FORM_GATED, .dither = pl_dither_code(1)};
    uint8_t quanta[WORDS];
    bool in_range;
    b->kernels->dither(&rule, arrays_at(b, first), WORDS, (uint32_t)first, quanta, b->other_mask,
                       b->other_values, &in_range, NULL);
}

static void commit(bench *b, size_t first) {
    double squares = 0;
    b->kernels->commit(&b->rule, arrays_at(b, first), WORDS, b->mask, b->values, b->mask, b->values,
                       &squares);
}

static void digest(bench *b, size_t first) {
    b->sink |= (uint32_t)b->kernels->digest(b->data.theta + first, CHUNK, sizeof(float), first);
}

static void hash(bench *b) {
    for (size_t first = 0; first < CHUNK; first += 4096)
        b->sink |= (uint32_t)b->kernels->hash(b->data.theta + first, 4096 * sizeof(float));
}

static void accumulate(bench *b) {
    b->kernels->accumulate(b->out, WORDS, b->mask, b->values);
}

static void gather(bench *b) {
    b->kernels->gather(b->data.theta, WORDS, b->mask, b->weights);
}

static void classify(bench *b) {
    static const uint8_t limits[PL_CLASSES] = {107, 108, 109};
    b->kernels->classify(b->data.theta, WORDS, limits, (uint64_t *)b->near, WORDS);
}

static void extract(bench *b) {
    b->kernels->extract(b->mask, b->near[0], WORDS, b->stream);
}

static void deposit(bench *b) {
    b->kernels->deposit(b->stream, b->near[0], WORDS, b->other_mask);
}

static void split_values(bench *b) {
    b->loose_size =
        b->kernels->split_values(MODEL, b->values, b->weights, b->count, b->symbols, b->loose);
}

static void join_values(bench *b) {
    b->kernels->join_values(MODEL, b->symbols, (pl_span){b->loose, b->loose_size}, b->weights,
                            b->count, b->other_values);
}

static void write_gaps(bench *b) {
    b->unary_size =
        b->kernels->write_gaps(b->mask, WORDS, b->count, RICE_PARAMETER, b->low_bits, b->stream);
    memset((uint8_t *)b->stream + b->unary_size, 0, sizeof(uint64_t));
}

static void read_gaps(bench *b) {
    memset(b->other_mask, 0, sizeof b->other_mask);
    b->kernels->read_gaps(b->stream, pl_ceil_div(b->unary_size, 8), b->count, RICE_PARAMETER,
                          (pl_span){b->low_bits, sizeof b->low_bits}, b->other_mask, CHUNK);
}

static void survey_values(bench *b) {
    b->sink |= (uint32_t)b->kernels->survey_values(b->values, b->count).longest;
}

static void pack_values(bench *b) {
    b->loose_size = b->kernels->pack_values(PACKING, b->values, b->count, b->symbols, b->loose);
}

static void unpack_values(bench *b) {
    b->kernels->unpack_values(PACKING, (pl_span){b->symbols, b->count},
                              (pl_span){b->loose, b->loose_size}, b->count, b->other_values);
}

static void require(bool succeeded) {
    if (succeeded)
        return;
    fprintf(stderr, "the codec failed\n");
    exit(1);
}

static void encode(bench *b) {
    const pl_chunk chunk = {WORDS, &(pl_theta_run){b->data.theta, WORDS}, 1, b->rule.gate_scale};
    require(pl_encode(&b->codec, b->coding, &chunk, (pl_sparse){b->mask, b->values, b->count},
                      (pl_storage){&b->storage, b->codec.workspace}, &b->packet, &(pl_error){0}));
}

static void decode(bench *b) {
    const pl_chunk chunk = {WORDS, &(pl_theta_run){b->data.theta, WORDS}, 1, b->rule.gate_scale};
    require(pl_decode(&b->codec, &chunk, b->packet, &(pl_sparse){b->other_mask, b->other_values},
                      &(pl_error){0}));
}

static double time_pass(bench *b, void (*kernel)(bench *, size_t)) {
    memset(b->residual, 0, STANDARD_COUNT * sizeof(float));
    double start = processor_seconds();
    for (size_t first = 0; first < STANDARD_COUNT; first += CHUNK)
        kernel(b, first);
    return processor_seconds() - start;
}

static void from_memory(bench *b, const char *name, void (*kernel)(bench *, size_t),
                        void (*ceiling)(bench *, size_t), int streams) {
    double times[REPEATS];
    double ceilings[REPEATS];
    double shares[REPEATS];
    for (int i = 0; i < REPEATS; i++) {
        ceilings[i] = time_pass(b, ceiling);
        times[i] = time_pass(b, kernel);
        shares[i] = ceilings[i] / times[i];
    }
    double gigabytes = 1e-9 * streams * STANDARD_COUNT * sizeof(float);
    printf("%-8s%-14s%8.1f%8.1f%14.1f%11.0f%%\n", b->kernels->name, name,
           1e3 * median(times, REPEATS), gigabytes / median(times, REPEATS),
           gigabytes / median(ceilings, REPEATS), 100 * median(shares, REPEATS));
}

static double time_in_cache(bench *b, void (*kernel)(bench *)) {
    double times[REPEATS];
    for (int i = 0; i < REPEATS; i++) {
        double start = processor_seconds();
        for (size_t chunk = 0; chunk < CHUNKS; chunk++)
            kernel(b);
        times[i] = processor_seconds() - start;
    }
    return median(times, REPEATS);
}

static void in_cache(bench *b, const char *name, void (*kernel)(bench *)) {
    printf("%-8s%-14s%8.1f\n", b->kernels->name, name, 1e3 * time_in_cache(b, kernel));
}

static void time_codings(bench *b) {
    static const char *const names[PL_CODINGS] = {"plain", "packed", "modelled"};
    static pl_workspace workspace;
    b->codec = (pl_codec){b->kernels, &workspace};
    for (b->coding = 0; b->coding < PL_CODINGS; b->coding++) {
        double encoding = time_in_cache(b, encode);
        double decoding = time_in_cache(b, decode);
        printf("%-8s%-14s%8.1f   (encode %.1f, decode %.1f, %.2f MB)\n", b->kernels->name,
               names[b->coding], 1e3 * (encoding + decoding), 1e3 * encoding, 1e3 * decoding,
               1e-6 * (double)(b->packet.size * CHUNKS));
    }
    pl_buffer_release(&b->storage, &workspace);
    pl_codec_release(&b->codec);
}

static void time_kernels(bench *b) {
    bool in_range;
    memset(b->residual, 0, CHUNK * sizeof(float));
    b->count =
        b->kernels->gate(&b->rule, arrays_at(b, 0), WORDS, b->mask, b->values, &in_range, NULL);
    from_memory(b, "gate", gate, read_three, 3);
    from_memory(b, "dither", dither, read_three, 3);
    from_memory(b, "commit", commit, update_two, 4);
    from_memory(b, "digest", digest, read_one, 1);
    in_cache(b, "hash", hash);
    in_cache(b, "accumulate", accumulate);
    in_cache(b, "gather", gather);
    in_cache(b, "classify", classify);
    in_cache(b, "extract", extract);
    in_cache(b, "deposit", deposit);
    in_cache(b, "split_values", split_values);
    in_cache(b, "join_values", join_values);
    in_cache(b, "write_gaps", write_gaps);
    in_cache(b, "read_gaps", read_gaps);
    in_cache(b, "survey_values", survey_values);
    in_cache(b, "pack_values", pack_values);
    in_cache(b, "unpack_values", unpack_values);
    time_codings(b);
}

int main(int argc, char **argv) {
    static const char *const all[] = {"scalar", "avx2", "avx512", "neon"};
    static bench b;
    b.rule = (pl_rule){.form = PL_FORM_GATED,
                       .mantissa_bits = 23,
                       .gate_scale = 1,
                       .divisor = 2,
                       .add_own = true,
                       .stream = true};
    const char *why = "name at most one instruction set";
    if (argc > 2 || !pl_kernels_find(argv[1], &why)) {
        fprintf(stderr, "usage: %s [INSTRUCTION_SET]: %s\n", argv[0], why);
        return 2;
    }
    b.data = make_workload(STANDARD_COUNT, 0, STANDARD_DENSITY);
    b.out = allocate_touched(STANDARD_COUNT, sizeof(float));
    b.residual = allocate_touched(STANDARD_COUNT, sizeof(float));
    printf("# Milliseconds for 32 Mi elements, medians of %d\n%-8s%-14s%8s%8s%14s%12s\n", REPEATS,
           "# isa", "kernel", "ms", "GB/s", "ceiling GB/s", "of ceiling");
    for (size_t i = 0; i < (argc == 2 ? 1 : sizeof all / sizeof *all); i++) {
        b.kernels = pl_kernels_find(argc == 2 ? argv[1] : all[i], &why);
        if (b.kernels)
            time_kernels(&b);
    }
    return 0;
}
