/* A fuzz target runs under libFuzzer, or under replay.c. It aborts when a promise is broken. */
#ifndef TARGET_H
#define TARGET_H

#include <stdio.h>
#include <stdlib.h>

#include "base/bytes.h"
#include "support/expect.h"

#define REQUIRE(condition) (EXPECT(condition) ? (void)0 : abort())

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* Calls `take` with valid inputs to start from. */
void make_seeds(void (*take)(const void *data, size_t size));

#endif
