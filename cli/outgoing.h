/* Opens the checkpoint that `publish` or `diff` is to send. */
#ifndef CLI_OUTGOING_H
#define CLI_OUTGOING_H

#include "commands.h"
#include "source.h"

/* Opens asked->paths[1], checks that it is a whole model, and says what is left out of it. Close
 * the source whether or not this succeeds. */
bool open_outgoing(source *self, const request *asked, pl_error *error);

#endif
