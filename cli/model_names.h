/* Knows the files of a model by the names that transformers, PEFT, diffusers, sentence-transformers
 * and vLLM look for. Each function takes a name without its folder. */
#ifndef CLI_MODEL_NAMES_H
#define CLI_MODEL_NAMES_H

#include <stdbool.h>

/* True for safetensors, their index, and the configuration and tokenizer files. */
bool is_model_file(const char *name);
/* True for a file that only a model's folder has. Any program may have a config.json. */
bool marks_model_folder(const char *name);
/* True for weights that loaders fall back on where a folder has no safetensors. */
bool is_pickled_weights(const char *name);
/* True for a folder in which a trainer keeps an earlier step, such as checkpoint-500. */
bool is_saved_step(const char *name);

#endif
