#include "pipes.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "base/bytes.h"

enum {
    PREFIX = 3 * sizeof(uint32_t)
};

typedef struct python_thread {
    pthread_cond_t has_work;
    bool is_busy; /* in a callback */
    bool has_failed;
} python_thread;

typedef struct peer_pipe {
    python_thread sender;
    size_t messages; /* that the sender has taken; they alternate between two outboxes */
    size_t filled;   /* bytes in the outbox of the next one */
    size_t sending;  /* bytes in the last one, until it has gone */

    python_thread receiver;
    pl_span unread;
    bool is_wanted;
} peer_pipe;

struct pl_pipes {
    atomic_int status;
    pthread_mutex_t lock;
    int rank;
    int ranks;
    int threads;
    uint8_t *outboxes;
    size_t outbox_size;
    size_t inbox_size;
    bool is_closed;
    peer_pipe peers[PL_PIPES_MOST_RANKS];
};

_Static_assert(sizeof(pl_pipes) <= PL_PIPES_BYTES, "Python allocates no more");

static pulse_status test_exchange(void *pipes, int *done) {
    int status = atomic_load(&((pl_pipes *)pipes)->status);
    *done = status >= 0;
    return *done ? (pulse_status)status : PULSE_OK;
}

/* If all cores are computing, the thread might otherwise wait milliseconds for its turn. The
 * library would take that for a slow link. */
static void wake(python_thread *thread) {
    pthread_cond_signal(&thread->has_work);
    sched_yield();
}

static size_t next_outbox(const pl_pipes *self, int peer) {
    return (2 * (size_t)peer + self->peers[peer].messages % 2) * self->outbox_size;
}

static pulse_status send_bytes(void *pipes, int peer, const void *data, size_t size,
                               size_t *taken) {
    pl_pipes *self = pipes;
    peer_pipe *to = &self->peers[peer];
    pthread_mutex_lock(&self->lock);
    *taken = PL_MIN(size, self->outbox_size - PREFIX - to->filled);
    memcpy(self->outboxes + next_outbox(self, peer) + PREFIX + to->filled, data, *taken);
    to->filled += *taken;
    bool wakes = !to->sender.is_busy;
    pthread_mutex_unlock(&self->lock);
    if (wakes)
        wake(&to->sender);
    return PULSE_OK;
}

static pulse_status receive_bytes(void *pipes, int peer, void *data, size_t capacity,
                                  size_t *received) {
    pl_pipes *self = pipes;
    peer_pipe *from = &self->peers[peer];
    pthread_mutex_lock(&self->lock);
    *received = PL_MIN(capacity, from->unread.size);
    if (*received > 0)
        pl_take_into(&from->unread, data, *received);
    bool wakes = *received == 0 && !from->is_wanted;
    from->is_wanted |= wakes;
    bool has_failed = from->receiver.has_failed;
    pthread_mutex_unlock(&self->lock);
    if (wakes)
        wake(&from->receiver);
    return has_failed ? PULSE_ERROR_TRANSPORT : PULSE_OK;
}

static pulse_status count_unsent(void *pipes, size_t *unsent) {
    pl_pipes *self = pipes;
    bool has_failed = false;
    *unsent = 0;
    pthread_mutex_lock(&self->lock);
    for (const peer_pipe *each = self->peers; each < self->peers + self->ranks; each++) {
        *unsent += each->filled + each->sending;
        has_failed |= each->sender.has_failed;
    }
    pthread_mutex_unlock(&self->lock);
    return has_failed ? PULSE_ERROR_TRANSPORT : PULSE_OK;
}

void pulse_python_open_pipes(pulse_transport *transport, void *outboxes, size_t outbox_size,
                             size_t inbox_size) {
    transport->test = test_exchange;
    if (!outboxes)
        return;
    transport->send = send_bytes;
    transport->receive = receive_bytes;
    transport->progress = count_unsent;
    pl_pipes *self = transport->context;
    *self = (pl_pipes){.lock = PTHREAD_MUTEX_INITIALIZER,
                       .rank = transport->rank,
                       .ranks = transport->ranks,
                       .outboxes = outboxes,
                       .outbox_size = outbox_size,
                       .inbox_size = inbox_size};
    for (int peer = 0; peer < self->ranks; peer++)
        self->peers[peer] = (peer_pipe){.sender = {PTHREAD_COND_INITIALIZER},
                                        .receiver = {PTHREAD_COND_INITIALIZER}};
}

/* A thread holds the lock, except while it waits or is in a callback. */
static void enter_python(pl_pipes *self, python_thread *thread) {
    thread->is_busy = true;
    pthread_mutex_unlock(&self->lock);
}

static void leave_python(pl_pipes *self, python_thread *thread, bool worked) {
    pthread_mutex_lock(&self->lock);
    thread->is_busy = false;
    thread->has_failed = !worked;
}

static void send_messages(pl_pipes *self, int peer, pl_send_message send) {
    peer_pipe *to = &self->peers[peer];
    while (!self->is_closed && !to->sender.has_failed) {
        if (to->filled == 0) {
            to->sending = 0;
            pthread_cond_wait(&to->sender.has_work, &self->lock);
            continue;
        }
        size_t offset = next_outbox(self, peer);
        const uint32_t size = (uint32_t)to->filled;
        memcpy(self->outboxes + offset, (uint32_t[]){size, size, size}, PREFIX);
        to->sending = size;
        to->filled = 0;
        to->messages++;
        enter_python(self, &to->sender);
        leave_python(self, &to->sender, send(peer, offset, PREFIX + size));
    }
}

static size_t size_by_majority(const void *message) {
    uint32_t copies[3];
    memcpy(copies, message, sizeof copies);
    return copies[0] == copies[1] ? copies[0] : copies[2];
}

static void receive_messages(pl_pipes *self, int peer, pl_receive_message receive) {
    peer_pipe *from = &self->peers[peer];
    while (!self->is_closed && !from->receiver.has_failed) {
        if (!from->is_wanted) {
            pthread_cond_wait(&from->receiver.has_work, &self->lock);
            continue;
        }
        enter_python(self, &from->receiver);
        const uint8_t *message = receive(peer);
        leave_python(self, &from->receiver, message);
        if (message) {
            from->unread = (pl_span){message + PREFIX,
                                     PL_MIN(size_by_majority(message), self->inbox_size - PREFIX)};
            from->is_wanted = false;
        }
    }
}

void pulse_python_serve_pipe(pl_pipes *pipes, pl_send_message send, pl_receive_message receive) {
    pthread_mutex_lock(&pipes->lock);
    int thread = pipes->threads++;
    int peer = (pipes->rank + 1 + thread / 2) % pipes->ranks;
    if (thread % 2 == 0)
        send_messages(pipes, peer, send);
    else
        receive_messages(pipes, peer, receive);
    pthread_mutex_unlock(&pipes->lock);
}

int pulse_python_close_pipes(pl_pipes *pipes) {
    bool is_busy = false;
    pthread_mutex_lock(&pipes->lock);
    pipes->is_closed = true;
    for (peer_pipe *each = pipes->peers; each < pipes->peers + pipes->ranks; each++) {
        is_busy |= each->sender.is_busy || each->receiver.is_busy;
        pthread_cond_signal(&each->sender.has_work);
        pthread_cond_signal(&each->receiver.has_work);
    }
    pthread_mutex_unlock(&pipes->lock);
    return is_busy;
}
