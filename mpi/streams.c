#include "streams.h"

#include <stdlib.h>

#include "base/bytes.h"

enum {
    /* Open MPI sends up to 64 KiB over TCP at once. A larger message waits a round trip for the
     * receiver's consent. */
    PIECE_BYTES = 60 << 10,
    MOST_SPARES = 32,
    TAG = 0
};

/* One MPI message. */
typedef struct pl_piece {
    struct pl_piece *next;
    MPI_Request request;
    size_t size;
    size_t read;
    char data[];
} piece;

/* Only pieces of the full size are reused, so that a small message does not hold that much. If
 * there is no memory, the callers try again later. */
static piece *new_piece(pl_mpi_streams *self, size_t size) {
    piece *made = size == PIECE_BYTES ? self->spares : NULL;
    if (made) {
        self->spares = made->next;
        self->spare_count--;
    } else if (!(made = malloc(sizeof *made + size))) {
        return NULL;
    }
    *made = (piece){.request = MPI_REQUEST_NULL, .size = size};
    return made;
}

static void append(pl_piece_list *list, piece *added) {
    *(list->first ? &list->last->next : &list->first) = added;
    list->last = added;
}

static void drop_first(pl_mpi_streams *self, pl_piece_list *list) {
    piece *dropped = list->first;
    list->first = dropped->next;
    if (dropped->size != PIECE_BYTES || self->spare_count == MOST_SPARES) {
        free(dropped);
        return;
    }
    dropped->next = self->spares;
    self->spares = dropped;
    self->spare_count++;
}

static int test_first(pl_mpi_streams *self, const pl_piece_list *list, int *done) {
    *done = list->first && list->first->request == MPI_REQUEST_NULL;
    self->failed_call = "MPI_Test";
    return list->first && !*done ? MPI_Test(&list->first->request, done, MPI_STATUS_IGNORE)
                                 : MPI_SUCCESS;
}

int pl_mpi_send(pl_mpi_streams *streams, int peer, const void *data, size_t size, size_t *taken) {
    piece *out = new_piece(streams, PL_MIN(size, PIECE_BYTES));
    *taken = 0;
    if (!out)
        return MPI_SUCCESS;
    memcpy(out->data, data, out->size);
    append(&streams->outgoing, out);
    streams->unsent += out->size;
    *taken = out->size;
    streams->failed_call = "MPI_Isend";
    /* NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): pl_mpi_progress completes it */
    return MPI_Isend(out->data, (int)out->size, MPI_BYTE, peer, TAG, streams->comm, &out->request);
}

int pl_mpi_receive(pl_mpi_streams *streams, int peer, void *data, size_t capacity,
                   size_t *received) {
    pl_piece_list *list = &streams->incoming[peer];
    int done;
    int code = test_first(streams, list, &done);
    *received = 0;
    if (code != MPI_SUCCESS || !done)
        return code;
    piece *in = list->first;
    *received = PL_MIN(in->size - in->read, capacity);
    memcpy(data, in->data + in->read, *received);
    in->read += *received;
    if (in->read == in->size)
        drop_first(streams, list);
    return MPI_SUCCESS;
}

static int receive_match(pl_mpi_streams *self) {
    int size = 0;
    MPI_Get_count(&self->match_status, MPI_BYTE, &size);
    piece *in = new_piece(self, (size_t)size);
    if (!in)
        return MPI_SUCCESS;
    append(&self->incoming[self->match_status.MPI_SOURCE], in);
    self->has_match = false;
    self->failed_call = "MPI_Imrecv";
    return MPI_Imrecv(in->data, size, MPI_BYTE, &self->match, &in->request);
}

/* Every message gets its receive as soon as MPI knows of it. So under an MPI that waits for the
 * receiver's consent to messages this small, those waits all overlap. */
static int probe(pl_mpi_streams *self) {
    /* A probe that finds nothing reads from the network only afterwards. */
    for (int misses = 0; misses < 2;) {
        self->failed_call = "MPI_Improbe";
        int code = self->has_match ? MPI_SUCCESS
                                   : MPI_Improbe(MPI_ANY_SOURCE, TAG, self->comm, &self->has_match,
                                                 &self->match, &self->match_status);
        misses = self->has_match ? 0 : misses + 1;
        if (code == MPI_SUCCESS && self->has_match)
            code = receive_match(self);
        if (code != MPI_SUCCESS || self->has_match)
            return code;
    }
    return MPI_SUCCESS;
}

int pl_mpi_progress(pl_mpi_streams *streams, size_t *unsent) {
    int done;
    int code;
    while ((code = test_first(streams, &streams->outgoing, &done)) == MPI_SUCCESS && done) {
        streams->unsent -= streams->outgoing.first->size;
        drop_first(streams, &streams->outgoing);
    }
    *unsent = streams->unsent;
    return code == MPI_SUCCESS ? probe(streams) : code;
}

static bool free_finished(piece *list) {
    bool all_finished = true;
    for (piece *next; list; list = next) {
        next = list->next;
        if (list->request == MPI_REQUEST_NULL)
            free(list);
        else
            all_finished = false;
    }
    return all_finished;
}

bool pl_mpi_free_streams(pl_mpi_streams *streams) {
    free_finished(streams->spares);
    bool all_finished = free_finished(streams->outgoing.first);
    for (int peer = 0; peer < streams->ranks; peer++)
        all_finished &= free_finished(streams->incoming[peer].first);
    return all_finished;
}
