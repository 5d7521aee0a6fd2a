/* Entry points of pulseloco_update.h and upkeep.h that check their arguments and call the back end.
 */
#include <fenv.h>
#include <math.h>

#include "base/sized_struct.h"
#include "comm/config.h"
#include "update/format.h"
#include "update/host_backend.h"
#include "update/route.h"
#include "update/upkeep.h"

enum {
    SLAB_BYTES = 2 << 20,
    MOST_SITES = 1 << 24 /* so that the divisor is exact as a float */
};

/* What every call holds while it runs. */
typedef struct call {
    pulse_updater *updater;
    fenv_t callers_modes;
    pl_shards shards;
    pl_shards sources; /* `onto` or `departed` */
    pl_error error;
} call;

static bool begin_call(call *self, pulse_updater *updater, const pulse_shard *shards, size_t count,
                       pl_usage usage) {
    *self = (call){.updater = updater};
    fegetenv(&self->callers_modes);
    fesetenv(FE_DFL_ENV);
    if (!updater)
        return pl_fail(&self->error, PULSE_ERROR_ARGUMENT, "updater is NULL");
    pl_arena_reset(&updater->arena, SLAB_BYTES);
    return pl_accept_shards(shards, count, "shards", usage, &self->shards, &self->error);
}

static bool end_inner_call(call *self, pl_error *error) {
    pl_free_shards(&self->shards);
    pl_free_shards(&self->sources);
    fesetenv(&self->callers_modes);
    const pl_error *cause = &self->error;
    /* The workspace's own message names a rank, and an updater has none. */
    if (cause->status == PULSE_ERROR_MEMORY && strstr(cause->text, "rank 0"))
        return pl_lacks_memory(error);
    return cause->status == PULSE_OK || pl_fail(error, cause->status, "%s", cause->text);
}

static pulse_status end_call(call *self) {
    pl_error error = {0};
    end_inner_call(self, &error);
    return pl_report(&error);
}

pulse_status pulse_updater_create(int threads, pulse_updater **updater) {
    if (!updater)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "updater is NULL");
    pl_error error = {0};
    *updater = pl_make_updater(threads, &pl_host_update_backend, &error);
    return pl_report(&error);
}

static bool select_update(call *self, const pulse_rule *given, pulse_selection *selection) {
    pulse_updater *updater = self->updater;
    pl_error *error = &self->error;
    const pulse_config settings = {.mantissa_bits = given->mantissa_bits,
                                   .gate_scale = given->gate_scale,
                                   .dither = given->dither};
    if (!selection)
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "selection is NULL");
    if (!pl_check_rule(&settings, error) || !pl_check_overlap(&self->shards, NULL, NULL, error) ||
        !pl_check_index_size(&self->shards, error))
        return false;
    const pl_rule rule = {.form = PL_FORM_STEP,
                          .mantissa_bits = given->mantissa_bits,
                          .gate_scale = given->gate_scale,
                          .dither = pl_dither_code(given->dither),
                          .first_counter = pl_first_counter((int)given->site)};
    size_t size = pl_ceil_div(self->shards.tensors.extent, PL_CHUNK_ELEMENTS) * sizeof(pl_span);
    pl_selected selected = {pl_arena_take(&updater->arena, size, &updater->workspace, error)};
    if (!selected.packets)
        return false;
    memset(selected.packets, 0, size);
    pulse_update update;
    if (!updater->backend->select(updater, &self->shards, &rule, &selected, error) ||
        !pl_write_update(updater->kernels, &self->shards, selected.packets,
                         (pl_storage){&updater->update, &updater->workspace}, &update, error))
        return false;
    *selection =
        (pulse_selection){update, selected.entries, sqrt(selected.squares), selected.fingerprint};
    return true;
}

pulse_status pulse_select(pulse_updater *updater, const pulse_shard *shards, size_t count,
                          const pulse_rule *rule, pulse_selection *selection) {
    static const pulse_rule defaults = PULSE_RULE_INIT;
    rule = rule ? rule : &defaults;
    pl_error error = {0};
    if (!PL_CHECK_SIZE(rule, PULSE_RULE_INIT, &error))
        return pl_report(&error);
    const pl_usage usage = {.needed = PL_USES_THETA | PL_USES_LOCAL,
                            .optional = PL_USES_MOMENTUM | PL_USES_RESIDUAL,
                            .written = rule->dry_run ? 0 : PL_USES_LOCAL | PL_USES_RESIDUAL};
    call self;
    if (begin_call(&self, updater, shards, count, usage))
        select_update(&self, rule, selection);
    return end_call(&self);
}

static bool check_step(const pulse_step *step, size_t index, pl_error *error) {
    const pulse_status bad = PULSE_ERROR_ARGUMENT;
    if (step->count > 0 && !step->updates)
        return pl_fail(error, bad, "step %zu has NULL for its %zu updates", index, step->count);
    if (step->sites < 1 || step->sites > MOST_SITES)
        return pl_fail(error, bad, "step %zu has %zu sites; it must have 1 to 2^24", index,
                       step->sites);
    if (!isfinite(step->lr) || !isfinite(step->mu))
        return pl_fail(error, bad, "step %zu has lr %g and mu %g; both must be finite", index,
                       step->lr, step->mu);
    if (step->own_count > 0 &&
        (step->own_first > step->count || step->own_count > step->count - step->own_first))
        return pl_fail(error, bad,
                       "step %zu has %zu updates, but own_first is %zu and own_count %zu", index,
                       step->count, step->own_first, step->own_count);
    for (size_t i = 0; i < step->count; i++) {
        if (!step->updates[i].data && step->updates[i].size > 0)
            return pl_fail(error, bad, "the data of update %zu of step %zu is NULL", i, index);
        if (step->scales && !isfinite(step->scales[i]))
            return pl_fail(error, bad,
                           "the scale of update %zu of step %zu is %g; it must be finite", i, index,
                           step->scales[i]);
    }
    return true;
}

static bool read_steps(call *self, const pulse_step *steps, size_t count, pl_routed *routed) {
    if (count > 0 && !steps)
        return pl_fail(&self->error, PULSE_ERROR_ARGUMENT,
                       "steps is NULL, and step_count is not 0");
    for (size_t i = 0; i < count; i++)
        if (!check_step(&steps[i], i, &self->error))
            return false;
    return pl_route_updates(self->updater, &self->shards, steps, count, routed, &self->error);
}

pulse_status pulse_apply(pulse_updater *updater, const pulse_shard *shards, size_t count,
                         const pulse_step *steps, size_t step_count) {
    const pl_usage usage = {.needed = PL_USES_THETA | PL_USES_MOMENTUM,
                            .optional = PL_USES_LOCAL,
                            .written = PL_USES_THETA | PL_USES_MOMENTUM | PL_USES_LOCAL};
    call self;
    pl_routed routed;
    if (begin_call(&self, updater, shards, count, usage) &&
        pl_check_overlap(&self.shards, NULL, NULL, &self.error) &&
        read_steps(&self, steps, step_count, &routed))
        updater->backend->apply(updater, &self.shards, &routed, &self.error);
    /* Catching up can take far more memory than the single steps that follow will reuse. */
    if (updater && step_count > 1)
        pl_arena_release(&updater->arena, &updater->workspace);
    return end_call(&self);
}

/* Makes `sources` a list whose theta is the new one. */
static bool accept_onto(call *self, const pulse_shard *shards, const float *const *onto) {
    size_t count = self->shards.tensors.count;
    if (!pl_accept_shards(shards, count, "shards", (pl_usage){.needed = PL_USES_THETA},
                          &self->sources, &self->error))
        return false;
    for (size_t i = 0; onto && i < count; i++) {
        pl_tensor *tensor = &self->sources.tensors.items[i];
        if (tensor->count > 0 && !(tensor->arrays.theta = (float *)onto[i]))
            return pl_fail(&self->error, PULSE_ERROR_ARGUMENT,
                           "onto[%zu], for tensor \"%.160s\", is NULL", i, shards[i].name);
    }
    return pl_check_overlap(&self->shards, &self->sources, onto ? "the new " : "", &self->error);
}

pulse_status pulse_rebase(pulse_updater *updater, const pulse_shard *shards, size_t count,
                          const float *const *onto, float scale, const pulse_update *taken,
                          size_t taken_count) {
    if (!isfinite(scale))
        return pl_refuse(PULSE_ERROR_ARGUMENT, "scale is %g; it must be finite", scale);
    if (taken_count > 0 && !taken)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "taken is NULL, and taken_count is not 0");
    const pl_usage usage = {.needed = PL_USES_THETA | PL_USES_LOCAL, .written = PL_USES_LOCAL};
    const pulse_step step = {.updates = taken, .count = taken_count, .sites = 1};
    call self;
    pl_routed routed;
    if (begin_call(&self, updater, shards, count, usage) && accept_onto(&self, shards, onto) &&
        read_steps(&self, &step, 1, &routed))
        updater->backend->rebase(updater, &self.shards, &self.sources, scale, &routed, &self.error);
    return end_call(&self);
}

static bool accept_departed(call *self, const pulse_shard *departed) {
    const pl_usage usage = {.optional = PL_USES_THETA | PL_USES_LOCAL | PL_USES_RESIDUAL};
    size_t count = self->shards.tensors.count;
    if (!pl_accept_shards(departed, count, "departed", usage, &self->sources, &self->error))
        return false;
    for (size_t i = 0; i < count; i++) {
        const pl_shard_place *ours = &self->shards.places[i];
        const pl_shard_place *theirs = &self->sources.places[i];
        pl_tensor *tensor = &self->sources.tensors.items[i];
        if (strcmp(ours->name, theirs->name) != 0 || !pl_same_block(&ours->block, &theirs->block))
            return pl_fail(&self->error, PULSE_ERROR_MISMATCH,
                           "departed[%zu] is not the same shard of tensor \"%.160s\"", i,
                           ours->name);
        if (!tensor->arrays.input)
            tensor->arrays.theta = NULL;
        if (tensor->count > 0 && !tensor->arrays.theta &&
            (tensor->arrays.input || !tensor->arrays.residual))
            return pl_fail(&self->error, PULSE_ERROR_ARGUMENT,
                           "%s of tensor \"%.160s\" is NULL in departed",
                           tensor->arrays.input ? "theta" : "residual", ours->name);
    }
    return pl_check_overlap(&self->shards, &self->sources, "the departed ", &self->error);
}

pulse_status pulse_add_residual(pulse_updater *updater, const pulse_shard *shards,
                                const pulse_shard *departed, size_t count) {
    const pl_usage usage = {.needed = PL_USES_RESIDUAL, .written = PL_USES_RESIDUAL};
    call self;
    if (begin_call(&self, updater, shards, count, usage) && accept_departed(&self, departed))
        updater->backend->add_residual(updater, &self.shards, &self.sources,
                                       "with the departed work, residual", &self.error);
    return end_call(&self);
}

bool pl_digest_shards(pulse_updater *updater, const pulse_shard *shards, size_t count,
                      uint64_t *digests, pl_error *error) {
    for (size_t i = 0; i < count; i++)
        digests[i] = 0;
    call self;
    if (begin_call(&self, updater, shards, count, (pl_usage){.needed = PL_USES_THETA}))
        updater->backend->digest(updater, &self.shards, digests, &self.error);
    return end_inner_call(&self, error);
}

bool pl_copy_floats(pulse_updater *updater, float *to, const float *from, size_t count,
                    pl_error *error) {
    return count == 0 || updater->backend->copy(updater, to, from, count, error);
}

/* The site's own progress joins its residual as a departed site's would. */
static bool settle(call *self, const pulse_shard *shards, size_t count) {
    const pl_usage progress = {.needed = PL_USES_THETA, .optional = PL_USES_LOCAL};
    if (!pl_check_overlap(&self->shards, NULL, NULL, &self->error) ||
        !pl_accept_shards(shards, count, "shards", progress, &self->sources, &self->error))
        return false;
    pl_tensor *tensors = self->shards.tensors.items;
    for (pl_tensor *t = tensors; t < tensors + count; t++)
        if (!t->arrays.input)
            t->arrays.residual = NULL;
    if (!self->updater->backend->add_residual(self->updater, &self->shards, &self->sources,
                                              "with the unsent work, residual", &self->error))
        return false;
    for (const pl_tensor *t = tensors; t < tensors + count; t++)
        if (t->arrays.input && !pl_copy_floats(self->updater, t->arrays.input, t->arrays.theta,
                                               t->count, &self->error))
            return false;
    return true;
}

bool pl_settle_shards(pulse_updater *updater, const pulse_shard *shards, size_t count,
                      pl_error *error) {
    const pl_usage usage = {.needed = PL_USES_THETA,
                            .optional = PL_USES_LOCAL | PL_USES_RESIDUAL,
                            .written = PL_USES_LOCAL | PL_USES_RESIDUAL};
    call self;
    if (begin_call(&self, updater, shards, count, usage))
        settle(&self, shards, count);
    return end_inner_call(&self, error);
}
