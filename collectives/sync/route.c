/* Plans routes through a chain, and tries them in turn. The functions are declared in chain.h. */
#include <inttypes.h>
#include <stdlib.h>

#include "sync/chain.h"

enum {
    LISTINGS = 8 /* how often one pull may list the chain, if a publisher prunes under it */
};

/* True if `own` has every part of the patch's base, including those that are not tensors. The
 * caller has already compared the weights' digests. */
static bool can_apply(pl_chain *chain, pl_entry *entry, const pl_checkpoint *own) {
    if (own->file_count == 0)
        return true;
    pulse_patch *patch = pl_entry_open(chain, entry);
    bool fits = patch && pl_check_base(patch, own, &(pl_error){0});
    pulse_patch_destroy(patch);
    return fits;
}

/* Searches backwards from `step`, listing patches in `backwards`. Returns how many of those the
 * cheapest route uses, or -1 if there is no route. Sets *anchor if the route starts from one. */
static ptrdiff_t find_cheapest_route(pl_chain *chain, pl_chain_step *step, const pl_checkpoint *own,
                                     pl_entry **backwards, pl_entry **anchor) {
    uint64_t own_digest = own ? pl_weights_digest(own) : 0;
    uint64_t least = UINT64_MAX;
    ptrdiff_t best = -1;
    uint64_t bytes = 0;
    for (ptrdiff_t count = 0; step;) {
        const pl_header *header = pl_entry_header(chain, &step->entries[PL_ANCHOR_FILE]);
        if (header && bytes + header->size < least) {
            least = bytes + header->size;
            best = count;
            *anchor = &step->entries[PL_ANCHOR_FILE];
        }
        pl_entry *patch = &step->entries[PL_PATCH_FILE];
        if (!(header = pl_entry_header(chain, patch)) || (bytes += header->size) >= least)
            break;
        backwards[count++] = patch;
        if (own && header->base_digest == own_digest && can_apply(chain, patch, own)) {
            *anchor = NULL;
            return count;
        }
        /* It is no fault that a pruned chain, or a listing of recent steps, starts somewhere. */
        if (step == chain->steps && best >= 0)
            break;
        step = patch->state == PL_HEADER_READ ? pl_step_before(chain, header) : NULL;
    }
    return best;
}

bool pl_plan_route(pl_chain *chain, pl_chain_step *goal, const pl_checkpoint *own, pl_route *route,
                   pl_error *error) {
    pl_entry **entries = calloc(chain->count + 1, sizeof(pl_entry *));
    *route = (pl_route){entries, 0};
    if (!entries)
        return pl_no_memory(error);
    if (own && pl_is_at(chain, goal, own))
        return pl_had_access(chain, error);
    pl_entry *anchor = NULL;
    ptrdiff_t patches = find_cheapest_route(chain, goal, own, entries, &anchor);
    if (!pl_had_access(chain, error))
        return false;
    if (patches < 0) {
        pulse_status cause = chain->fault.status;
        bool is_ours = cause == PULSE_ERROR_MISMATCH || cause == PULSE_ERROR_IO;
        return pl_fail(error, is_ours ? cause : PULSE_ERROR_NOT_FOUND,
                       "no route leads to step %" PRIu64 ": %s", goal->number, chain->fault.text);
    }
    entries[patches] = anchor;
    route->count = (size_t)patches + (anchor != NULL);
    for (size_t i = 0; i < route->count / 2; i++) {
        pl_entry *other = entries[route->count - 1 - i];
        entries[route->count - 1 - i] = entries[i];
        entries[i] = other;
    }
    return true;
}

static bool try_routes(pl_chain *chain, uint64_t step, const pl_checkpoint *own,
                       pl_route_handler take_route, void *context, pl_error *error) {
    pl_chain_step *goal = pl_chain_find(chain, step, error);
    bool arrived = false;
    while (goal && !arrived && error->status == PULSE_OK) {
        pl_route route;
        arrived = pl_plan_route(chain, goal, own && own->has_digests ? own : NULL, &route, error) &&
                  take_route(context, chain, goal, route, error);
        free(route.entries);
    }
    return arrived;
}

bool pl_follow(const char *directory, uint64_t step, const pl_checkpoint *own,
               pl_route_handler take_route, void *context, pl_error *error) {
    pl_error cause = {0};
    uint64_t mark = 0;
    bool is_worth_repeating = true;
    for (int i = 0; i < LISTINGS && is_worth_repeating; i++) {
        pl_chain chain;
        pl_error failure = {0};
        bool listed = pl_chain_list_near(&chain, directory, i == 0 ? PL_LIST_LATEST : PL_LIST_ALL,
                                         step, &failure);
        bool changed = !listed || i == 0 || pl_listing_mark(&chain) != mark;
        mark = pl_listing_mark(&chain);
        if (listed && changed)
            try_routes(&chain, step, own, take_route, context, &failure);
        cause = changed ? failure : cause;
        /* A store has done its own retries, and a step that is still to come needs no long listing.
         */
        bool is_to_come = chain.count == 0 ||
                          (step != PULSE_ANY_STEP && step > chain.steps[chain.count - 1].number);
        /* A handler's own failure to write is no reason to call it again. */
        bool is_unreadable =
            cause.status == PULSE_ERROR_IO && (!listed || chain.fault.status == PULSE_ERROR_IO);
        is_worth_repeating =
            changed &&
            (chain.location.is_remote ? cause.status == PULSE_ERROR_NOT_FOUND && !is_to_come
                                      : cause.status == PULSE_ERROR_NOT_FOUND || is_unreadable);
        pl_chain_free(&chain);
    }
    return cause.status == PULSE_OK || pl_fail(error, cause.status, "%s", cause.text);
}
