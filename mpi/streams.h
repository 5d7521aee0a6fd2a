/* A byte stream to each rank and from it, on MPI's point-to-point messages. */
#ifndef PL_MPI_STREAMS_H
#define PL_MPI_STREAMS_H

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct pl_piece_list {
    struct pl_piece *first;
    struct pl_piece *last;
} pl_piece_list;

/* Set `comm`, `ranks` and `incoming`, and zero the rest. */
typedef struct pl_mpi_streams {
    MPI_Comm comm;
    int ranks;
    pl_piece_list *incoming; /* an empty list for each rank */
    pl_piece_list outgoing;
    size_t unsent;
    int has_match; /* a probe has matched a message, which has no receive yet */
    MPI_Message match;
    MPI_Status match_status;
    struct pl_piece *spares;
    size_t spare_count;
    const char *failed_call;
} pl_mpi_streams;

/* These are pulse_transport's callbacks, except that they return an MPI error code. After a
 * failure, `failed_call` names the function. */
int pl_mpi_send(pl_mpi_streams *streams, int peer, const void *data, size_t size, size_t *taken);
int pl_mpi_receive(pl_mpi_streams *streams, int peer, void *data, size_t capacity,
                   size_t *received);
int pl_mpi_progress(pl_mpi_streams *streams, size_t *unsent);

/* Makes no MPI call. It leaks the messages that are unfinished, which MPI may still touch, and
 * returns whether there were none. */
bool pl_mpi_free_streams(pl_mpi_streams *streams);

#endif
