/* All-gathers of bytes that every rank can work out. */
#ifndef GATHERING_H
#define GATHERING_H

#include "support/expect.h"

/* A rank's bytes, to be freed. They differ with the rank and the seed. Their size is at most
 * `most`: one rank in four has none, and another has that many. */
uint8_t *bytes_of_rank(int rank, uint64_t seed, size_t most, size_t *size);

/* Whether pulse_comm_gathered gives those bytes for every rank. */
bool has_gathered(const pulse_comm *comm, uint64_t seed, size_t most);

/* Collective. Gathers them, and expects them if that succeeds, and otherwise no result at all. */
pulse_status gather_and_check(pulse_comm *comm, uint64_t seed, size_t most);

#endif
