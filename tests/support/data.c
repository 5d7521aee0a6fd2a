#include "support/data.h"

#include "base/bytes.h"

/* SplitMix64, by Steele, Lea and Flood. */
uint64_t random_bits(rng *random) {
    uint64_t bits = random->state += 0x9E3779B97F4A7C15U;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9U;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBU;
    return bits ^ bits >> 31;
}

size_t random_below(rng *random, size_t bound) {
    return random_bits(random) % bound;
}

float random_normal(rng *random) {
    double sum = -6;
    for (int i = 0; i < 4; i++) {
        uint64_t bits = random_bits(random);
        sum += (double)((bits & 0x1FFFFF) + (bits >> 21 & 0x1FFFFF) + (bits >> 43)) / 0x200000;
    }
    return (float)sum;
}

static float tiny(rng *random) {
    uint32_t bits = (uint32_t)random_bits(random);
    return pl_float((bits & 0x80000000U) | (bits & 0x1FFFFFF) >> random_below(random, 32));
}

static float wild(rng *random) {
    return pl_float(((uint32_t)random_bits(random) & 0x807FFFFFU) |
                    (uint32_t)random_below(random, 127 + 80) << 23);
}

static float near_tie(rng *random, float x) {
    static const uint32_t endings[] = {0x8000, 0x8000, 0x7FFF, 0x8001, 0, 0xFFFF, 0xC000, 0x2000};
    return pl_float((pl_bits(x) & 0xFFFF0000U) | endings[random_below(random, 8)]);
}

float random_weight(rng *random, data_kind kind) {
    if (kind == DATA_TINY || kind == DATA_WILD)
        return kind == DATA_TINY ? tiny(random) : wild(random);
    float weight = 0.027F * random_normal(random);
    return kind == DATA_TIES ? near_tie(random, weight) : weight;
}

float random_local(rng *random, data_kind kind, float theta) {
    switch (kind) {
    case DATA_TRAINING:
        return theta - 2.2e-6F * random_normal(random);
    case DATA_STILL:
        return theta;
    case DATA_TIES:
        return near_tie(random, theta * (1 + 0.004F * random_normal(random)));
    case DATA_TINY:
        return tiny(random);
    case DATA_WILD:
        return wild(random);
    default:
        if (random_below(random, kind == DATA_RARE ? 500 : kind == DATA_HALF ? 2 : 1) != 0)
            return theta;
        return theta + (random_bits(random) & 1 ? 0.1F : -0.1F) + 0.01F * random_normal(random);
    }
}
