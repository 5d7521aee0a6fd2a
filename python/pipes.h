/* The part of a pulse_transport on a process group that is in C. These callbacks are called so
 * often that taking the GIL for them would slow training down.
 *
 * Python threads move the streams' bytes as messages: one thread to send to each peer, and one to
 * receive from it. A message starts with the size of the rest, in four bytes and three times over,
 * so that damage to one copy does not cost the stream its framing. */
#ifndef PL_PYTHON_PIPES_H
#define PL_PYTHON_PIPES_H

#include <stdbool.h>

#include "pulseloco.h"

enum {
    PL_PIPES_BYTES = 8192,
    PL_PIPES_MOST_RANKS = 32 /* with streams, which cost two threads for each peer */
};

/* The transport's context. Python owns its PL_PIPES_BYTES, which start zeroed, and keeps them while
 * anything may use them. First comes an int for `test` to read: Python sets it to -1 when an
 * exchange starts, and to its status when it ends. */
typedef struct pl_pipes pl_pipes;

/* Completes a transport that has its context, rank and ranks: with `test`, and with streams unless
 * `outboxes` is NULL. That has room for two messages of `outbox_size` bytes for each rank. */
PULSE_API void pulse_python_open_pipes(pulse_transport *transport, void *outboxes,
                                       size_t outbox_size, size_t inbox_size);

/* Sends the message at an offset in the outboxes. Returns false if that failed. */
typedef bool (*pl_send_message)(int peer, size_t offset, size_t size);
/* Returns the inbox with a peer's next message, or NULL on failure. The last one has been read. It
 * is called only when the library wants bytes, so no thread is stuck in it between collectives. */
typedef const void *(*pl_receive_message)(int peer);

/* The body of each of the streams' threads. It serves one pipe that has no thread yet, until the
 * pipes are closed or a callback fails. */
PULSE_API void pulse_python_serve_pipe(pl_pipes *pipes, pl_send_message send,
                                       pl_receive_message receive);

/* Ends the threads. Returns 1 if any is in a callback, and so will end only once that returns. */
PULSE_API int pulse_python_close_pipes(pl_pipes *pipes);

#endif
