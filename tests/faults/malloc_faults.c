/* Under LD_PRELOAD, this fails the process's allocation number MALLOC_FAULTS_AT, and prints a line
 * when it does.
 */
#include "faults/malloc_faults.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* These run before a sanitizer is ready. Its allocator comes next if there is one. */
#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))
#define KNOWN_AS(symbol) __asm__(symbol) __attribute__((weak))

void *checked_malloc(size_t) KNOWN_AS("__interceptor_malloc");
void *checked_calloc(size_t, size_t) KNOWN_AS("__interceptor_calloc");
void *checked_realloc(void *, size_t) KNOWN_AS("__interceptor_realloc");
void *checked_memalign(size_t, size_t) KNOWN_AS("__interceptor_memalign");
void *plain_malloc(size_t) KNOWN_AS("__libc_malloc");
void *plain_calloc(size_t, size_t) KNOWN_AS("__libc_calloc");
void *plain_realloc(void *, size_t) KNOWN_AS("__libc_realloc");
void *plain_memalign(size_t, size_t) KNOWN_AS("__libc_memalign");

static _Thread_local malloc_faults *own __attribute__((tls_model("initial-exec")));
static malloc_faults *everyones;

malloc_faults *inject_malloc_faults(malloc_faults *plan) {
    malloc_faults *before = own;
    own = plan;
    return before;
}

__attribute__((constructor)) static void read_variable(void) {
    static malloc_faults plan;
    const char *at = getenv("MALLOC_FAULTS_AT");
    if (at) {
        plan.at = strtoull(at, NULL, 10);
        everyones = &plan;
    }
}

EARLY static bool strikes(const void *caller) {
    malloc_faults *plan = own ? own : everyones;
    Dl_info place;
    if (!plan || (plan->only && !(dladdr(caller, &place) && strstr(place.dli_fname, plan->only))))
        return false;
    size_t number = __atomic_fetch_add(&plan->seen, 1, __ATOMIC_RELAXED);
    if (number != plan->at && !(plan->lasts && number > plan->at))
        return false;
    static const char report[] = "a malloc failed\n";
    if (plan == everyones && write(STDOUT_FILENO, report, sizeof report - 1) < 0)
        abort();
    errno = ENOMEM;
    return true;
}

/* glibc's own version does not check one of its allocations, so none may fail inside it. */
void *spared_fts_open(void *paths, int options, void *order) __asm__("fts64_open");
void *spared_fts_open(void *paths, int options, void *order) {
    void *(*next)(void *, int, void *);
    inject_malloc_faults(&(malloc_faults){SIZE_MAX});
    *(void **)&next = dlsym(RTLD_NEXT, "fts64_open");
    void *tree = next(paths, options, order);
    inject_malloc_faults(NULL);
    return tree;
}

/* LeakSanitizer ignores what the dynamic loader allocates, and knows that by malloc's caller. The
 * wrappers below hide the caller, so the loader has to be named. */
__attribute__((visibility("default"))) const char *
leaks_to_ignore(void) __asm__("__lsan_default_suppressions");
const char *leaks_to_ignore(void) {
    return "leak:ld-linux";
}

#define STRIKES strikes(__builtin_return_address(0))

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
EARLY void *malloc(size_t size) {
    return STRIKES ? NULL : (checked_malloc ? checked_malloc : plain_malloc)(size);
}

EARLY void *calloc(size_t count, size_t size) {
    return STRIKES ? NULL : (checked_calloc ? checked_calloc : plain_calloc)(count, size);
}

EARLY void *realloc(void *memory, size_t size) {
    return STRIKES ? NULL : (checked_realloc ? checked_realloc : plain_realloc)(memory, size);
}

EARLY void *aligned_alloc(size_t alignment, size_t size) {
    return STRIKES ? NULL : (checked_memalign ? checked_memalign : plain_memalign)(alignment, size);
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
