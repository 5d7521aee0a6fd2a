/* Sites of several ranks, on real threads and a folder: shardings, refusals and lack of memory.
 *
 *     ranks [STRIDE]      every STRIDE-th allocation of a rank fails in turn; with 0, none does */
#include <ftw.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "faults/malloc_faults.h"
#include "pulseloco_run.h"
#include "support/data.h"
#include "support/definition.h"
#include "support/sharding.h"
#include "support/team.h"

enum {
    TENSORS = 3,
    ROWS = 5,
    COLUMNS = 14,
    ALL = TENSORS * ROWS * COLUMNS,
    EVERY = 4,
    STEPS = 6,
    SITES = 3
};

typedef enum sharding {
    BY_ROWS,
    BY_COLUMNS,
    REPLICAS,
    ON_LAST_RANK, /* the others have empty shards */
    SHARDINGS
} sharding;

typedef struct site {
    int number;
    int ranks;
    sharding sharding;
    int overlap;
    int min_sites;
    uint64_t steps;
    bool has_other_weights;
    malloc_faults faults;
    int starved_rank;
    pulse_comm *comms[8];
    /* What it ends with. Each element is written by its last holder alone. */
    float theta[ALL];
    float momentum[ALL];
    uint64_t last_step;
    bool has_failed[8]; /* a rank may run out of memory after the others have had its last word */
} site;

/* What a rank holds. Each tensor is cut in the next way after the one before. */
typedef struct share {
    float values[STATE_ARRAYS][ALL];
    size_t indices[ALL];
    bool is_reported[ALL];
    size_t count;
    size_t shapes[TENSORS][2];
    size_t offsets[TENSORS][2];
    pulse_run_tensor tensors[TENSORS];
    pulse_run_model model;
    pulse_run_config config;
    char name[16];
} share;

static char folder[64];

static float first_weight(size_t index) {
    return 0.05F * random_normal(&(rng){index});
}

static float inner_step(int number, uint64_t step, size_t index) {
    return 0.0002F * random_normal(&(rng){(step * 8 + (uint64_t)number + 1) * ALL + index});
}

static void keep_quiet(void *context, pulse_log_level level, const char *line) {
    (void)context;
    (void)level;
    (void)line;
}

static void cut(share *own, const member *self, size_t tensor, sharding how) {
    static const char *const names[TENSORS] = {"a", "b", "c"};
    static const size_t whole[] = {ROWS, COLUMNS};
    const size_t rank = (size_t)self->rank;
    const size_t ranks = (size_t)self->ranks;
    size_t *shape = memcpy(own->shapes[tensor], whole, sizeof whole);
    size_t *offsets = own->offsets[tensor];
    if (how == BY_ROWS || how == BY_COLUMNS) {
        offsets[how] = whole[how] * rank / ranks;
        shape[how] = whole[how] * (rank + 1) / ranks - offsets[how];
    } else if (how == ON_LAST_RANK && rank + 1 < ranks) {
        shape[0] = 0;
    }
    const size_t at = own->count;
    own->tensors[tensor] = (pulse_run_tensor){
        {names[tensor], own->values[THETA] + at, own->values[LOCAL] + at,
         own->values[MOMENTUM] + at, own->values[RESIDUAL] + at, 2, shape, offsets, whole}};
    for (size_t i = 0; i < shape[0] * shape[1]; i++) {
        own->is_reported[own->count] = how != REPLICAS || rank + 1 == ranks;
        own->indices[own->count++] =
            (tensor * ROWS + offsets[0] + i / shape[1]) * COLUMNS + offsets[1] + i % shape[1];
    }
}

static share *make_share(const member *self) {
    const site *plan = self->context;
    share *own = allocate(1, sizeof *own);
    for (size_t i = 0; i < TENSORS; i++)
        cut(own, self, i, (plan->sharding + i) % SHARDINGS);
    for (size_t i = 0; i < own->count && !plan->has_other_weights; i++)
        own->values[THETA][i] = own->values[LOCAL][i] = first_weight(own->indices[i]);
    own->model = (pulse_run_model)PULSE_RUN_MODEL_INIT;
    own->model.tensors = own->tensors;
    own->model.tensor_count = TENSORS;
    EXPECT_OK(pulse_updater_create(1, &own->model.updater));
    own->config = (pulse_run_config)PULSE_RUN_CONFIG_INIT;
    own->config.every = EVERY;
    own->config.overlap = plan->overlap;
    own->config.min_sites = plan->min_sites;
    own->config.grace = 100; /* so that no site is ever late, however busy the machine is */
    own->config.timeout = 250;
    own->config.log = keep_quiet;
    snprintf(own->name, sizeof own->name, "site %d", plan->number);
    return own;
}

static void free_share(share *own) {
    pulse_updater_destroy(own->model.updater);
    free(own);
}

static pulse_status train(const member *self, share *own, pulse_run *run) {
    const site *plan = self->context;
    pulse_status status = PULSE_OK;
    for (uint64_t step = 0; !status && pulse_run_get_report(run)->steps < plan->steps; step++) {
        int is_due;
        for (size_t i = 0; i < own->count; i++)
            own->values[LOCAL][i] += inner_step(plan->number, step, own->indices[i]);
        pulse_run_record(run, "loss", self->rank);
        status = pulse_run_count_step(run, &is_due);
        if (status == PULSE_OK && is_due)
            status = pulse_run_advance(run, &own->model, PULSE_RUN_AS_DUE);
    }
    const pulse_run_action last = plan->steps > 0 ? PULSE_RUN_FINISH : PULSE_RUN_LEAVE;
    return status ? status : pulse_run_advance(run, &own->model, last);
}

static void take_part(member *self) {
    site *plan = self->context;
    share *own = make_share(self);
    pulse_run *run;
    plan->comms[self->rank] = self->comm;
    team_barrier(self);
    inject_malloc_faults(plan->faults.at && self->rank == plan->starved_rank ? &plan->faults
                                                                             : NULL);
    pulse_status status =
        pulse_run_join(folder, own->name, &own->config, &own->model, self->comm, &run);
    status = status ? status : train(self, own, run);
    inject_malloc_faults(NULL);
    EXPECT_THAT(status == PULSE_OK || plan->faults.at, "%s", pulse_last_error());
    for (int rank = 0; status != PULSE_OK && rank < self->ranks; rank++)
        pulse_comm_interrupt(plan->comms[rank]); /* as the end of its process would */
    team_barrier(self);
    for (size_t i = 0; i < own->count && status == PULSE_OK; i++) {
        EXPECT(own->values[LOCAL][i] == own->values[THETA][i]);
        if (own->is_reported[i]) {
            plan->theta[own->indices[i]] = own->values[THETA][i];
            plan->momentum[own->indices[i]] = own->values[MOMENTUM][i];
        }
    }
    plan->has_failed[self->rank] = status != PULSE_OK;
    if (self->rank == 0 && status == PULSE_OK)
        plan->last_step = pulse_run_get_report(run)->steps;
    pulse_run_destroy(run);
    free_share(own);
}

static void *run_site(void *plan) {
    run_team((team){((site *)plan)->ranks, take_part, plan});
    return NULL;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status;
    (void)kind;
    return walk->level > 0 ? remove(path) : 0;
}

static void empty_folder(void) {
    EXPECT(nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
}

/* Blocking outer steps with the gate, by the definition. */
static void define_run(int sites, uint64_t steps, site *result) {
    float residuals[SITES][ALL] = {0};
    for (size_t i = 0; i < ALL; i++) {
        float *theta = &result->theta[i];
        *theta = first_weight(i);
        result->momentum[i] = 0;
        for (uint64_t round = 0; round < steps; round++) {
            float sum = 0;
            for (int k = 0; k < sites; k++) {
                float local = *theta;
                for (uint64_t step = round * EVERY; step < (round + 1) * EVERY; step++)
                    local += inner_step(k, step, i);
                const float unsent = (*theta - local) + residuals[k][i];
                const float sent = define_sent(unsent, *theta, 23, 1);
                residuals[k][i] = unsent - sent;
                sum += sent;
            }
            define_nesterov(theta, &result->momentum[i], sum / (float)sites, 0.7F, 0.9F);
        }
    }
}

static bool have_same_values(const site *a, const site *b) {
    for (size_t i = 0; i < ALL; i++)
        if (a->theta[i] != b->theta[i] || a->momentum[i] != b->momentum[i])
            return false;
    return true;
}

/* Then a site of each sharding comes with other weights, and so must read a snapshot. */
static void train_together(int overlap) {
    site sites[SITES];
    pthread_t threads[SITES];
    for (int i = 0; i < SITES; i++) {
        sites[i] = (site){i, 2 + (i + overlap) % 3, (sharding)i, overlap, SITES, STEPS};
        EXPECT(pthread_create(&threads[i], NULL, run_site, &sites[i]) == 0);
    }
    for (int i = 0; i < SITES; i++)
        pthread_join(threads[i], NULL);
    site expected = sites[0];
    if (overlap == 0)
        define_run(SITES, STEPS, &expected);
    for (int i = 0; i < SITES; i++)
        EXPECT(sites[i].last_step >= STEPS && have_same_values(&sites[i], &expected));
    for (int i = 0; i < SHARDINGS; i++) {
        site late = {SITES, i == 3 ? 6 : 1 + i, (sharding)i, overlap, 1, .has_other_weights = true};
        run_site(&late);
        EXPECT(have_same_values(&late, &expected));
    }
    empty_folder();
}

/* ---- Refusals -------------------------------------------------------------------------------- */

static void expect_refusal(const member *self, const share *own, const char *name,
                           pulse_status status, const char *words) {
    pulse_run *run;
    EXPECT_STATUS(pulse_run_join(folder, name, &own->config, &own->model, self->comm, &run), status,
                  words);
    EXPECT(!run);
}

/* Only the last rank is at fault, and all must hear of it. */
static void refuse_joins(const member *self, share *own) {
    const bool errs = self->rank + 1 == self->ranks;
    const share sound = *own;
    expect_refusal(self, own, errs ? "" : own->name, PULSE_ERROR_ARGUMENT, "name");
    expect_refusal(self, own, errs ? NULL : own->name, PULSE_ERROR_ARGUMENT, "name");
    expect_refusal(self, own, "\xff", PULSE_ERROR_ARGUMENT, "UTF-8");
    own->config.overlap += errs ? EVERY + 1 : 0;
    expect_refusal(self, own, own->name, PULSE_ERROR_ARGUMENT, "overlap");
    *own = sound;
    own->config.timeout = errs ? NAN : own->config.timeout;
    expect_refusal(self, own, own->name, PULSE_ERROR_ARGUMENT, "timeout");
    *own = sound;
    own->model.updater = errs ? NULL : own->model.updater;
    expect_refusal(self, own, own->name, PULSE_ERROR_ARGUMENT, "updater");
    *own = sound;
    own->tensors[1].group = errs;
    expect_refusal(self, own, own->name, PULSE_ERROR_ARGUMENT, "group");
    *own = sound;
    own->model.tensor_count -= errs;
    expect_refusal(self, own, own->name, PULSE_ERROR_MISMATCH, "\"c\"");
    *own = sound;
    own->shapes[0][0] -= errs;
    expect_refusal(self, own, own->name, PULSE_ERROR_MISMATCH, "hold only");
    *own = sound;
    own->offsets[0][0] -= errs;
    expect_refusal(self, own, own->name, PULSE_ERROR_MISMATCH, "overlaps");
    *own = sound;
    own->config.state = "{}";
    expect_refusal(self, own, own->name, PULSE_ERROR_NOT_FOUND, "no run");
    *own = sound;
}

/* None of these loses work, so the run has the bits of one without them. */
static void refuse_calls(member *self) {
    const bool errs = self->rank + 1 == self->ranks;
    share *own = make_share(self);
    pulse_run *run;
    refuse_joins(self, own);
    EXPECT_OK(pulse_run_join(folder, own->name, &own->config, &own->model, self->comm, &run));
    int is_due;
    EXPECT_STATUS(pulse_run_advance(run, errs ? NULL : &own->model, PULSE_RUN_STEP),
                  PULSE_ERROR_ARGUMENT, "NULL");
    EXPECT_STATUS(pulse_run_advance(run, &own->model, errs ? (pulse_run_action)-1 : PULSE_RUN_STEP),
                  PULSE_ERROR_ARGUMENT, "action");
    own->shapes[0][0] -= errs;
    EXPECT_STATUS(pulse_run_advance(run, &own->model, PULSE_RUN_STEP), PULSE_ERROR_MISMATCH,
                  "resharded");
    own->shapes[0][0] += errs;
    EXPECT_STATUS(pulse_run_record(run, "", 1), PULSE_ERROR_ARGUMENT, "metrics");
    EXPECT_OK(train(self, own, run));
    EXPECT_STATUS(pulse_run_count_step(run, &is_due), PULSE_ERROR_STATE, "has left");
    pulse_run_destroy(run);
    own->config.state = "{\"version\": 1}";
    expect_refusal(self, own, own->name, PULSE_ERROR_MISMATCH, "another run");
    own->config.state = NULL;
    own->config.terms = &(pulse_run_term){"the tokenizer", "another"};
    own->config.term_count = 1;
    expect_refusal(self, own, own->name, PULSE_ERROR_MISMATCH, "the tokenizer");
    free_share(own);
}

/* Reads the run through a site that only joins and leaves. */
static void expect_sound_run(void) {
    site reader = {1, 1, .min_sites = 1};
    site expected;
    run_site(&reader);
    define_run(1, reader.last_step, &expected);
    EXPECT(have_same_values(&reader, &expected));
    empty_folder();
}

/* ---- Lack of memory -------------------------------------------------------------------------- */

static size_t starve(size_t stride) {
    size_t trials = 0;
    for (size_t at = 1; stride > 0; at += stride, trials++) {
        site plan = {0, 2, BY_ROWS, 0, 1, 2, .faults = {at, trials / 2 % 2}, (int)(trials % 2)};
        site expected;
        run_site(&plan);
        define_run(1, plan.last_step, &expected);
        EXPECT_THAT(plan.has_failed[0] || plan.has_failed[1] || have_same_values(&plan, &expected),
                    "allocation %zu", at);
        expect_sound_run();
        if (plan.starved_rank == 0 && !has_failed_malloc(&plan.faults))
            break;
    }
    return trials;
}

int main(int argc, char **argv) {
    snprintf(folder, sizeof folder, "%s/pulseloco-run-XXXXXX",
             access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp");
    if (!EXPECT(mkdtemp(folder)))
        return 1;
    train_together(0);
    train_together(2);
    run_team((team){3, refuse_calls, &(site){0, 3, BY_ROWS, 0, 1, 2}});
    expect_sound_run();
    printf("%zu allocations failed in turn\n", starve(argc > 1 ? strtoull(argv[1], NULL, 10) : 0));
    rmdir(folder);
    return failed_expectations() != 0;
}
