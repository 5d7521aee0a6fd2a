/* Reads a checkpoint on the disk, a safetensors file or a folder with some, into a `source`. Only
 * the headers are read, and the files stay open. */
#ifndef CLI_READ_CHECKPOINT_H
#define CLI_READ_CHECKPOINT_H

#include "selection.h"
#include "source.h"

/* Close the source whether or not these succeed. */
bool open_source(source *self, const char *path, const selection *wanted, pl_error *error);
/* The same, for a folder whose files have been selected. */
bool open_listed(source *self, const char *folder, const listing *files, pl_error *error);

#endif
