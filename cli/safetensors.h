/* The safetensors format: a 64-bit length, a JSON header of that length, and the tensors. */
#ifndef CLI_SAFETENSORS_H
#define CLI_SAFETENSORS_H

#include "source.h"

/* Adds the file's parts to the source's last file. The header is kept as it is, byte for byte. */
bool read_safetensors(source *to, const pl_store *file, pl_error *error);

/* Adds a new header and these tensors to the source's last file. */
bool lay_out_safetensors(source *to, const pl_checkpoint *weights, pl_error *error);

#endif
