/* A pulse_transport's streams, whose bytes Python threads move as messages: one thread to send to
 * each peer, and one to receive from it. The callbacks are in C because they are called so often
 * that taking the GIL for them would slow training down.
 *
 * A message starts with the size of the rest, in four bytes and three times over, so that damage to
 * one copy does not cost the stream its framing. */
#ifndef PL_PYTHON_PIPES_H
#define PL_PYTHON_PIPES_H

#include "pulseloco.h"

/* The transport's context. It starts with the status that pulse_python_test reads. */
typedef struct pl_pipes pl_pipes;

/* Python owns the memory, which starts zeroed, and keeps it while anything may use it. */
PULSE_API size_t pulse_python_pipes_size(int ranks);
/* `outboxes` has room for two messages of `message_size` bytes for each rank. */
PULSE_API void pulse_python_open_pipes(pl_pipes *pipes, int ranks, void *outboxes,
                                       size_t message_size);

PULSE_API pulse_status pulse_python_send(void *pipes, int peer, const void *data, size_t size,
                                         size_t *taken);
PULSE_API pulse_status pulse_python_receive(void *pipes, int peer, void *data, size_t capacity,
                                            size_t *received);
PULSE_API pulse_status pulse_python_progress(void *pipes, size_t *unsent);

/* For the sending thread, once its last message has gone. Waits for bytes to send, and returns the
 * size of their message, or 0 if the pipes are closed. Messages alternate between the peer's two
 * outboxes. */
PULSE_API size_t pulse_python_next_message(pl_pipes *pipes, int peer);

/* For the receiving thread. Hands over a message of at most `capacity` bytes, unless it is NULL.
 * Waits until that has been read and the library wants more, and then returns 1; or 0 if the pipes
 * are closed. So between collective calls, the thread is not stuck in a receive. */
PULSE_API int pulse_python_hand_over(pl_pipes *pipes, int peer, const void *message,
                                     size_t capacity);

/* For either thread, in place of its next call. It fails the callbacks that wait for that thread.
 */
PULSE_API void pulse_python_break_pipe(pl_pipes *pipes, int peer, int is_sender);

/* Ends the threads' waits in C. Returns 1 if any thread is still sending or receiving. */
PULSE_API int pulse_python_close_pipes(pl_pipes *pipes);

#endif
