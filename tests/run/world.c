#include "run/world.h"

#include <stdlib.h>

#include "base/interrupt.h"
#include "support/expect.h"

enum {
    MOST_EVENTS = 1 << 18,
    STACK_BYTES = 256 << 10,
    MOST_AT_ONCE = 100000 /* more events at one instant are taken for a loop */
};

typedef struct event {
    double time;
    uint64_t order;
    action what;
    actor *owner;
    void *subject;
    uint64_t nap; /* if not 0, the event is dropped unless its owner is still in that one */
} event;

static event heap[MOST_EVENTS];
static size_t events;
static uint64_t scheduled;
static double now;
static rng random_;
static int unfinished;
static actor *running;
static ucontext_t scheduler;

/* AddressSanitizer must be told when the stack changes. Without it, these are NULL. */
void leaving_stack(void **saved, const void *bottom,
                   size_t size) __asm__("__sanitizer_start_switch_fiber") __attribute__((weak));
void entered_stack(void *saved, const void **bottom,
                   size_t *size) __asm__("__sanitizer_finish_switch_fiber") __attribute__((weak));
static const void *main_stack;
static size_t main_stack_size;

void reset_world(uint64_t seed) {
    events = scheduled = 0;
    now = 0;
    random_ = (rng){seed};
}

double world_time(void) {
    return now;
}

size_t draw(size_t bound) {
    return random_below(&random_, bound);
}

double draw_between(double least, double most) {
    return least + (most - least) * (double)draw(1 << 20) / (1 << 20);
}

static bool is_before(const event *a, const event *b) {
    return a->time != b->time ? a->time < b->time : a->order < b->order;
}

static void push(event added) {
    if (!EXPECT(events < MOST_EVENTS))
        abort();
    added.order = scheduled++;
    size_t at = events++;
    for (; at > 0 && is_before(&added, &heap[(at - 1) / 2]); at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = added;
}

static event pop(void) {
    const event first = heap[0];
    const event last = heap[--events];
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < events; at = child) {
        child += child + 1 < events && is_before(&heap[child + 1], &heap[child]);
        if (!is_before(&heap[child], &last))
            break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return first;
}

void schedule(double delay, action what, actor *owner, void *subject) {
    push((event){now + delay, 0, what, owner, subject});
}

bool run_world(double until) {
    for (int at_once = 0; unfinished > 0 && events > 0 && now < until && at_once < MOST_AT_ONCE;) {
        event next = pop();
        const actor *owner = next.owner;
        at_once = next.time > now ? 0 : at_once + 1;
        now = next.time;
        if (owner && (owner->is_dead || (next.nap && next.nap != owner->naps)))
            continue;
        if (owner && owner->paused_until > now) {
            next.time = owner->paused_until + draw_between(0, 0.001);
            push(next);
        } else {
            next.what(next.owner, next.subject);
        }
    }
    return unfinished == 0;
}

/* ---- Coroutines ------------------------------------------------------------------------------ */

static void switch_stacks(ucontext_t *from, const ucontext_t *to, bool is_for_good) {
    const bool is_leaving = to == &scheduler;
    volatile bool is_back = false;
    void *saved = NULL;
    getcontext(from); /* since the sanitizer's swapcontext is slow, and warns */
    if (!is_back) {
        is_back = true;
        if (leaving_stack)
            leaving_stack(is_for_good ? NULL : &saved, is_leaving ? main_stack : running->stack,
                          is_leaving ? main_stack_size : STACK_BYTES);
        setcontext(to);
    }
    if (entered_stack)
        entered_stack(saved, NULL, NULL);
}

static void enter(void) {
    if (entered_stack)
        entered_stack(NULL, &main_stack, &main_stack_size);
    running->program(running, NULL);
    running->has_ended = running->is_dead = true;
    switch_stacks(&running->context, &scheduler, true);
}

static void resume(actor *self, void *unused) {
    (void)unused;
    running = self;
    self->naps++;
    switch_stacks(&scheduler, &self->context, false);
    inject_malloc_faults(NULL);
    running = NULL;
    if (self->has_ended) {
        free(self->stack);
        unfinished--;
    }
}

void start_actor(actor *self, double delay) {
    getcontext(&self->context);
    self->context.uc_stack.ss_sp = self->stack = malloc(STACK_BYTES);
    self->context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&self->context, enter, 0);
    self->naps = 1;
    unfinished++;
    schedule(delay, resume, self, NULL);
}

actor *running_actor(void) {
    return running;
}

void sleep_for(actor *self, double seconds) {
    if (self->is_dead)
        return;
    push((event){now + seconds, 0, resume, self, NULL, self->naps});
    switch_stacks(&self->context, &scheduler, false);
}

void wake(actor *self) {
    push((event){now, 0, resume, self, NULL, self->naps});
}

static bool always(void *unused) {
    (void)unused;
    return true;
}

void kill_actor(actor *self) {
    if (self->has_ended)
        return;
    self->is_dead = true;
    pl_swap_interrupt_source((pl_interrupt_source){always, .fired = true});
    resume(self, NULL);
    pl_swap_interrupt_source((pl_interrupt_source){0});
}
