/* What the shim keeps for each MPI communicator, as an attribute of it. */
#ifndef SHIM_GROUPS_H
#define SHIM_GROUPS_H

#include <stdbool.h>

#include "pulseloco_mpi.h"

/* What ranks add up before they take a path together. */
typedef struct shim_tally {
    long long bound; /* ranks */
    long long samples;
    long long non_zeros;
} shim_tally;

typedef struct shim_group {
    struct shim_group *next;
    MPI_Comm mpi;
    uint64_t id;      /* never 0, and never reused, as MPI's handles are */
    pulse_comm *comm; /* made by the first call that needs it */
    shim_tally tally;
    bool stuck; /* a collective of ours timed out, and is still posted */
    char error[400];
} shim_group;

void shim_start_groups(void);
/* Frees all groups, while MPI still works. */
void shim_end_groups(void);

/* Local. Returns NULL if out of memory. */
shim_group *shim_group_of(MPI_Comm mpi);

/* Both are collective, and on failure leave the reason in group->error. The first sums the ranks'
 * tallies into group->tally, and the second makes group->comm. */
bool shim_meet(shim_group *group, shim_tally own, int64_t timeout_ms);
bool shim_connect(shim_group *group, const pulse_config *config);

#endif
