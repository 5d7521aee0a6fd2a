/* Each job takes one piece through all steps, a *batch* of steps at a time.
 *
 * If a batch has few entries, most elements get none, and only *coast* on their momentum, which is
 * far less work than a step. So the elements with entries are gathered and take the steps apart,
 * all elements coast, and the gathered ones are put back. */
#include "update/host_steps.h"

enum {
    MOST_STEPS = 16,     /* in a batch */
    LEAST_COASTED = 3,   /* fewer steps do not repay the gathering */
    SPARSENESS = 6,      /* a batch that coasts has at most one entry for so many elements */
    TILE = 2048,         /* elements that take a batch's steps together, in the L1 cache */
    COASTED_TILE = 8192, /* the same in L2, so that a list has enough entries for each visit */
    /* The size of each gathered array. The odd lines keep them apart in the cache. */
    ROOM = (PL_CHUNK_ELEMENTS / SPARSENESS / 1024 + 1) * 1024 + 13 * 16
};

_Static_assert(5 * ROOM <= PL_CHUNK_ELEMENTS, "a worker's values can hold the gathered arrays");

typedef struct pass {
    const pl_kernels *kernels;
    const pl_shards *shards;
    const pl_routed *routed;
    const pl_shards *onto;
    float scale;
} pass;

typedef struct batch {
    size_t steps;
    size_t end; /* the index of the call's step after the last */
    bool coasts;
    pl_rule rules[MOST_STEPS];
    pl_entry_list
        *lists[MOST_STEPS + 1]; /* step k has those from lists[k] to before lists[k + 1] */
} batch;

/* Makes a batch of a piece's steps from `index` on, whose first list is `list`. */
static void plan_batch(const pl_routed *routed, pl_piece piece, size_t index, pl_entry_list *list,
                       batch *made) {
    const bool *takes = routed->takes + piece.shard * routed->step_count;
    bool is_sparse = true;
    size_t entries = 0;
    made->steps = 0;
    made->lists[0] = list;
    for (; index < routed->step_count && made->steps < MOST_STEPS; index++) {
        if (!takes[index])
            continue;
        for (; list && list->step == index; list = list->next)
            entries += list->count;
        if (is_sparse && entries > piece.count / SPARSENESS) {
            if (made->steps >= LEAST_COASTED)
                break;
            is_sparse = false;
        }
        const pulse_step *step = &routed->steps[index];
        made->rules[made->steps] =
            (pl_rule){.divisor = (float)step->sites, .lr = step->lr, .mu = step->mu};
        made->lists[++made->steps] = list;
    }
    made->end = index;
    made->coasts = is_sparse && made->steps >= LEAST_COASTED;
}

/* Consumes a list's entries in the tile from `first` to `end`, and adds them to `sums`. They are
 * added unscaled to `own` too, unless that is NULL. `slots` is NULL, or maps the tile's elements to
 * their places in those two. */
static inline void add_entries(pl_entry_list *list, size_t first, size_t end, const uint16_t *slots,
                               float *sums, float *own) {
    const uint16_t *places = list->places;
    const float *values = list->values;
    const float scale = list->scale;
    const size_t count = list->count;
    size_t i = 0;
    for (; i < count && places[i] < end; i++) {
        const size_t at = slots ? slots[places[i] - first] : places[i] - first;
        sums[at] += scale * values[i];
        if (own)
            own[at] += values[i];
    }
    list->places += i;
    list->values += i;
    list->count -= i;
}

/* Takes a batch's steps on `count` elements: those of a tile, or those gathered from it. */
static inline __attribute__((always_inline)) void
take_steps(const pl_kernels *kernels, const batch *work, size_t first, size_t end,
           const uint16_t *slots, pl_arrays arrays, size_t count, float *sums, float *own) {
    for (size_t k = 0; k < work->steps; k++) {
        for (pl_entry_list *list = work->lists[k]; list != work->lists[k + 1]; list = list->next) {
            if (list->is_own && arrays.input)
                add_entries(list, first, end, slots, sums, own);
            else
                add_entries(list, first, end, slots, sums, NULL);
        }
        kernels->take_step(&work->rules[k], arrays, count, sums, own);
    }
}

static void step_piece(const pass *self, pl_piece piece, const batch *work) {
    _Alignas(64) float sums[TILE] = {0};
    _Alignas(64) float own[TILE] = {0};
    for (size_t first = 0; first < piece.count; first += TILE)
        take_steps(self->kernels, work, first, first + TILE, NULL,
                   pl_shard_arrays(self->shards, piece.shard, piece.first + first),
                   PL_MIN(piece.count - first, TILE), sums, own);
}

/* Lists the tile's element for each entry of a batch, and returns how many. An element with several
 * entries is listed for each, and its slot is the last. */
static size_t give_slots(const batch *work, size_t first, uint16_t *restrict slots,
                         uint16_t *restrict listed) {
    size_t count = 0;
    for (const pl_entry_list *list = work->lists[0]; list != work->lists[work->steps];
         list = list->next) {
        const uint16_t *end = list->places + list->count;
        for (size_t ahead = 0; ahead < 256; ahead += 64)
            pl_fetch(list->values, ahead);
        pl_fetch(list->places, 128);
        pl_fetch(list->places, 192);
        for (const uint16_t *place = list->places; place < end && *place < first + COASTED_TILE;
             place++) {
            listed[count] = (uint16_t)(*place - first);
            slots[*place - first] = (uint16_t)count++;
        }
    }
    return count;
}

static void gather(const float *restrict array, const uint16_t *listed, size_t count,
                   float *restrict to) {
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++)
        pl_store32(to + i, pl_load32(array + listed[i]));
    memset(to + count, 0, PL_WORD * sizeof(float));
}

/* It goes in order, so that an element's last copy wins. */
static void put_back(float *restrict array, const uint16_t *listed, size_t count,
                     const float *restrict from) {
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++)
        pl_store32(array + listed[i], pl_load32(from + i));
}

static void coast_piece(const pass *self, pl_update_worker *worker, pl_piece piece,
                        const batch *work) {
    uint16_t *slots = worker->places;
    uint16_t *listed = slots + COASTED_TILE;
    float *sums = worker->values + (size_t)3 * ROOM;
    float *own = sums + ROOM;
    for (size_t first = 0; first < piece.count; first += COASTED_TILE) {
        const pl_arrays tile = pl_shard_arrays(self->shards, piece.shard, piece.first + first);
        const size_t count = give_slots(work, first, slots, listed);
        const size_t padded = pl_ceil_div(count, PL_WORD) * PL_WORD;
        pl_arrays apart = {0};
        for (size_t array = 0; array <= PL_THETA; array++)
            if (tile.all[array])
                gather(tile.all[array], listed, count,
                       apart.all[array] = worker->values + array * ROOM);
        memset(sums, 0, padded * sizeof(float));
        memset(own, 0, padded * sizeof(float));
        take_steps(self->kernels, work, first, first + COASTED_TILE, slots, apart, padded, sums,
                   own);
        self->kernels->coast(work->rules, work->steps, tile,
                             PL_MIN(piece.count - first, COASTED_TILE));
        for (size_t array = 0; array <= PL_THETA; array++)
            if (tile.all[array])
                put_back(tile.all[array], listed, count, apart.all[array]);
    }
}

static bool apply_piece(void *context, pl_update_worker *worker, size_t job) {
    const pass *self = context;
    const pl_piece piece = self->shards->pieces[job];
    pl_entry_list *list = self->routed->lists[job];
    batch work;
    for (size_t index = 0; index < self->routed->step_count; index = work.end) {
        plan_batch(self->routed, piece, index, list, &work);
        if (work.coasts)
            coast_piece(self, worker, piece, &work);
        else if (work.steps > 0)
            step_piece(self, piece, &work);
        list = work.lists[work.steps];
    }
    return true;
}

bool pl_apply_steps_on_host(pulse_updater *updater, const pl_shards *shards,
                            const pl_routed *routed, pl_error *error) {
    pass self = {updater->kernels, shards, routed};
    return pl_run_update_jobs(updater, shards->piece_count, apply_piece, &self, error);
}

static bool rebase_piece(void *context, pl_update_worker *worker, size_t job) {
    (void)worker;
    const pass *self = context;
    const pl_piece piece = self->shards->pieces[job];
    const float scale = self->scale;
    for (size_t first = 0; first < piece.count; first += TILE) {
        float taken[TILE] = {0};
        for (pl_entry_list *list = self->routed->lists[job]; list; list = list->next)
            add_entries(list, first, first + TILE, NULL, taken, NULL);
        const pl_arrays arrays = pl_shard_arrays(self->shards, piece.shard, piece.first + first);
        const float *onto = pl_shard_arrays(self->onto, piece.shard, piece.first + first).theta;
        for (size_t i = 0; i < PL_MIN(piece.count - first, TILE); i++) {
            float progress = (pl_element(arrays.theta, i) - taken[i]) - pl_element(arrays.input, i);
            pl_store32(arrays.input + i, pl_bits(pl_element(onto, i) - scale * progress));
        }
    }
    return true;
}

bool pl_rebase_on_host(pulse_updater *updater, const pl_shards *shards, const pl_shards *onto,
                       float scale, const pl_routed *taken, pl_error *error) {
    pass self = {.shards = shards, .onto = onto, .routed = taken, .scale = scale};
    return pl_run_update_jobs(updater, shards->piece_count, rebase_piece, &self, error);
}
