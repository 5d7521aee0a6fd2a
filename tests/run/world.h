/* Virtual time, and processes that take turns in it on one thread. A seed decides everything. */
#ifndef WORLD_H
#define WORLD_H

#include <ucontext.h>

#include "faults/malloc_faults.h"
#include "support/data.h"

typedef struct actor actor;
typedef void (*action)(actor *owner, void *subject);

/* A process. Its program is a coroutine, and what its other threads do are events. */
struct actor {
    action program;
    malloc_faults *faults; /* for the library's allocations, or NULL */
    double paused_until;
    bool is_dead; /* no event of its own happens any more, and it never sleeps */
    bool has_ended;
    uint64_t naps;
    ucontext_t context;
    void *stack;
};

void reset_world(uint64_t seed);
double world_time(void);
/* Returns false if some actor has not ended at that time. */
bool run_world(double until);

size_t draw(size_t bound);
double draw_between(double least, double most);

/* An event that has an owner waits while that is paused, and is dropped if it is dead. */
void schedule(double delay, action what, actor *owner, void *subject);

void start_actor(actor *self, double delay);
/* The actor whose program is running, or NULL. */
actor *running_actor(void);
void sleep_for(actor *self, double seconds);
void wake(actor *self);
/* From an event. The program runs to its end at once, and every wait of the library's fails. */
void kill_actor(actor *self);

#endif
