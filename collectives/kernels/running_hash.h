/* Hashes theta a segment at a time while a kernel selects. The kernel waits for memory anyway, so
 * this costs less than a pass of its own. */
#ifndef PL_RUNNING_HASH_H
#define PL_RUNNING_HASH_H

#include "kernels/block_hash.h"
#include "kernels/lanes.h"

typedef struct running_hash {
    uint64_t *result; /* NULL if it is not wanted */
    const uint8_t *theta;
    size_t size;
    bool by_segments; /* or else all at the end, for a size that block_hash.h does not take */
} running_hash;

INLINE running_hash start_hash(uint64_t *result, const float *theta, size_t words) {
    const size_t size = words * PL_WORD * sizeof *theta;
    return (running_hash){result, (const uint8_t *)theta, size,
                          result && size % SEGMENT_BYTES == 0 && size > 0 &&
                              size / SEGMENT_BYTES <= MOST_SEGMENTS};
}

/* Call this after each word, in order. `segments` has MOST_SEGMENTS items. */
INLINE void hash_through(running_hash self, size_t word, stripe_sums *segments) {
    const size_t end = (word + 1) * PL_WORD * sizeof(float);
    if (self.by_segments && end % SEGMENT_BYTES == 0)
        segments[end / SEGMENT_BYTES - 1] = sum_segment(self.theta, end - SEGMENT_BYTES, self.size);
}

INLINE void end_hash(running_hash self, const stripe_sums *segments) {
    if (self.result)
        *self.result = self.by_segments ? finish_hash(segments, self.size)
                                        : XXH3_64bits(self.theta, self.size);
}

#endif
