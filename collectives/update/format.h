/* Writes and reads the bytes of an update, which docs/update-format.md specifies. Readers are safe
 * on any bytes, and fail with a clause for the caller to quote. */
#ifndef PL_UPDATE_FORMAT_H
#define PL_UPDATE_FORMAT_H

#include "update/shards.h"

/* Fails if an update could not name all these shards. */
bool pl_check_index_size(const pl_shards *shards, pl_error *error);

/* Joins a packet for each chunk of the shards into an update, which is kept in `storage`. */
bool pl_write_update(const pl_kernels *kernels, const pl_shards *shards, const pl_span *packets,
                     pl_storage storage, pulse_update *update, pl_error *error);

typedef struct pl_update_parts {
    pl_span index; /* compressed */
    size_t index_size;
    pl_span chunks;
} pl_update_parts;

/* Checks the header and the checksum. */
bool pl_open_update(const pl_kernels *kernels, pulse_update update, pl_update_parts *parts,
                    pl_error *error);

/* Decompresses the index into `to`, which has parts->index_size bytes. */
bool pl_expand_index(const pl_update_parts *parts, uint8_t *to, pl_error *error);

/* Consumes one record of an expanded index. *name points into it. */
bool pl_take_record(pl_span *index, const char **name, pl_block *block, pl_error *error);

/* Adds a record's words to those of the records before it. */
bool pl_count_words(const pl_block *block, size_t *words, pl_error *error);

/* Consumes the next chunk of parts.chunks. */
bool pl_take_packet(pl_span *chunks, pl_span *packet, pl_error *error);
bool pl_check_no_more_chunks(pl_span chunks, pl_error *error);

/* These fail: with the `fault` of pl_read_entries, and for an entry in a record's padding. */
bool pl_blame_chunk(size_t chunk, const char *first_tensor, const pl_error *fault, pl_error *error);
bool pl_blame_padding(const char *tensor, pl_error *error);

#endif
