#include "sync/follower.h"

#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

#include "sync/chain.h"
#include "sync/edits.h"
#include "sync/worker.h"

enum {
    LEG_ENTRIES = 64,
    FRESH_STARTS =
        4 /* how often one prepare may find that the slices are not what it took them for */
};

typedef struct attempt {
    pulse_follower *follower;
    pulse_sync_report *report;
    int fresh_starts;
} attempt;

static void drop_edits(pl_slice_map *map) {
    for (size_t i = 0; i < map->segment_count; i++)
        pl_drop_edit(&map->segments[i]);
    for (pl_mapped_chunk *chunk = map->chunks; chunk && chunk < map->chunks + map->chunk_count;
         chunk++) {
        pl_drop_edit(&chunk->margin);
        chunk->next_digest = chunk->digest;
    }
}

/* Checks what mapping the slices does not: that none is missing, that whole tensors have the
 * published shapes, and that tied ones agree. */
static bool check_goal(const pulse_follower *own, const pulse_patch *goal, pl_error *error) {
    for (size_t i = 0; !own->takes_subset && i < goal->tensor_count; i++)
        if (!pl_find_mapped(&own->map, goal->tensors[i]->name))
            return pl_fail(error, PULSE_ERROR_MISMATCH, "the chain has %s, and the list has not",
                           pl_title_of(goal->tensors[i]).text);
    for (const pl_slice *slice = own->map.slices; slice < own->map.slices + own->map.slice_count;
         slice++) {
        const pl_part *published = pl_find_namesake(&goal->result, &slice->part);
        if (!(slice->has_offsets ? pl_check_label : pl_check_shape)(published, &slice->part, error))
            return false;
        const pl_slice *twin = slice->twin;
        if (twin &&
            (published->digest != pl_find_namesake(&goal->result, &twin->part)->digest ||
             slice->start != twin->start || slice->place.ndim != twin->place.ndim ||
             memcmp(slice->place.sizes, twin->place.sizes, sizeof twin->place.sizes) != 0 ||
             memcmp(slice->place.strides, twin->place.strides, sizeof twin->place.strides) != 0))
            return pl_fail(error, PULSE_ERROR_ARGUMENT,
                           "%s and %s overlap, but are not the same in the chain",
                           pl_title_of(&twin->part).text, pl_title_of(&slice->part).text);
    }
    return true;
}

/* Offsets were chosen for the shape that their tensor had. If it grows, as a vocabulary does, they
 * may still lie within it, but the worker then lacks a part. */
static bool check_same_shapes(const pl_slice_map *map, const pulse_patch *goal, pl_error *error) {
    for (const pl_mapped_tensor *tensor = map->tensors; tensor < map->tensors + map->tensor_count;
         tensor++) {
        const pl_part *part = pl_find_namesake(&goal->result, &tensor->slices->part);
        for (size_t i = 0; part && i < tensor->slice_count; i++)
            if (tensor->slices[i].has_offsets && !pl_is_mapped_for(tensor, part))
                return pl_fail(error, PULSE_ERROR_MISMATCH,
                               "%s has another shape or type in step %" PRIu64
                               " than its slices were made for; make them again",
                               pl_title_of(part).text, goal->header.step);
    }
    return true;
}

static bool is_mapped_for(const pl_slice_map *map, const pulse_patch *goal) {
    bool fits = map->chunks != NULL;
    for (const pl_mapped_tensor *tensor = map->tensors;
         fits && tensor < map->tensors + map->tensor_count; tensor++)
        fits = pl_is_mapped_for(tensor, pl_find_namesake(&goal->result, &tensor->slices->part));
    return fits;
}

/* Finds what step the slices hold, which is possible only if they are whole tensors. The digest of
 * all tensors can name any step. That of a subset is compared with the goal and with its base. */
static bool identify(pulse_follower *own, const pulse_patch *goal, pl_error *error) {
    pl_slice_map *map = &own->map;
    for (size_t i = 0; i < map->chunk_count; i++)
        if (map->chunks[i].margin.count > 0)
            return true;
    if (!pl_find_edits(&(pl_leg){own->sync, map}, error))
        return false;
    uint64_t digest = 0;
    bool is_goal = true;
    bool is_base = true;
    for (const pl_mapped_tensor *tensor = map->tensors; tensor < map->tensors + map->tensor_count;
         tensor++) {
        const pl_part *published = pl_find_namesake(&goal->result, &tensor->part);
        pl_part part = tensor->part;
        for (pl_mapped_chunk *chunk = tensor->chunks;
             chunk < tensor->chunks + pl_chunk_count(&part); chunk++)
            part.digest += chunk->digest = chunk->next_digest;
        digest += pl_weights_digest(&(pl_checkpoint){&part, 1});
        is_goal &= part.digest == published->digest;
        is_base &= published->has_base && part.digest == published->base_digest;
    }
    own->held.unlisted_digest = is_goal   ? goal->header.digest
                                : is_base ? goal->header.base_digest
                                          : digest;
    own->held.has_digests = true;
    own->holds_all_chunks = true;
    return true;
}

/* Forgets what the slices held, maps them for the goal, and looks at them again. Returns false, so
 * that pl_follow plans another route. */
static bool start_afresh(attempt *self, const pulse_patch *goal, pl_error *error) {
    pulse_follower *own = self->follower;
    if (own->has_committed && !check_same_shapes(&own->map, goal, error))
        return false;
    own->held.has_digests = false;
    if (++self->fresh_starts > FRESH_STARTS)
        return pl_fail(error, PULSE_ERROR_WRONG_BASE,
                       "the weights keep changing while they are read");
    if (pl_map_slices(&own->map, &goal->result, error) && check_goal(own, goal, error))
        identify(own, goal, error);
    return false;
}

/* Version 1 has digests only for whole tensors, so each must then be rebuilt whole to be verified.
 */
static bool needs_all_chunks(const pulse_follower *own, pl_route route) {
    bool lacks_chunks = false;
    bool has_version_1 = false;
    for (size_t i = 0; i < own->map.tensor_count; i++)
        lacks_chunks |= own->map.tensors[i].lacks_chunks;
    for (size_t i = 0; i < route.count; i++)
        has_version_1 |= route.entries[i]->header.version < 2;
    return lacks_chunks && !own->is_snapshot &&
           (has_version_1 || (route.count == 0 && own->holds_all_chunks));
}

/* Opens the leg's entries, except that it borrows `goal` for the route's last. */
static bool take_leg(pl_leg *leg, pl_chain *chain, pl_entry **entries, pulse_patch *goal,
                     pl_error *error) {
    const size_t opened = leg->count - (goal != NULL);
    bool done = true;
    for (size_t i = 0; i < leg->count; i++)
        done = (leg->patches[i] = i == opened ? goal
                                  : done      ? pl_entry_open(chain, entries[i])
                                              : NULL) &&
               done;
    pl_error cause = {0};
    bool is_explained = !done;
    done = done && pl_find_edits(leg, &cause);
    for (size_t i = 0; i < leg->count; i++) {
        if (leg->patches[i] && leg->patches[i]->at_fault && !leg->was_replaced) {
            pl_mark_bad(chain, entries[i], &cause);
            is_explained = true;
        }
        if (i < opened)
            pulse_patch_destroy(leg->patches[i]);
    }
    if (!done && !is_explained && !leg->was_replaced)
        pl_fail(error, cause.status, "%s", cause.text);
    return done;
}

static bool take_legs(attempt *self, pl_chain *chain, pl_route route, pulse_patch *goal,
                      pl_error *error) {
    pulse_follower *own = self->follower;
    pulse_patch *patches[LEG_ENTRIES];
    pl_leg leg = {own->sync,
                  &own->map,
                  patches,
                  .knows_base = route.count == 0 || route.entries[0]->kind == PL_PATCH_FILE,
                  .takes_all_chunks = needs_all_chunks(own, route),
                  .writes = own->is_snapshot};
    if (leg.knows_base && leg.takes_all_chunks && !own->holds_all_chunks)
        return own->held.has_digests = false;
    drop_edits(&own->map);
    own->held.has_digests &= !own->is_snapshot;
    size_t first = 0;
    do {
        leg.count = PL_MIN(route.count - first, LEG_ENTRIES);
        bool is_last = leg.count > 0 && first + leg.count == route.count;
        if (!take_leg(&leg, chain, route.entries + first, is_last ? goal : NULL, error))
            return leg.was_replaced && start_afresh(self, goal, error);
        leg.knows_base = true;
    } while ((first += leg.count) < route.count);
    own->will_hold_all_chunks = leg.takes_all_chunks;
    return true;
}

static uint64_t hash_layout(const pulse_patch *patch) {
    uint64_t sum = 0;
    for (size_t i = 0; i < patch->tensor_count; i++) {
        const pl_part *part = patch->tensors[i];
        uint64_t hash = XXH3_64bits_withSeed(part->name, strlen(part->name),
                                             part->dtype | part->label << PL_LABEL_SHIFT);
        sum +=
            XXH3_64bits_withSeed(part->shape, (size_t)PL_MAX(part->ndim, 0) * sizeof(size_t), hash);
    }
    return sum;
}

static bool take_route(void *context, pl_chain *chain, pl_chain_step *step, pl_route route,
                       pl_error *error) {
    attempt *self = context;
    pulse_follower *own = self->follower;
    pulse_patch *goal = route.count > 0 ? pl_entry_open(chain, route.entries[route.count - 1])
                                        : pl_step_open(chain, step);
    if (!goal)
        return false;
    bool is_unexamined = !own->held.has_digests && self->fresh_starts == 0;
    bool done = is_unexamined || !is_mapped_for(&own->map, goal)
                    ? start_afresh(self, goal, error)
                    : check_goal(own, goal, error) && take_legs(self, chain, route, goal, error);
    for (size_t i = 0; done && i < route.count; i++)
        pl_count_entry(self->report, &route.entries[i]->header);
    if (done)
        self->report->step = step->number;
    own->next_digest = goal->header.digest;
    own->next_layout = hash_layout(goal);
    pulse_patch_destroy(goal);
    return done;
}

/* Looks at the slices before the first route is planned, so that they need no anchor if they hold a
 * step. Any fault of the chain's is left for pl_follow to report. */
static bool examine(attempt *self, uint64_t step, pl_error *error) {
    pl_chain chain;
    bool listed =
        pl_chain_list_near(&chain, self->follower->directory, PL_LIST_LATEST, step, error);
    pl_chain_step *found = listed ? pl_chain_find(&chain, step, &(pl_error){0}) : NULL;
    pulse_patch *goal = found ? pl_step_open(&chain, found) : NULL;
    if (goal)
        start_afresh(self, goal, error);
    pulse_patch_destroy(goal);
    pl_had_access(&chain, error);
    pl_chain_free(&chain);
    return error->status == PULSE_OK;
}

static void write_margin(void *map, pl_sync_worker *worker, size_t index) {
    (void)worker;
    pl_segment *margin = &((pl_slice_map *)map)->chunks[index].margin;
    pl_apply_edit(margin, margin->data);
}

bool pl_follower_prepare(pulse_follower *own, uint64_t step, pulse_sync_report *report,
                         pl_error *error) {
    if (own->has_margin_edits)
        pl_run_on_workers(own->sync, own->map.chunk_count, write_margin, &own->map);
    own->has_margin_edits = false;
    drop_edits(&own->map);
    attempt self = {own, report};
    own->is_prepared = (own->held.has_digests || examine(&self, step, error)) &&
                       pl_follow(own->directory, step, &own->held, take_route, &self, error);
    if (!own->is_prepared)
        drop_edits(&own->map);
    return own->is_prepared;
}

/* Makes the prepared step the one that is held, once the segments are written. */
static void advance(pulse_follower *own) {
    pl_slice_map *map = &own->map;
    for (size_t i = 0; i < map->segment_count; i++)
        pl_drop_edit(&map->segments[i]);
    for (pl_mapped_chunk *chunk = map->chunks; chunk < map->chunks + map->chunk_count; chunk++) {
        pl_segment *margin = &chunk->margin;
        bool is_unneeded = chunk->segment_count == 0 && !own->will_hold_all_chunks;
        chunk->digest = chunk->next_digest;
        if (is_unneeded || (margin->changed > 0 && !margin->places)) {
            free(margin->data);
            margin->data = margin->values;
            margin->values = NULL;
            pl_drop_edit(margin);
        }
    }
    own->held = (pl_checkpoint){.has_digests = true, .unlisted_digest = own->next_digest};
    own->holds_all_chunks = own->will_hold_all_chunks;
    own->has_margin_edits = true;
    own->has_committed = true;
}

bool pl_follower_commit(pulse_follower *own, pl_error *error) {
    pl_slice_map *map = &own->map;
    if (!own->is_prepared)
        return pl_fail(error, PULSE_ERROR_STATE, "nothing is prepared");
    own->is_prepared = false;
    bool done =
        pl_segments_of(own->sync)->commit(own->sync, map->segments, map->segment_count, error);
    for (const pl_segment *segment = map->segments;
         done && segment < map->segments + map->segment_count; segment++)
        if (segment->was_replaced)
            done =
                pl_fail(error, PULSE_ERROR_WRONG_BASE,
                        "tensor \"%s\" has changed since the step was prepared; prepare it again",
                        pl_brief(segment->name));
    if (done)
        advance(own);
    else
        drop_edits(map);
    return done;
}
