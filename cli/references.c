#include "references.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "json_guard.h"
#include "model_names.h"
#include "paths.h"

typedef struct search {
    const char *root;
    const char *folder;
    pl_store *paths;
    pl_error *error;
} search;

/* Lists a name in the folder, if it exists and is not listed yet. */
static bool add_name(const search *self, const char *name) {
    char path[PATH_MAX];
    char full[PATH_MAX];
    bool is_new = name && name[0] && join_path(path, self->folder, name) &&
                  join_path(full, self->root, path) && !has_path(self->paths, path) &&
                  access(full, F_OK) == 0;
    return !is_new || add_path(self->paths, path, self->error);
}

/* Leaves *text NULL if the file cannot be read. That is reported once the checkpoint is opened. */
static bool read_if_possible(const char *path, char **text, size_t *size, pl_error *error) {
    pl_store file;
    pl_error cause = {0};
    *text = pl_store_open(&file, path, &cause) ? read_text(&file, &cause) : NULL;
    *size = file.size;
    pl_store_close(&file);
    return cause.status != PULSE_ERROR_MEMORY || pl_no_memory(error);
}

static bool add_source_file(const search *self, const char *module, size_t length) {
    char name[NAME_MAX + 1];
    if (length + sizeof ".py" > sizeof name)
        return true;
    snprintf(name, sizeof name, "%.*s.py", (int)length, module);
    for (char *dot = name; (dot = strchr(dot, '.')) < name + length;)
        *dot = '/';
    return name[0] == '/' || add_name(self, name);
}

static bool add_imports(const search *self, const char *full_path) {
    char *text;
    size_t size;
    bool done = read_if_possible(full_path, &text, &size, self->error);
    for (char *rest = text; done && rest;) {
        char imported[NAME_MAX + 1];
        if (sscanf(strsep(&rest, "\r\n"), " from .%255[^ \t]", imported) == 1)
            done = add_source_file(self, imported, strlen(imported));
    }
    free(text);
    return done;
}

/* Adds a Python module, and the modules beside it that it imports. The list's end is the queue. */
static bool add_module(const search *self, const char *module, size_t length) {
    size_t next = self->paths->size;
    bool done = add_source_file(self, module, length);
    while (done && next < self->paths->size) {
        const char *path = (const char *)self->paths->data + next;
        char full[PATH_MAX];
        next += strlen(path) + 1;
        done = !join_path(full, self->root, path) || add_imports(self, full);
    }
    return done;
}

/* NOLINTBEGIN(misc-no-recursion): parse_like_python limits the depth. */
/* Adds the module of each "MODULE.CLASS" or "REPOSITORY--MODULE.CLASS" in a value, at any depth. */
static bool add_classes(const search *self, json_t *value) {
    const char *text = json_string_value(value);
    if (text) {
        const char *module = strstr(text, "--") ? strstr(text, "--") + 2 : text;
        const char *dot = strrchr(module, '.');
        return !dot || add_module(self, module, (size_t)(dot - module));
    }
    bool done = true;
    for (size_t i = 0; done && i < json_array_size(value); i++)
        done = add_classes(self, json_array_get(value, i));
    const char *key;
    json_t *inner;
    json_object_foreach(value, key, inner) {
        done = done && add_classes(self, inner);
    }
    return done;
}

/* A processor's configuration holds those of its parts, so auto_map may be at any depth. */
static bool search_config(const search *self, json_t *config) {
    bool done = true;
    const char *key;
    json_t *value;
    json_object_foreach(config, key, value) {
        bool names_code = strcmp(key, "auto_map") == 0 || strcmp(key, "custom_pipelines") == 0;
        done = done && (names_code ? add_classes : search_config)(self, value);
    }
    return done;
}
/* NOLINTEND(misc-no-recursion) */

/* The router of sentence-transformers has a subfolder for each key of "types". */
static bool search_router(const search *self, json_t *config) {
    bool done = true;
    const char *folder;
    json_t *type;
    json_t *types = json_object_get(config, "structure") ? json_object_get(config, "types") : NULL;
    json_object_foreach(types, folder, type) {
        done = done && add_name(self, folder) && add_classes(self, type);
    }
    return done;
}

static bool search_modules(const search *self, json_t *modules) {
    bool done = true;
    for (size_t i = 0; done && i < json_array_size(modules); i++) {
        json_t *module = json_array_get(modules, i);
        done = add_name(self, json_string_value(json_object_get(module, "path"))) &&
               add_classes(self, json_object_get(module, "type"));
    }
    return done;
}

/* A pipeline lists each component as FOLDER: [MODULE, CLASS], where MODULE is a library or a file
 * in FOLDER. It gives its own class in the same way, or has that in pipeline.py. */
static bool search_pipeline(const search *self, json_t *index) {
    bool done = add_module(self, "pipeline", strlen("pipeline"));
    const char *key;
    json_t *value;
    json_object_foreach(index, key, value) {
        const char *module = json_string_value(json_array_get(value, 0));
        const char *component = strcmp(key, "_class_name") == 0 ? "" : key;
        char folder[PATH_MAX];
        if (done && module && join_path(folder, self->folder, component))
            done = add_name(self, component) &&
                   add_module(&(search){self->root, folder, self->paths, self->error}, module,
                              strlen(module));
    }
    return done;
}

bool add_references(const char *root, const char *folder, const char *name, pl_store *paths,
                    pl_error *error) {
    const search self = {root, folder, paths, error};
    char path[PATH_MAX];
    char full[PATH_MAX];
    if (!join_path(path, folder, name) || !join_path(full, root, path))
        return true;
    if (strcmp(name, "additional_chat_templates") == 0)
        return add_name(&self, name);
    if (strcmp(name, "custom_generate") == 0) {
        const search inside = {root, path, paths, error};
        return add_module(&inside, "generate", strlen("generate")) &&
               add_name(&inside, "requirements.txt");
    }
    bool is_pipeline = fnmatch("*model_index.json", name, 0) == 0;
    bool is_list = strcmp(name, "modules.json") == 0;
    if (!is_model_file(name) || !(is_pipeline || is_list || fnmatch("*config.json", name, 0) == 0))
        return true;
    char *text;
    size_t size;
    bool done = read_if_possible(full, &text, &size, error);
    json_t *json = text ? parse_like_python(text, size, &(json_error_t){0}) : NULL;
    done = done && (is_pipeline ? search_pipeline(&self, json)
                    : is_list   ? search_modules(&self, json)
                                : search_config(&self, json) && search_router(&self, json));
    json_decref(json);
    free(text);
    return done;
}
