/* If one allocation fails in Jansson's lexer and the next succeeds, it drops a character of the
 * text. So here, once one has failed in a parse, the rest of that parse's do too. The linker sends
 * the library's calls this way. */
#include <jansson.h>
#include <string.h>

#include "faults/malloc_faults.h"

json_t *real_loadb(const char *, size_t, size_t, json_error_t *) __asm__("__real_json_loadb");
json_t *load_bytes(const char *, size_t, size_t, json_error_t *) __asm__("__wrap_json_loadb");
json_t *load_text(const char *, size_t, json_error_t *) __asm__("__wrap_json_loads");

json_t *load_bytes(const char *text, size_t size, size_t flags, json_error_t *error) {
    malloc_faults *plan = inject_malloc_faults(NULL);
    inject_malloc_faults(plan);
    const bool is_extended = plan && !plan->lasts && !has_failed_malloc(plan);
    if (is_extended)
        plan->lasts = true;
    json_t *parsed = real_loadb(text, size, flags, error);
    if (is_extended)
        plan->lasts = false;
    return parsed;
}

json_t *load_text(const char *text, size_t flags, json_error_t *error) {
    return load_bytes(text, strlen(text), flags, error);
}
