#include "groups.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <time.h>

#include "report.h"

enum {
    NOTICE_SECONDS = 20
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static shim_group *groups;
static uint64_t last_id;
static int key = MPI_KEYVAL_INVALID;

static int forget(MPI_Comm mpi, int keyval, void *attribute, void *extra) {
    (void)mpi;
    (void)keyval;
    (void)extra;
    shim_group *group = attribute;
    pthread_mutex_lock(&lock);
    shim_group **link = &groups;
    while (*link != group)
        link = &(*link)->next;
    *link = group->next;
    pthread_mutex_unlock(&lock);
    pulse_comm_destroy(group->comm);
    free(group);
    return MPI_SUCCESS;
}

/* A duplicate of a communicator is another communicator, so the attribute is not copied. */
void shim_start_groups(void) {
    PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, forget, &key, NULL);
}

void shim_end_groups(void) {
    while (groups && PMPI_Comm_delete_attr(groups->mpi, key) == MPI_SUCCESS)
        continue;
    PMPI_Comm_free_keyval(&key);
}

shim_group *shim_group_of(MPI_Comm mpi) {
    shim_group *group;
    int found = 0;
    PMPI_Comm_get_attr(mpi, key, &group, &found);
    if (found)
        return group;
    group = malloc(sizeof *group);
    if (!group)
        return NULL;
    pthread_mutex_lock(&lock);
    *group = (shim_group){.next = groups, .mpi = mpi, .id = ++last_id};
    groups = group;
    pthread_mutex_unlock(&lock);
    PMPI_Comm_set_attr(mpi, key, group);
    return group;
}

/* A rank that has not bound is in the real MPI_Allreduce. A blocking collective here might be
 * matched with that one and corrupt it; a nonblocking one never is, and lets us say what we wait
 * for. */
static bool all_arrive(MPI_Comm mpi, int64_t timeout_ms) {
    MPI_Request request;
    int arrived = 0;
    bool told = false;
    double start = PMPI_Wtime();
    if (PMPI_Ibarrier(mpi, &request) != MPI_SUCCESS)
        return false;
    while (PMPI_Test(&request, &arrived, MPI_STATUS_IGNORE) == MPI_SUCCESS && !arrived) {
        double waited = PMPI_Wtime() - start;
        if (timeout_ms && 1e3 * waited > (double)timeout_ms)
            break;
        if (waited > NOTICE_SECONDS && !told) {
            told = true;
            shim_say("still waiting for other ranks in the first bound MPI_Allreduce; if some have "
                     "not bound the buffer, or lack the preload, they will never come");
        }
        nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
    }
    return arrived;
}

const char *shim_connect(shim_group *group, const pulse_config *config) {
    if (group->comm)
        return NULL;
    if (!all_arrive(group->mpi, config->timeout_ms))
        return "not all ranks reached the first bound MPI_Allreduce within PULSELOCO_TIMEOUT_MS; "
               "every rank must bind the buffer, and have the shim preloaded";
    if (pulse_comm_from_mpi(group->mpi, config, &group->comm) != PULSE_OK)
        return pulse_last_error();
    return NULL;
}
