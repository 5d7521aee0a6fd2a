/* Understands Hugging Face's sharded checkpoints, whose index says which file has each tensor. */
#ifndef CLI_SHARD_INDEX_H
#define CLI_SHARD_INDEX_H

#include <jansson.h>
#include <limits.h>

#include "sync/checkpoint.h"

#define MODEL_INDEX "model.safetensors.index.json"

/* True if a path in a folder is model.safetensors, or a numbered shard of it. */
bool is_model_shard(const char *path);

/* True if a path is named like the index of any sharded model. */
bool is_shard_index(const char *path);
/* Copies a file name without its "-00001-of-00002", which gives the name that loaders look for when
 * the model is one file. */
void unsharded_name(const char *name, char whole[NAME_MAX + 1]);

/* Returns an index's object of tensor names and file names, which the caller releases. Returns NULL
 * on failure, with PULSE_ERROR_CORRUPT if the file is no index. */
json_t *read_weight_map(const pl_store *file, pl_error *error);

/* Fails if a checkpoint, which was read from `folder`, has an index that is damaged or disagrees
 * with the shards, or lacks a shard that the "-of-N" in another shard's name implies. */
bool check_shards(const pl_checkpoint *checkpoint, const char *folder, pl_error *error);

#endif
