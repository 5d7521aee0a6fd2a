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
    bool is_busy; /* with a send or a receive, outside C */
    bool has_failed;
} python_thread;

typedef struct peer_pipe {
    python_thread sender;
    size_t messages; /* that the sender has taken */
    size_t filled;   /* bytes in the outbox of the next one */
    size_t sending;  /* bytes in the last one, until it has gone */

    python_thread receiver;
    pl_span unread;
    bool is_wanted;
} peer_pipe;

struct pl_pipes {
    atomic_int status;
    pthread_mutex_t lock;
    int ranks;
    uint8_t *outboxes;
    size_t message_size;
    bool is_closed;
    peer_pipe peers[];
};

size_t pulse_python_pipes_size(int ranks) {
    return sizeof(pl_pipes) + (size_t)ranks * sizeof(peer_pipe);
}

void pulse_python_open_pipes(pl_pipes *pipes, int ranks, void *outboxes, size_t message_size) {
    pipes->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pipes->ranks = ranks;
    pipes->outboxes = outboxes;
    pipes->message_size = message_size;
    for (int peer = 0; peer < ranks; peer++)
        pipes->peers[peer] = (peer_pipe){.sender = {PTHREAD_COND_INITIALIZER},
                                         .receiver = {PTHREAD_COND_INITIALIZER}};
}

/* If all cores are computing, the thread might otherwise wait milliseconds for its turn. The
 * library would take that for a slow link. */
static void wake(python_thread *thread) {
    pthread_cond_signal(&thread->has_work);
    sched_yield();
}

static uint8_t *next_outbox(const pl_pipes *self, int peer) {
    return self->outboxes +
           (2 * (size_t)peer + self->peers[peer].messages % 2) * self->message_size;
}

pulse_status pulse_python_send(void *pipes, int peer, const void *data, size_t size,
                               size_t *taken) {
    pl_pipes *self = pipes;
    peer_pipe *to = &self->peers[peer];
    pthread_mutex_lock(&self->lock);
    *taken = PL_MIN(size, self->message_size - PREFIX - to->filled);
    memcpy(next_outbox(self, peer) + PREFIX + to->filled, data, *taken);
    to->filled += *taken;
    bool wakes = !to->sender.is_busy;
    pthread_mutex_unlock(&self->lock);
    if (wakes)
        wake(&to->sender);
    return PULSE_OK;
}

pulse_status pulse_python_receive(void *pipes, int peer, void *data, size_t capacity,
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

pulse_status pulse_python_progress(void *pipes, size_t *unsent) {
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

size_t pulse_python_next_message(pl_pipes *pipes, int peer) {
    peer_pipe *to = &pipes->peers[peer];
    pthread_mutex_lock(&pipes->lock);
    to->sending = 0;
    to->sender.is_busy = false;
    while (to->filled == 0 && !pipes->is_closed)
        pthread_cond_wait(&to->sender.has_work, &pipes->lock);
    size_t size = pipes->is_closed ? 0 : PREFIX + to->filled;
    if (size > 0) {
        const uint32_t filled = (uint32_t)to->filled;
        memcpy(next_outbox(pipes, peer), (uint32_t[]){filled, filled, filled}, PREFIX);
        to->sender.is_busy = true;
        to->sending = to->filled;
        to->filled = 0;
        to->messages++;
    }
    pthread_mutex_unlock(&pipes->lock);
    return size;
}

static size_t size_by_majority(const void *message) {
    uint32_t copies[3];
    memcpy(copies, message, sizeof copies);
    return copies[0] == copies[1] ? copies[0] : copies[2];
}

int pulse_python_hand_over(pl_pipes *pipes, int peer, const void *message, size_t capacity) {
    peer_pipe *from = &pipes->peers[peer];
    pthread_mutex_lock(&pipes->lock);
    if (message) {
        from->unread = (pl_span){(const uint8_t *)message + PREFIX,
                                 PL_MIN(size_by_majority(message), capacity - PREFIX)};
        from->is_wanted = false;
    }
    from->receiver.is_busy = false;
    while (!from->is_wanted && !pipes->is_closed)
        pthread_cond_wait(&from->receiver.has_work, &pipes->lock);
    bool goes_on = from->receiver.is_busy = !pipes->is_closed;
    pthread_mutex_unlock(&pipes->lock);
    return goes_on;
}

void pulse_python_break_pipe(pl_pipes *pipes, int peer, int is_sender) {
    python_thread *broken = is_sender ? &pipes->peers[peer].sender : &pipes->peers[peer].receiver;
    pthread_mutex_lock(&pipes->lock);
    broken->has_failed = true;
    broken->is_busy = false;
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
