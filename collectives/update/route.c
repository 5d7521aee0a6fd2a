#include "update/route.h"

#include <stdlib.h>

#include "base/range.h"
#include "update/entries.h"
#include "update/format.h"

/* A shard that an update names. */
typedef struct record {
    pl_block block;
    size_t first; /* where it starts among the update's elements */
    size_t count;
    size_t shard; /* the reader's, of the same tensor */
} record;

/* An update's index. Most updates in a call have the same one, which is read only once. */
typedef struct layout {
    struct layout *next;
    pl_update_parts parts;
    size_t words;
    size_t count;
    record records[];
} layout;

/* A chunk of an update that has entries. */
typedef struct source {
    const layout *layout;
    size_t step;
    size_t update;
    size_t chunk;
    pl_span packet;
    pl_entry_list *lists;
} source;

typedef struct router {
    pulse_updater *updater;
    const pl_shards *shards;
    pl_routed *routed;
    layout *layouts;
    source *sources;
    size_t source_count;
    size_t source_room;
} router;

static void *take_memory(const router *self, size_t size, pl_error *error) {
    return pl_arena_take(&self->updater->arena, size, &self->updater->workspace, error);
}

static void *take_zeros(const router *self, size_t count, size_t size, pl_error *error) {
    size_t total;
    if (__builtin_mul_overflow(count, size, &total) || total > PTRDIFF_MAX) {
        pl_lacks_memory(error);
        return NULL;
    }
    void *memory = take_memory(self, total, error);
    return memory ? memset(memory, 0, total) : NULL;
}

static bool blame_update(const router *self, size_t step, size_t update, const pl_error *cause,
                         pl_error *error) {
    const char *verdict = cause->status == PULSE_ERROR_CORRUPT ? "is invalid" : "does not fit";
    if (self->routed->step_count == 1)
        return pl_fail(error, cause->status, "update %zu %s: %s", update, verdict, cause->text);
    return pl_fail(error, cause->status, "update %zu of step %zu %s: %s", update, step, verdict,
                   cause->text);
}

/* Pairs each record with a shard. None is named twice, so there are no more records than shards. */
static bool match_records(const pl_shards *shards, pl_span index, bool *named, layout *into,
                          pl_error *error) {
    while (index.size > 0) {
        const char *name;
        pl_block block;
        if (!pl_take_record(&index, &name, &block, error))
            return false;
        const pl_shard_place *place = pl_find_shard(shards, name);
        if (!place)
            return pl_fail(error, PULSE_ERROR_MISMATCH,
                           "it has tensor \"%.160s\", which is not among the shards", name);
        size_t shard = (size_t)(place - shards->places);
        if (named[shard])
            return pl_fail(error, PULSE_ERROR_CORRUPT, "it has tensor \"%.160s\" twice", name);
        if (!pl_same_whole(&block, &place->block))
            return pl_fail(error, PULSE_ERROR_MISMATCH,
                           "it has tensor \"%.160s\" with shape %s, and the shards have %s", name,
                           pl_show_whole(&block).text, pl_show_whole(&place->block).text);
        named[shard] = true;
        size_t count = pl_block_count(&block);
        into->records[into->count++] = (record){block, into->words * PL_WORD, count, shard};
        if (!pl_count_words(&block, &into->words, error))
            return false;
    }
    return true;
}

static const layout *find_layout(router *self, const pl_update_parts *parts, pl_error *error) {
    for (const layout *known = self->layouts; known; known = known->next)
        if (known->parts.index_size == parts->index_size &&
            known->parts.index.size == parts->index.size &&
            memcmp(known->parts.index.data, parts->index.data, parts->index.size) == 0)
            return known;
    size_t shards = self->shards->tensors.count;
    layout *made = take_memory(self, sizeof *made + shards * sizeof(record), error);
    bool *named = take_zeros(self, shards, sizeof *named, error);
    if (!made || !named)
        return NULL;
    *made = (layout){.next = self->layouts, .parts = *parts};
    uint8_t *index = malloc(parts->index_size + 1);
    bool valid =
        (index || pl_lacks_memory(error)) && pl_expand_index(parts, index, error) &&
        match_records(self->shards, (pl_span){index, parts->index_size}, named, made, error);
    free(index);
    return valid ? (self->layouts = made) : NULL;
}

static bool add_source(router *self, source added, pl_error *error) {
    if (self->source_count == self->source_room) {
        size_t room = 2 * self->source_room + 64;
        source *grown = reallocarray(self->sources, room, sizeof *grown);
        if (!grown)
            return pl_lacks_memory(error);
        self->sources = grown;
        self->source_room = room;
    }
    self->sources[self->source_count++] = added;
    return true;
}

/* Checks all of an update but its packets, and lists those. */
static bool open_update(router *self, size_t step, size_t update, pl_error *error) {
    const pl_routed *routed = self->routed;
    pl_update_parts parts;
    if (!pl_open_update(self->updater->kernels, routed->steps[step].updates[update], &parts, error))
        return false;
    const layout *index = find_layout(self, &parts, error);
    if (!index)
        return false;
    for (size_t i = 0; i < index->count; i++)
        routed->takes[index->records[i].shard * routed->step_count + step] = true;
    for (size_t chunk = 0; chunk * PL_CHUNK_WORDS < index->words; chunk++) {
        source found = {index, step, update, chunk};
        if (!pl_take_packet(&parts.chunks, &found.packet, error) ||
            (found.packet.size > 0 && !add_source(self, found, error)))
            return false;
    }
    return pl_check_no_more_chunks(parts.chunks, error);
}

/* Returns the last record that starts at or before an element. */
static const record *record_at(const layout *index, size_t element) {
    size_t low = 0;
    for (size_t high = index->count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        *(index->records[middle].first <= element ? &low : &high) = middle;
    }
    return &index->records[low];
}

/* Counts the rising places that are below `end`, given that the first is. A stretch may be a short
 * row or a whole chunk, so the search doubles its reach before it halves it. */
static size_t count_below(const uint16_t *places, size_t count, size_t end) {
    size_t reach = 1;
    while (reach < count && places[reach] < end)
        reach *= 2;
    size_t last = reach / 2;
    for (size_t stride = reach / 4; stride > 0; stride /= 2)
        last += last + stride < count && places[last + stride] < end ? stride : 0;
    return last + 1;
}

/* Copies a range of the worker's entries, all of one piece, to a new list. */
static bool keep_entries(const router *self, source *from, const pl_update_worker *worker,
                         pl_range entries, size_t piece, pl_error *error) {
    size_t count = entries.count;
    if (count == 0)
        return true;
    pl_entry_list *list =
        take_memory(self, sizeof *list + count * (sizeof(float) + sizeof(uint16_t)), error);
    if (!list)
        return false;
    float *values = memcpy(list + 1, worker->values + entries.first, count * sizeof(float));
    uint16_t *places =
        memcpy(values + count, worker->places + entries.first, count * sizeof *places);
    const pulse_step *step = &self->routed->steps[from->step];
    *list = (pl_entry_list){
        .next = from->lists,
        .piece = piece,
        .step = from->step,
        .scale = step->scales ? step->scales[from->update] : 1,
        .is_own = pl_contains((pl_range){step->own_first, step->own_count}, from->update),
        .count = count,
        .places = places,
        .values = values};
    from->lists = list;
    return true;
}

/* Sorts a chunk's decoded entries into the reader's pieces. Both blocks are in row-major order, so
 * the entries that the reader holds keep their order, and are closed up in place. */
static bool route_entries(const router *self, source *from, pl_update_worker *worker, size_t count,
                          pl_error *error) {
    uint16_t *places = worker->places;
    pl_range kept = {0}; /* those of `piece` that are in no list yet */
    size_t piece = SIZE_MAX;
    for (size_t i = 0, taken; i < count; i += taken) {
        size_t element = from->chunk * PL_CHUNK_ELEMENTS + places[i];
        const record *sender = record_at(from->layout, element);
        const pl_shard_place *reader = &self->shards->places[sender->shard];
        if (element - sender->first >= sender->count)
            return pl_blame_padding(reader->name, error);
        pl_stretch stretch =
            pl_find_stretch(&sender->block, element - sender->first, &reader->block);
        size_t place = stretch.target % PL_CHUNK_ELEMENTS;
        size_t length = PL_MIN(stretch.count, PL_CHUNK_ELEMENTS - place);
        taken = count_below(places + i, count - i, places[i] + length);
        if (!stretch.inside)
            continue;
        if (piece != reader->first_piece + stretch.target / PL_CHUNK_ELEMENTS) {
            if (!keep_entries(self, from, worker, kept, piece, error))
                return false;
            piece = reader->first_piece + stretch.target / PL_CHUNK_ELEMENTS;
            kept = (pl_range){i, 0};
        }
        size_t end = kept.first + kept.count;
        if (end != i) {
            memmove(places + end, places + i, taken * sizeof *places);
            memmove(worker->values + end, worker->values + i, taken * sizeof(float));
        }
        const uint16_t shift = (uint16_t)(place - places[end]);
        for (size_t k = end; k < end + taken; k++)
            places[k] += shift;
        kept.count += taken;
    }
    return keep_entries(self, from, worker, kept, piece, error);
}

static bool route_source(void *context, pl_update_worker *worker, size_t job) {
    const router *self = context;
    source *from = &self->sources[job];
    size_t words = PL_MIN(from->layout->words - from->chunk * PL_CHUNK_WORDS, PL_CHUNK_WORDS);
    pl_entries entries = {0, worker->mask, worker->places, worker->values};
    pl_error fault = {0};
    pl_error cause = {0};
    if (pl_read_entries(&worker->codec, words, from->packet, &entries, &fault)) {
        if (route_entries(self, from, worker, entries.count, &cause))
            return true;
    } else {
        const record *first = record_at(from->layout, from->chunk * PL_CHUNK_ELEMENTS);
        pl_blame_chunk(from->chunk, self->shards->places[first->shard].name, &fault, &cause);
    }
    return blame_update(self, from->step, from->update, &cause, &worker->error);
}

static bool open_updates(router *self, pl_error *error) {
    pl_error cause = {0};
    for (size_t step = 0; step < self->routed->step_count; step++)
        for (size_t update = 0; update < self->routed->steps[step].count; update++)
            if (!open_update(self, step, update, &cause))
                return blame_update(self, step, update, &cause, error);
    return true;
}

/* Chains each piece's lists. Going backwards leaves them in the order of their updates. */
static void chain_lists(const router *self) {
    for (size_t i = self->source_count; i-- > 0;) {
        for (pl_entry_list *list = self->sources[i].lists, *next; list; list = next) {
            next = list->next;
            list->next = self->routed->lists[list->piece];
            self->routed->lists[list->piece] = list;
        }
    }
}

bool pl_route_updates(pulse_updater *updater, const pl_shards *shards, const pulse_step *steps,
                      size_t step_count, pl_routed *routed, pl_error *error) {
    router self = {updater, shards, routed};
    *routed =
        (pl_routed){steps, step_count, take_zeros(&self, shards->tensors.count, step_count, error),
                    take_zeros(&self, shards->piece_count, sizeof(pl_entry_list *), error)};
    bool valid = routed->takes && routed->lists && open_updates(&self, error) &&
                 pl_run_update_jobs(updater, self.source_count, route_source, &self, error);
    if (valid)
        chain_lists(&self);
    free(self.sources);
    return valid;
}
