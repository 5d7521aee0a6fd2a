#include "run/model.h"

#include <math.h>
#include <stdlib.h>
#include <sys/random.h>
#include <time.h>

#include "base/sized_struct.h"
#include "update/upkeep.h"

static int by_name(const void *a, const void *b) {
    const char *left = (*(const pulse_run_tensor *const *)a)->shard.name;
    const char *right = (*(const pulse_run_tensor *const *)b)->shard.name;
    return strcmp(left ? left : "", right ? right : "");
}

/* Sorts a list into `sorted` and `shards`, and checks it. */
static bool accept_list(const pulse_run_tensor *list, size_t count, const char *what,
                        pl_usage usage, const pulse_run_tensor **sorted, pulse_shard *shards,
                        pl_shards *accepted, pl_error *error) {
    if (count > 0 && !list)
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "the model's %s are NULL", what);
    for (size_t i = 0; i < count; i++)
        sorted[i] = &list[i];
    qsort((void *)sorted, count, sizeof(pulse_run_tensor *), by_name);
    for (size_t i = 0; i < count; i++)
        shards[i] = sorted[i]->shard;
    return pl_accept_shards(shards, count, what, usage, accepted, error);
}

/* `blocks` is NULL for buffers, which are whole. */
static bool check_list(const pl_shards *given, const pl_declared *declared, size_t count,
                       const pl_block *blocks, pl_error *error) {
    for (size_t i = 0; i < given->tensors.count; i++) {
        const pl_shard_place *place = &given->places[i];
        const pl_declared *known = pl_find_declared(declared, count, place->name);
        if (!known ||
            !pl_same_block(&place->block, blocks ? &blocks[known - declared] : &known->whole))
            return pl_fail(error, PULSE_ERROR_MISMATCH,
                           known
                               ? "\"%.160s\" has been resized or resharded since this site joined"
                               : "\"%.160s\" is not in the run, whose tensors are fixed when it is "
                                 "made",
                           place->name);
    }
    for (size_t i = 0; i < count; i++)
        if (!pl_find_shard(given, declared[i].name))
            return pl_fail(error, PULSE_ERROR_MISMATCH, "the model no longer has \"%.160s\"",
                           declared[i].name);
    return true;
}

static bool check_settings(const pulse_run_model *given, pl_error *error) {
    const size_t groups = given->groups ? given->group_count : 1;
    if (!given->updater || given->tensor_count == 0 || !given->tensors)
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "the model has no updater, or no tensors");
    if (!(given->weight <= 1e30))
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "the weight is %g; it must be at most 1e30",
                       given->weight);
    for (size_t i = 0; given->groups && i < groups; i++) {
        if (!PL_CHECK_SIZE(&given->groups[i].rule, PULSE_RULE_INIT, error))
            return false;
        if (!isfinite(given->groups[i].lr) || !isfinite(given->groups[i].mu))
            return pl_fail(error, PULSE_ERROR_ARGUMENT,
                           "group %zu has lr %g and mu %g; both must be finite", i,
                           given->groups[i].lr, given->groups[i].mu);
    }
    for (size_t i = 0; i < given->tensor_count; i++)
        if (given->tensors[i].group >= groups)
            return pl_fail(error, PULSE_ERROR_ARGUMENT, "tensor %zu is in group %zu, of %zu", i,
                           given->tensors[i].group, groups);
    return true;
}

static bool make_room(pl_model *model, const pulse_run_model *given, pl_error *error) {
    const size_t most = PL_MAX(given->tensor_count, given->buffer_count);
    free((void *)model->tensors);
    free(model->shards);
    model->tensors = (const pulse_run_tensor **)calloc(most, 2 * sizeof(pulse_run_tensor *));
    model->shards = calloc(most, 2 * sizeof(pulse_shard));
    if (!model->tensors || !model->shards)
        return pl_no_memory(error);
    model->buffers = model->tensors + most;
    model->chosen = model->shards + most;
    return true;
}

static bool fix_blocks(pl_model *model, const pl_shards *tensors, pl_error *error) {
    model->count = tensors->tensors.count;
    model->blocks = calloc(model->count, sizeof(pl_block));
    model->is_copy = calloc(model->count, sizeof(bool));
    if (!model->blocks || !model->is_copy)
        return pl_no_memory(error);
    for (size_t i = 0; i < model->count; i++)
        model->blocks[i] = tensors->places[i].block;
    return true;
}

bool pl_bind_model(pl_model *model, const pulse_run_model *given, const pl_manifest *manifest,
                   pl_error *error) {
    if (!given)
        return pl_fail(error, PULSE_ERROR_ARGUMENT, "model is NULL");
    const pl_usage trained = {.needed = PL_USES_THETA | PL_USES_MOMENTUM,
                              .optional = PL_USES_LOCAL | PL_USES_RESIDUAL};
    pl_shards tensors = {0};
    pl_shards buffers = {0};
    model->given = given;
    bool is_bound =
        PL_CHECK_SIZE(given, PULSE_RUN_MODEL_INIT, error) && check_settings(given, error) &&
        make_room(model, given, error) &&
        accept_list(given->tensors, given->tensor_count, "tensors", trained, model->tensors,
                    model->shards, &tensors, error) &&
        accept_list(given->buffers, given->buffer_count, "buffers",
                    (pl_usage){.needed = PL_USES_LOCAL}, model->buffers, model->chosen, &buffers,
                    error) &&
        (model->blocks || fix_blocks(model, &tensors, error)) &&
        (!manifest ||
         (check_list(&tensors, manifest->tensors, manifest->tensor_count, model->blocks, error) &&
          check_list(&buffers, manifest->buffers, manifest->buffer_count, NULL, error)));
    pl_free_shards(&tensors);
    pl_free_shards(&buffers);
    return is_bound;
}

void pl_free_model(pl_model *model) {
    free((void *)model->tensors);
    free(model->shards);
    free(model->blocks);
    free(model->is_copy);
    *model = (pl_model){0};
}

/* ---- The site's ranks ------------------------------------------------------------------------ */

static pl_block block_on(const pl_ranks *ranks, int rank, size_t tensor) {
    pl_block block;
    memcpy(&block, ranks->messages[rank].parts.items[0].data + tensor * sizeof block, sizeof block);
    return block;
}

static bool check_names(const pl_model *model, const pl_ranks *ranks, int rank, pl_error *error) {
    const pl_spans *theirs = &ranks->messages[rank].parts;
    for (size_t i = 0; i < model->count; i++) {
        const char *name = model->shards[i].name;
        const pl_span other = i + 1 < theirs->count ? theirs->items[i + 1] : (pl_span){0};
        if (other.size != strlen(name) + 1 || memcmp(other.data, name, other.size) != 0)
            return pl_fail(error, PULSE_ERROR_MISMATCH,
                           "this rank lists \"%.160s\", and rank %d has other tensors", name, rank);
        const pl_block block = block_on(ranks, rank, i);
        if (!pl_same_whole(&block, &model->blocks[i]))
            return pl_fail(error, PULSE_ERROR_MISMATCH, "\"%.160s\" has another shape on rank %d",
                           name, rank);
    }
    return true;
}

static bool check_cover(pl_model *model, const pl_ranks *ranks, size_t tensor, pl_error *error) {
    const pl_block *own = &model->blocks[tensor];
    double covered = 0;
    double whole = 1;
    for (int rank = 0; rank < ranks->count; rank++) {
        const pl_block theirs = block_on(ranks, rank, tensor);
        bool is_copy = false;
        for (int earlier = rank; earlier-- > 0 && !is_copy;) {
            const pl_block other = block_on(ranks, earlier, tensor);
            is_copy = pl_same_block(&theirs, &other);
        }
        if (rank == ranks->rank)
            model->is_copy[tensor] = is_copy;
        if (!pl_same_block(own, &theirs) && pl_common_count(own, &theirs) > 0)
            return pl_fail(error, PULSE_ERROR_MISMATCH,
                           "this rank's shard of \"%.160s\" overlaps that of rank %d",
                           model->shards[tensor].name, rank);
        covered += is_copy ? 0 : (double)pl_block_count(&theirs);
    }
    for (int i = 0; i < own->ndim; i++)
        whole *= (double)own->whole[i];
    return covered >= whole ||
           pl_fail(error, PULSE_ERROR_MISMATCH,
                   "the site's ranks hold only %.0f of the %.0f elements of \"%.160s\"", covered,
                   whole, model->shards[tensor].name);
}

bool pl_compare_ranks(pl_model *model, pl_ranks *ranks, pl_error *error) {
    pl_rank_message own = {0};
    if (error->status == PULSE_OK)
        pl_add_span(&own.parts,
                    (pl_span){(uint8_t *)model->blocks, model->count * sizeof(pl_block)}, error);
    for (size_t i = 0; i < model->count && error->status == PULSE_OK; i++) {
        const char *name = model->shards[i].name;
        pl_add_span(&own.parts, (pl_span){(const uint8_t *)name, strlen(name) + 1}, error);
    }
    if (!pl_share(ranks, own, error))
        return false;
    for (int rank = 0; rank < ranks->count && error->status == PULSE_OK; rank++)
        check_names(model, ranks, rank, error);
    for (size_t i = 0; i < model->count && error->status == PULSE_OK; i++)
        check_cover(model, ranks, i, error);
    return pl_agree(ranks, error);
}

/* ---- Digests --------------------------------------------------------------------------------- */

/* Returns one for each tensor, from malloc. It is 0 for a copy, and for another fragment's. */
static uint64_t *digest_shards(pl_model *model, const pl_manifest *manifest, int fragment,
                               pl_error *error) {
    static const size_t none = 0;
    for (size_t i = 0; i < model->count; i++) {
        bool counts =
            !model->is_copy[i] && (!manifest || manifest->tensors[i].fragment == fragment);
        model->chosen[i] = counts ? model->shards[i]
                                  : (pulse_shard){model->shards[i].name, .ndim = 1, .shape = &none};
    }
    uint64_t *digests = calloc(model->count + 1, sizeof *digests);
    if ((digests || pl_no_memory(error)) &&
        pl_digest_shards(model->given->updater, model->chosen, model->count, digests, error))
        return digests;
    free(digests);
    return NULL;
}

bool pl_digest_fragment(pl_model *model, const pl_manifest *manifest, int fragment,
                        uint64_t *digest, pl_error *error) {
    uint64_t *digests = digest_shards(model, manifest, fragment, error);
    *digest = 0;
    for (size_t i = 0; digests && i < model->count; i++)
        *digest += (2 * i + 1) * digests[i];
    free(digests);
    return error->status == PULSE_OK;
}

/* ---- A new run's manifest -------------------------------------------------------------------- */

static bool add_record(json_t *list, const pulse_run_tensor *tensor, json_t *digest) {
    const pulse_shard *shard = &tensor->shard;
    json_t *saved_as = tensor->saved_as && tensor->saved_as[0] ? json_array() : NULL;
    bool is_whole = true;
    for (size_t i = 0; tensor->saved_as && tensor->saved_as[i]; i++)
        is_whole &= pl_push(saved_as, json_string(tensor->saved_as[i]));
    json_t *shape = pl_sizes(shard->whole_shape ? shard->whole_shape : shard->shape, shard->ndim);
    return pl_push(list, json_pack("{ss so so* so*}", "name", shard->name, "shape", shape, "digest",
                                   digest, "saved_as", saved_as)) &&
           is_whole;
}

static bool fill_manifest(json_t *manifest, const pl_model *model, const pl_ranks *ranks,
                          const pulse_run_config *config) {
    bool is_whole = manifest != NULL;
    for (size_t i = 0; is_whole && i < model->count; i++) {
        uint64_t digest = 0;
        for (int rank = 0; rank < ranks->count; rank++)
            digest += pl_load64(ranks->messages[rank].parts.items[0].data + i * sizeof digest);
        json_t *text = pl_hex(digest);
        is_whole =
            text && add_record(json_object_get(manifest, "tensors"), model->tensors[i], text);
    }
    for (size_t i = 0; is_whole && i < model->given->buffer_count; i++)
        is_whole = add_record(json_object_get(manifest, "buffers"), model->buffers[i], NULL);
    for (size_t i = 0; is_whole && i < config->term_count; i++)
        is_whole = pl_put(json_object_get(manifest, "terms"), config->terms[i].name,
                          json_string(config->terms[i].value));
    return is_whole && pl_assign_fragments(json_object_get(manifest, "tensors"),
                                           (int)pl_count_in(manifest, "fragments"));
}

static json_t *make_manifest(const pl_model *model, const pl_ranks *ranks,
                             const pulse_run_config *config, const char *site, pl_error *error) {
    const size_t wanted = config->overlap ? (size_t)(config->every / config->overlap) : 1;
    const size_t fragments = PL_MIN(PL_MIN(wanted, model->count), PL_MOST_FRAGMENTS);
    uint64_t id;
    if (getentropy(&id, sizeof id) != 0) {
        pl_fail_on(error, "read", "random numbers");
        return NULL;
    }
    json_t *manifest =
        json_pack("{ss si so ss sI si s[] s[] s{}}", "format", "pulseloco run", "version",
                  PL_RUN_VERSION, "run", pl_hex(id), "site", site, "time", (json_int_t)time(NULL),
                  "fragments", (int)fragments, "tensors", "buffers", "terms");
    if (fill_manifest(manifest, model, ranks, config))
        return manifest;
    json_decref(manifest);
    pl_fail(error, PULSE_ERROR_ARGUMENT,
            "the name of the site, a tensor or a term is not UTF-8, or memory is short");
    return NULL;
}

json_t *pl_describe_model(pl_model *model, pl_ranks *ranks, const pulse_run_config *config,
                          const char *site, pl_error *error) {
    uint64_t *digests = digest_shards(model, NULL, 0, error);
    pl_rank_message own = {0};
    if (digests)
        pl_add_span(&own.parts, (pl_span){(uint8_t *)digests, model->count * sizeof *digests},
                    error);
    json_t *manifest = pl_share(ranks, own, error) && ranks->rank == 0
                           ? make_manifest(model, ranks, config, site, error)
                           : NULL;
    free(digests);
    return manifest;
}

/* ---- Groups ---------------------------------------------------------------------------------- */

const pulse_run_group *pl_group_of(const pl_model *model, size_t group) {
    static const pulse_run_group defaults = {0.7F, 0.9F, PULSE_RULE_INIT};
    return model->given->groups ? &model->given->groups[group] : &defaults;
}

json_t *pl_rates_of(const pl_model *model) {
    const size_t count = model->given->groups ? model->given->group_count : 1;
    const pulse_run_group *first = pl_group_of(model, 0);
    bool differ = false;
    for (size_t i = 1; i < count; i++)
        differ |= pl_group_of(model, i)->lr != first->lr || pl_group_of(model, i)->mu != first->mu;
    json_t *result = json_pack(differ ? "{s[] s[]}" : "{s[]}", "rates", "groups");
    bool is_whole = true;
    for (size_t i = 0; i < (differ ? count : 1); i++)
        is_whole &= pl_push(json_object_get(result, "rates"),
                            json_pack("[ff]", (double)pl_group_of(model, i)->lr,
                                      (double)pl_group_of(model, i)->mu));
    for (size_t i = 0; differ && i < model->count; i++)
        is_whole &= pl_push(json_object_get(result, "groups"), pl_count(model->tensors[i]->group));
    if (is_whole)
        return result;
    json_decref(result);
    return NULL;
}

pulse_shard pl_empty_shard(const pl_declared *tensor) {
    static const size_t zeros[PL_BLOCK_DIMENSIONS];
    return (pulse_shard){tensor->name, .ndim = tensor->whole.ndim, .shape = zeros, .offsets = zeros,
                         .whole_shape = tensor->whole.whole};
}
