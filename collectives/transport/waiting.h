/* Tells the user which ranks a collective call is waiting for. */
#ifndef PL_WAITING_H
#define PL_WAITING_H

#include "transport/channel.h"

/* Writes a line to stderr. It bypasses the log, which is off by default, and whose callback must
 * not be called from a round's background thread. */
void pl_tell_of_wait(const pl_channel *channel);

/* Appends the ranks to the text of a timeout. */
void pl_add_awaited(const pl_channel *channel, pl_error *error);

#endif
