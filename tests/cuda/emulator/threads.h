/* What a kernel's thread can ask of the emulator. A site tells one call in the source from another.
 */
#ifndef EMULATOR_THREADS_H
#define EMULATOR_THREADS_H

#include <stdint.h>

typedef struct emulated_index {
    unsigned x;
} emulated_index;

extern emulated_index threadIdx;
extern emulated_index blockIdx;

/* Waits for all lanes of the warp, and returns what each gave. */
const uint64_t *meet_warp(unsigned mask, uint64_t value, int site);
void meet_block(int site);

/* The kernels supply these. */
extern const int emulated_barrier_sites;
void spoil_shared_memory(int byte);

#endif
