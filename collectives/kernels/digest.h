/* An element's term in a digest, for the host and the GPU. update/upkeep.h has the definition. */
#ifndef PL_DIGEST_H
#define PL_DIGEST_H

#include <stddef.h>
#include <stdint.h>

#include "base/host_device.h"

#define PL_DIGEST_STRIDE UINT64_C(0x9E3779B97F4A7C15)
/* It is even, so that a round can be undone, from the lowest bit upwards. */
#define PL_DIGEST_FACTOR 0xD1B54A32U

/* With three rounds, flipping bit 32 would change the terms of many indices by the same amount. */
enum {
    PL_DIGEST_ROUNDS = 4
};

PL_HOST_DEVICE uint64_t pl_digest_term(uint64_t index, uint64_t bits) {
    uint64_t x = bits + (index + 1) * PL_DIGEST_STRIDE;
    for (int round = 0; round < PL_DIGEST_ROUNDS; round++) {
        x ^= (x & UINT32_MAX) * PL_DIGEST_FACTOR;
        x = x << 32 | x >> 32;
    }
    return x;
}

/* The digest kernel, a byte at a time: its definition, and the SIMD versions' last few elements. */
static inline uint64_t pl_digest_elements(const void *elements, size_t count, size_t width,
                                          uint64_t index) {
    const uint8_t *next = (const uint8_t *)elements;
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t bits = 0;
        for (size_t byte = 0; byte < width; byte++)
            bits |= (uint64_t)*next++ << 8 * byte;
        sum += pl_digest_term(index + i, bits);
    }
    return sum;
}

#endif
