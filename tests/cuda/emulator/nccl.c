/* NCCL between processes. A message is a file, which its receiver removes. */
#include <limits.h>
#include <nccl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "machine.h"

enum {
    MAX_RANKS = 16,
    MAX_GROUP = 8 * MAX_RANKS
};

typedef struct transfer {
    bool sends;
    void *data;
    size_t size;
    int peer;
    unsigned number;
    bool posted;
    bool ended;
} transfer;

typedef struct group {
    ncclComm_t comm;
    cudaStream_t stream;
    size_t count;
    transfer transfers[MAX_GROUP];
} group;

/* Never freed, so that a use after the end is caught. */
struct ncclComm {
    struct ncclComm *next;
    char name[2 * NCCL_UNIQUE_ID_BYTES];
    int rank;
    int ranks;
    int device;
    bool blocking;
    bool forced_to_block; /* by NCCL_COMM_BLOCKING */
    bool ended;
    int splits;
    int open_groups;
    unsigned numbers[2][MAX_RANKS]; /* messages from and to each peer */
    ncclResult_t error;

    /* A nonblocking call takes effect only after some polls. */
    unsigned polls_left;
    group *waiting;
    ncclComm_t child;
    ncclComm_t *child_home;
    ncclComm_t *caller; /* the `last_called` of the thread that made that call */
};

/* NOLINTBEGIN(readability-redundant-declaration): nccl.h leaves the void out */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);
/* NOLINTEND(readability-redundant-declaration) */

static ncclComm_t comms;
static size_t damage_from;
static atomic_bool destroy_hangs;
static _Thread_local int depth;
static _Thread_local group *open_group;

/* As in NCCL 2.23 to 2.26.1, a nonblocking call lives in its thread's storage until the next call
 * that uses the communicator, or its abort. ncclCommGetAsyncError does not count. */
static _Thread_local ncclComm_t last_called;
static pthread_key_t thread_end;

static void check_no_call_is_held(void *unused) {
    (void)unused;
    LOCKED;
    if (last_called)
        misuse("a thread that holds a nonblocking NCCL call ends, or uses another communicator");
}

__attribute__((constructor)) static void watch_thread_ends(void) {
    pthread_key_create(&thread_end, check_no_call_is_held);
}

static void hold_call(ncclComm_t comm) {
    last_called = comm;
    comm->caller = &last_called;
    pthread_setspecific(thread_end, comm);
}

static void release_call(ncclComm_t comm) {
    if (comm->caller)
        *comm->caller = NULL;
    comm->caller = NULL;
}

static void check_ready(ncclComm_t comm) {
    LOCKED;
    if (comm->ended || comm->polls_left > 0)
        misuse("an NCCL communicator is used while it is busy, or after its end");
    release_call(comm);
}

static void take_effect(ncclComm_t comm);

static ncclResult_t finish_call(ncclComm_t comm) {
    check_no_call_is_held(NULL);
    if (!comm->blocking)
        hold_call(comm);
    comm->polls_left = comm->blocking ? 0 : draw(4);
    if (comm->polls_left > 0)
        return ncclInProgress;
    take_effect(comm);
    return ncclSuccess;
}

void emulator_damage(size_t min_size) {
    LOCKED;
    damage_from = min_size;
}

static void write_message(const char *path, const transfer *job) {
    char partial[PATH_MAX + 8];
    snprintf(partial, sizeof partial, "%s.partial", path);
    bool damaged = damage_from && job->size >= damage_from;
    damage_from = damaged ? 0 : damage_from;
    uint8_t *bytes = memcpy(must_allocate(job->size), job->data, job->size);
    bytes[job->size - 1] ^= damaged;
    FILE *file = fopen(partial, "wbx");
    if (!file || fwrite(bytes, job->size, 1, file) != 1 || fclose(file) || rename(partial, path))
        misuse("a message could not be written");
    free(bytes);
    counts.sent_bytes += job->size;
}

static bool read_message(const char *path, const transfer *job) {
    FILE *file = fopen(path, "rb");
    if (!file)
        return false;
    if (fread(job->data, job->size, 1, file) != 1 || fgetc(file) != EOF)
        misuse("a send and its receive differ in size");
    fclose(file);
    unlink(path);
    return true;
}

static bool advance_transfer(ncclComm_t comm, transfer *job) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s-%d-%d-%u", comm->name, job->sends ? comm->rank : job->peer,
             job->sends ? job->peer : comm->rank, job->number);
    if (comm->ended) {
        if (job->posted)
            unlink(path);
        return true;
    }
    if (!job->sends)
        return read_message(path, job);
    if (!job->posted)
        write_message(path, job);
    job->posted = true;
    return access(path, F_OK) != 0;
}

/* After an error it never ends, until the communicator is aborted. */
static bool run_group(void *argument) {
    group *all = argument;
    if (all->comm->error && !all->comm->ended)
        return false;
    bool ended = true;
    for (transfer *job = all->transfers; job < all->transfers + all->count; job++) {
        job->ended = job->ended || advance_transfer(all->comm, job);
        ended &= job->ended;
    }
    if (ended && !all->comm->ended) {
        all->comm->open_groups--;
        open_transfers--;
    }
    return ended;
}

static void take_effect(ncclComm_t comm) {
    if (comm->waiting) {
        counts.nccl_groups++;
        comm->open_groups++;
        open_transfers++;
        enqueue(comm->waiting->stream, run_group, comm->waiting);
    }
    if (comm->child)
        *comm->child_home = comm->child;
    comm->waiting = NULL;
    comm->child = NULL;
}

static ncclResult_t add_transfer(transfer job, ncclComm_t comm, cudaStream_t stream) {
    LOCKED;
    check_ready(comm);
    if (depth == 0 || job.size == 0 || job.peer == comm->rank || job.peer >= comm->ranks)
        misuse("a send or receive is ungrouped, empty, or has no peer");
    if (comm->forced_to_block)
        misuse("a communicator that was meant to be nonblocking waits for a peer");
    if (!open_group) {
        open_group = must_allocate(sizeof *open_group);
        open_group->comm = comm;
        open_group->stream = stream;
    }
    if (open_group->comm != comm || open_group->stream != stream || open_group->count == MAX_GROUP)
        misuse("only small groups with one communicator and one stream are modelled");
    job.number = comm->numbers[job.sends][job.peer]++;
    open_group->transfers[open_group->count++] = job;
    return ncclSuccess;
}

static ncclResult_t add_bytes(transfer job, ncclDataType_t type, ncclComm_t comm,
                              cudaStream_t stream) {
    struct cudaPointerAttributes where = locate(job.data, job.size);
    if (type != ncclUint8 || where.type == cudaMemoryTypeUnregistered ||
        (where.type == cudaMemoryTypeDevice && where.device != comm->device))
        misuse("NCCL is given memory that its GPU cannot reach, or a type that is not modelled");
    LOCKED;
    counts.bus_bytes += where.type == cudaMemoryTypeHost ? job.size : 0;
    return add_transfer(job, comm, stream);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return add_bytes((transfer){true, (void *)sendbuff, count, peer}, datatype, comm, stream);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return add_bytes((transfer){false, recvbuff, count, peer}, datatype, comm, stream);
}

ncclResult_t ncclGroupStart(void) {
    depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    LOCKED;
    if (--depth > 0 || !open_group)
        return ncclSuccess;
    ncclComm_t comm = open_group->comm;
    comm->waiting = open_group;
    open_group = NULL;
    comm->error = comm->error ? comm->error : (ncclResult_t)ordered_failure(__func__, false);
    return finish_call(comm);
}

typedef struct reduction {
    int rank;
    int ranks;
    size_t count;
    const float *own;
    float *sums;
    float theirs[];
} reduction;

static bool add_up(void *argument) {
    const reduction *job = argument;
    for (size_t i = 0; i < job->count; i++) {
        float sum = 0;
        for (int rank = 0; rank < job->ranks; rank++)
            sum += rank == job->rank ? job->own[i] : job->theirs[(size_t)rank * job->count + i];
        job->sums[i] = sum;
    }
    return true;
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    LOCKED;
    if (datatype != ncclFloat || op != ncclSum || !comm->blocking)
        misuse("only sums of floats on a blocking communicator are modelled");
    size_t size = count * sizeof(float);
    reduction *job = must_allocate(sizeof *job + (size_t)comm->ranks * size);
    *job = (reduction){comm->rank, comm->ranks, count, sendbuff, recvbuff};
    ncclGroupStart();
    for (int peer = 0; peer < comm->ranks; peer++) {
        if (peer == comm->rank)
            continue;
        add_transfer((transfer){true, (void *)sendbuff, size, peer}, comm, stream);
        add_transfer((transfer){false, job->theirs + (size_t)peer * count, size, peer}, comm,
                     stream);
    }
    ncclResult_t result = ncclGroupEnd();
    enqueue(stream, add_up, job);
    return result;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    snprintf(uniqueId->internal, sizeof uniqueId->internal, "/tmp/emulated-nccl-%d-%.0f",
             (int)getpid(), 1e9 * pl_now());
    return ncclSuccess;
}

static ncclComm_t make_comm(int rank, int ranks, int device, const ncclConfig_t *config) {
    if (ranks > MAX_RANKS)
        misuse("too many ranks");
    ncclComm_t made = must_allocate(sizeof *made);
    *made = (struct ncclComm){.next = comms,
                              .rank = rank,
                              .ranks = ranks,
                              .device = device,
                              .blocking = !config || config->blocking != 0};
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    made->forced_to_block = !made->blocking && blocking && strcmp(blocking, "1") == 0;
    made->blocking |= made->forced_to_block;
    comms = made;
    return made;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    use_context();
    LOCKED;
    *comm = make_comm(rank, nranks, current_device, config);
    memcpy((*comm)->name, commId.internal, sizeof commId.internal);
    return finish_call(*comm);
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
    return ncclCommInitRankConfig(comm, nranks, commId, rank, NULL);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *newcomm,
                           ncclConfig_t *config) {
    LOCKED;
    check_ready(comm);
    if (color != 0 || key != comm->rank)
        misuse("only a split that duplicates is modelled");
    *newcomm = NULL;
    int failure = ordered_failure(__func__, false);
    if (failure)
        return (ncclResult_t)failure;
    comm->child = make_comm(comm->rank, comm->ranks, comm->device, config);
    comm->child_home = newcomm;
    snprintf(comm->child->name, sizeof comm->name, "%.200s.%d", comm->name, comm->splits++);
    return finish_call(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    LOCKED;
    if (!comm || comm->ended)
        misuse("an NCCL communicator is asked after its end");
    if (comm->polls_left > 0 && --comm->polls_left == 0)
        take_effect(comm);
    *asyncError = comm->polls_left > 0 ? ncclInProgress : comm->error;
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    LOCKED;
    check_ready(comm);
    return finish_call(comm);
}

void emulator_hang_in_destroy(bool hangs) {
    destroy_hangs = hangs;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    while (destroy_hangs)
        usleep(1000);
    LOCKED;
    check_ready(comm);
    drain_all();
    comm->ended = true;
    return ncclSuccess;
}

static void end_transfers(ncclComm_t comm) {
    use_context();
    LOCKED;
    if (comm->ended)
        misuse("an NCCL communicator is aborted after its end");
    release_call(comm);
    open_transfers -= comm->open_groups;
    free(comm->waiting);
    comm->waiting = NULL;
    comm->ended = true;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    end_transfers(comm);
    while (any_stalled()) /* as it frees its memory */
        usleep(1000);
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) {
    check_ready(comm);
    *rank = comm->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count) {
    check_ready(comm);
    *count = comm->ranks;
    return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device) {
    check_ready(comm);
    *device = comm->device;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclRemoteError ? "remote process exited" : "an emulated failure";
}

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return "";
}
