#include "model_names.h"

#include <fnmatch.h>

#include "paths.h"
#include "shard_index.h"

/* clang-format off */
static const char *const markers[] = {
    "adapter_config.json", "model_index.json", "modular_model_index.json", "modules.json",
    "preprocessor_config.json", "processor_config.json", "scheduler_config.json", "tokenizer.json",
    "tokenizer_config.json", NULL};

/* There is no "*_config.json" here, because trainers save their settings, with tokens, as such. */
static const char *const others[] = {
    /* Models and processors. */
    "config.json", "config.[0-9]*.json", "generation_config.json", "*.jinja", "chat_template.json",
    "video_preprocessor_config.json", "audio_tokenizer_config.json", "decision.json",
    "decision_config.json", "judge_config.json", "calibration.json", "spk_dict.pt",
    /* Tokenizers. */
    "tokenizer.[0-9]*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "vocab.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken", "bpe.codes", "byte_maps.json",
    "dict.txt", "emoji.json", "entity_vocab.json", "normalizer.json", "prophetnet.tokenizer",
    "target_vocab.json", "vocab-src.json", "vocab-tgt.json", "word_pronunciation.json",
    "word_shape.json",
    /* Mistral's format, and quantized models. */
    "params.json", "tekken.json", "tokenizer.model.v*", "tokenizer.mm.model.v*",
    "hf_quant_config.json", "quant_config.json", "quantize_config.json", "quantization_config.json",
    /* diffusers. */
    "guider_config.json", "modular_config.json",
    /* sentence-transformers. */
    "config_sentence_transformers.json", "sentence_*_config.json", "router_config.json",
    "cnn_config.json", "lstm_config.json", "wordembedding_config.json",
    "phrasetokenizer_config.json", "whitespacetokenizer_config.json", NULL};

static const char *const pickles[] = {
    "*pytorch_model*.bin", "*pytorch_model.bin.index*.json", "adapter_model.bin", NULL};

static const char *const steps[] = {
    "checkpoint[-_][0-9]*", "tmp-checkpoint-[0-9]*", "global_step*[0-9]", "step[-_][0-9]*",
    "epoch[-_][0-9]*", NULL};
/* clang-format on */

static bool matches_any(const char *const *patterns, const char *name) {
    while (*patterns && fnmatch(*patterns, name, FNM_PERIOD) != 0)
        patterns++;
    return *patterns != NULL;
}

bool marks_model_folder(const char *name) {
    return has_tensors(name) || is_shard_index(name) || matches_any(markers, name);
}

bool is_model_file(const char *name) {
    return marks_model_folder(name) || matches_any(others, name);
}

bool is_pickled_weights(const char *name) {
    return matches_any(pickles, name);
}

bool is_saved_step(const char *name) {
    return matches_any(steps, name);
}
