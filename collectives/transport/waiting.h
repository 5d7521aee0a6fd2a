/* Tells the user which ranks a collective call is waiting for. */
#ifndef PL_WAITING_H
#define PL_WAITING_H

#include "transport/exchange.h"
#include "transport/stream.h"

/* What a call travels over. */
typedef struct pl_wait {
    const pl_exchanges *exchanges;
    const pl_streams *streams; /* NULL if the call uses exchanges */
} pl_wait;

/* Writes a line to stderr. It bypasses the log, which is off by default, and whose callback must
 * not be called from a round's background thread. */
void pl_tell_of_wait(pl_wait wait);

/* Appends the ranks to the text of a timeout. */
void pl_add_awaited(pl_wait wait, pl_error *error);

#endif
