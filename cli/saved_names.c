#include "saved_names.h"

#define FROZEN "the frozen "

const char *saved_name(const pl_declared *tensor, size_t index, const json_t *renamed) {
    const json_t *names = json_object_get(tensor->record, "saved_as");
    const char *name = names   ? json_string_value(json_array_get(names, index))
                       : index ? NULL
                               : tensor->name;
    const json_t *other = name ? json_object_get(renamed, name) : NULL;
    return other ? json_string_value(other) : name;
}

/* ---- Adapters -------------------------------------------------------------------------------- */

/* Looks for a name without what lies from `cut` to `rest`. */
static const char *find_without(const pl_checkpoint *adapter, const char *name, const char *cut,
                                const char *rest) {
    const pl_part *found = NULL;
    for (int i = 0; i < 2 && !found; i++) {
        json_t *text =
            json_sprintf("%s%.*s%s", i ? "base_model.model." : "", (int)(cut - name), name, rest);
        found = text ? find_tensor(adapter, json_string_value(text)) : NULL;
        json_decref(text);
    }
    return found ? found->name : NULL;
}

/* PEFT leaves out the adapter's name, as in "lora_A.default.weight", and sometimes a neighbour too,
 * as in "modules_to_save.default.weight". */
static const char *find_in_adapter(const pl_checkpoint *adapter, const char *name) {
    const char *found = find_without(adapter, name, name, name);
    for (const char *cut = name + strlen(name); !found && cut-- > name;) {
        const char *rest = cut;
        for (int parts = 0; parts < 2 && !found && *rest == '.'; parts++) {
            rest = strchrnul(rest + 1, '.');
            found = find_without(adapter, name, cut, rest);
        }
    }
    return found;
}

json_t *match_adapter_names(const pl_manifest *manifest, const pl_checkpoint *adapter) {
    json_t *renamed = json_object();
    json_t *taken = json_object();
    bool is_ambiguous = false;
    for (size_t i = 0; i < manifest->tensor_count; i++) {
        const char *name;
        for (size_t k = 0; (name = saved_name(&manifest->tensors[i], k, NULL)); k++) {
            const char *found = find_in_adapter(adapter, name);
            is_ambiguous |= found && json_object_get(taken, found);
            if (found && pl_put(taken, found, json_true()))
                pl_put(renamed, name, json_string(found));
        }
    }
    if (is_ambiguous) /* as when the run trains two adapters */
        json_object_clear(renamed);
    json_decref(taken);
    return renamed;
}

/* ---- Frozen weights -------------------------------------------------------------------------- */

/* A run's names lack the prefix that all of a model's have, and its saved names do not. Returns a
 * saved name, and sets how much of it is that prefix. */
static const char *find_prefix(const pl_declared *tensor, int *length) {
    for (size_t i = 0; saved_name(tensor, i, NULL); i++) {
        const char *name = saved_name(tensor, i, NULL);
        *length = (int)strlen(name) - (int)strlen(tensor->name);
        if (*length >= 0 && strcmp(name + *length, tensor->name) == 0)
            return name;
    }
    *length = 0;
    return "";
}

json_t *list_frozen(const pl_manifest *manifest) {
    int length;
    const char *prefix = find_prefix(manifest->tensors, &length);
    json_t *frozen = json_object();
    const char *key;
    json_t *term;
    json_object_foreach(json_object_get(manifest->document, "terms"), key, term) {
        if (strncmp(key, FROZEN, strlen(FROZEN)) != 0 || !json_is_string(term))
            continue;
        /* The opaque ones are of weights that the optimizer never saw, and have whole names. */
        const bool is_opaque = !strchr(json_string_value(term), '[');
        json_t *name = json_sprintf("%.*s%s", is_opaque ? 0 : length, prefix, key + strlen(FROZEN));
        json_object_set(frozen, json_string_value(name), term);
        json_decref(name);
    }
    return frozen;
}
