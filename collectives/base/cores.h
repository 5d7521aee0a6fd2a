/* How many cores a rank may use without taking them from its neighbours. */
#ifndef PL_CORES_H
#define PL_CORES_H

#include <stdint.h>

enum {
    PL_MAX_THREADS = 1024,
    /* More threads gain little, since the work is bound by memory bandwidth, and each thread needs
     * its own scratch. */
    PL_MAX_DEFAULT_THREADS = 8
};

/* The host and CPUs that a rank may run on. Ranks send it to each other in the handshake. */
typedef struct pl_affinity {
    uint64_t host;     /* the same for all ranks under one kernel, even across containers */
    uint64_t cpus[16]; /* the affinity mask */
} pl_affinity;

pl_affinity pl_own_affinity(void);

/* Counts the CPUs in affinities[rank]. A CPU that n ranks may run on counts as 1/n. */
double pl_cores_shared(const pl_affinity *affinities, int ranks, int rank);

/* Returns pl_cores_shared, capped at an even share of the host's CPUs or of the cgroup's quota. The
 * share is among all processes that the launcher put on this host, even those outside the
 * communicator. The result is at least 1. */
int pl_cores_usable(const pl_affinity *affinities, int ranks, int rank);

#endif
