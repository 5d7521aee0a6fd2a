/* What the shim keeps for each MPI communicator, as an attribute of it. */
#ifndef SHIM_GROUPS_H
#define SHIM_GROUPS_H

#include "pulseloco_mpi.h"

typedef struct shim_group {
    struct shim_group *next;
    MPI_Comm mpi;
    uint64_t id;      /* never 0, and never reused, as MPI's handles are */
    pulse_comm *comm; /* made by the first call that needs it */
} shim_group;

void shim_start_groups(void);
/* Frees all groups, while MPI still works. */
void shim_end_groups(void);

/* Local. Returns NULL if out of memory. */
shim_group *shim_group_of(MPI_Comm mpi);

/* Collective. Makes group->comm if need be. Returns NULL, or the sentence of what went wrong. */
const char *shim_connect(shim_group *group, const pulse_config *config);

#endif
