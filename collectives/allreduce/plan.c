#include "allreduce/plan.h"

#include "codec/codec.h"

/* 2^22 words of dense floats are 1 GiB, half of what MPI's int counts can address. */
const pl_limits pl_default_limits = {.chunk_words = PL_CHUNK_WORDS,
                                     .min_window_chunks = 8,
                                     .device_window_chunks = 512,
                                     .max_window_chunks = 512,
                                     .windows = 32,
                                     .exchange_words = (size_t)1 << 22};

static size_t clamp(size_t value, size_t low, size_t high) {
    return PL_MAX(PL_MIN(value, high), low);
}

pl_plan pl_make_plan(const pl_limits *limits, const pl_algorithm *algorithm, size_t elements,
                     int rank, int ranks) {
    pl_plan plan = {.algorithm = algorithm,
                    .rank = rank,
                    .ranks = ranks,
                    .words = pl_ceil_div(elements, PL_WORD)};
    /* With owners, a window must divide into equal shards, and in one exchange a rank receives up
     * to two windows' worth of entries and sums. Without owners, it receives a window from every
     * rank. */
    size_t group = algorithm->has_owners ? (size_t)ranks : 1;
    size_t window_words = limits->exchange_words / (algorithm->has_owners ? 2 : (size_t)ranks);
    size_t chunk_words = clamp(window_words / group, 1, limits->chunk_words);

    size_t groups = PL_MAX(pl_ceil_div(plan.words, chunk_words * group), 1);
    plan.chunks = groups * group;
    size_t wanted = clamp(pl_ceil_div(plan.chunks, limits->windows), limits->min_window_chunks,
                          limits->max_window_chunks);
    size_t fitting = PL_MIN(window_words / (chunk_words * group), groups);
    plan.window_chunks = group * clamp(pl_ceil_div(wanted, group), 1, fitting);
    plan.windows = pl_ceil_div(plan.chunks, plan.window_chunks);
    return plan;
}

pl_range pl_chunk_words(const pl_plan *plan, size_t chunk) {
    if (!plan->fills_chunks)
        return pl_even_part(plan->words, plan->chunks, chunk);
    size_t first = PL_MIN(chunk * PL_CHUNK_WORDS, plan->words);
    return (pl_range){first, PL_MIN(plan->words - first, PL_CHUNK_WORDS)};
}

pl_range pl_window_chunks(const pl_plan *plan, size_t window) {
    if (window >= plan->windows)
        return (pl_range){0};
    size_t first = window * plan->window_chunks;
    return (pl_range){first, PL_MIN(plan->window_chunks, plan->chunks - first)};
}

pl_range pl_shard(const pl_plan *plan, size_t window, int rank) {
    return plan->algorithm->shard(pl_window_chunks(plan, window), rank, plan->ranks);
}
