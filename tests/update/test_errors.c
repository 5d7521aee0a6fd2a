/* A call that fails names the cause, and has written nothing. */
#include <criterion/criterion.h>
#include <math.h>

#include "support/update_decoder.h"
#include "update/site.h"

static pulse_updater *updater;
static site *ours;
static site *before;
static pulse_shard *shards;
static pulse_update updates[2];
static pulse_step step;
static pulse_selection selection;

static void set_up(void) {
    cr_assert(EXPECT_OK(pulse_updater_create(3, &updater)));
    for (size_t i = 0; i < 2; i++) {
        site *other = make_site(1 + i);
        updates[i] = select_copy(updater, other, NULL);
        free(other);
    }
    step = (pulse_step){.updates = updates, .count = 2, .sites = 2, .lr = 0.7F, .mu = 0.9F};
    ours = make_site(0);
    before = copy_site(ours);
    shards = ours->shards;
}

static void tear_down(void) {
    free(ours);
    free(before);
    free((void *)updates[0].data);
    free((void *)updates[1].data);
    pulse_updater_destroy(updater);
}

TestSuite(errors, .init = set_up, .fini = tear_down);

/* Also undoes what the test did to the list. */
#define REFUSED(call, status, words)                                                               \
    do {                                                                                           \
        cr_expect(EXPECT_STATUS(call, PULSE_ERROR_##status, words));                               \
        cr_expect(same_state(ours, before), "%s wrote something", #call);                          \
        list_shards(ours);                                                                         \
    } while (0)

static pulse_status select_with(const pulse_rule *rule) {
    return pulse_select(updater, shards, 2, rule, &selection);
}

static pulse_status apply(pulse_step one) {
    return pulse_apply(updater, shards, 2, &one, 1);
}

static void plant(int array, size_t i, float value) {
    ours->state[array][i] = before->state[array][i] = value;
}

Test(errors, creating) {
    pulse_updater *made = updater;
    REFUSED(pulse_updater_create(-1, &made), ARGUMENT, "threads is -1");
    cr_expect(made == NULL);
    REFUSED(pulse_updater_create(1, NULL), ARGUMENT, "updater is NULL");
    setenv("PULSELOCO_ISA", "mmx", 1);
    REFUSED(pulse_updater_create(1, &made), ARGUMENT, "PULSELOCO_ISA is \"mmx\"");
}

Test(errors, lists) {
    REFUSED(pulse_select(NULL, shards, 2, NULL, &selection), ARGUMENT, "updater is NULL");
    REFUSED(pulse_select(updater, NULL, 2, NULL, &selection), ARGUMENT, "shards is NULL");
    REFUSED(pulse_select(updater, shards, 2, NULL, NULL), ARGUMENT, "selection is NULL");
    shards[1].name = NULL;
    REFUSED(select_with(NULL), ARGUMENT, "shards[1].name is NULL");
    shards[1].name = "body";
    REFUSED(select_with(NULL), ARGUMENT, "\"body\" is in shards twice");
    shards[1].ndim = 9;
    REFUSED(select_with(NULL), ARGUMENT, "\"head\" has 9 dimensions");
    shards[1].shape = NULL;
    REFUSED(select_with(NULL), ARGUMENT, "shape of tensor \"head\" is NULL");
    shards[1].shape = (size_t[]){(size_t)1 << 32, (size_t)1 << 32};
    REFUSED(select_with(NULL), ARGUMENT, "\"head\" has 2^56 elements");
    shards[1].whole_shape = shards[1].shape;
    REFUSED(select_with(NULL), ARGUMENT, "\"head\" needs both offsets and whole_shape");
    shards[1].whole_shape = shards[1].shape;
    shards[1].offsets = (size_t[]){SIZE_MAX, 0};
    REFUSED(select_with(NULL), ARGUMENT, "\"head\" has a shard that reaches outside");
    shards[1].local = NULL;
    REFUSED(select_with(NULL), ARGUMENT, "local of tensor \"head\" is NULL");
    shards[1].momentum = NULL;
    REFUSED(apply(step), ARGUMENT, "momentum of tensor \"head\" is NULL");
    shards[1].local = shards[0].local + FIRST_COUNT - 1;
    REFUSED(select_with(NULL), ARGUMENT,
            "local of tensor \"body\" overlaps local of tensor \"head\"");
    shards[1].local = shards[1].theta;
    REFUSED(apply(step), ARGUMENT, "overlaps");
}

Test(errors, rules) {
    REFUSED(select_with(&(pulse_rule){0}), ARGUMENT, "PULSE_RULE_INIT");
    REFUSED(select_with(&(pulse_rule){sizeof(pulse_rule), 24, 1}), ARGUMENT, "mantissa_bits is 24");
    REFUSED(select_with(&(pulse_rule){sizeof(pulse_rule), 23, 0}), ARGUMENT, "gate_scale is 0");
    REFUSED(select_with(&(pulse_rule){sizeof(pulse_rule), 23, 1, 3}), ARGUMENT, "dither is 3");
    REFUSED(select_with(&(pulse_rule){sizeof(pulse_rule), 7, 1, 1}), ARGUMENT, "whole quanta");
}

Test(errors, local_weights_out_of_range) {
    plant(LOCAL, SITE_COUNT - 1, 0x1p100F);
    REFUSED(select_with(NULL), RANGE, "tensor \"head\": local[149] is too large");
    plant(LOCAL, 66000, -INFINITY);
    REFUSED(select_with(NULL), RANGE, "tensor \"body\": local[66000] is infinite");
    plant(LOCAL, 5, NAN);
    REFUSED(select_with(NULL), RANGE, "tensor \"body\": local[5] is NaN");
}

Test(errors, local_weights_out_of_range_with_no_residual) {
    plant(THETA, 66000, 0x1p99F);
    plant(LOCAL, 66000, 0x1p100F);
    shards[0].residual = shards[1].residual = NULL;
    REFUSED(select_with(NULL), RANGE, "tensor \"body\": local[66000] is too large");
}

/* Some elements may have been selected by then, which must lose nothing. */
Test(errors, state_out_of_range) {
    static const struct {
        int array;
        size_t at;
        const char *words;
    } cases[] = {{THETA, 40000, "\"body\": theta[40000] is NaN"},
                 {RESIDUAL, SITE_COUNT - 1, "\"head\": residual[149] is NaN"}};
    for (size_t c = 0; c < 4; c++) {
        pulse_rule rule = PULSE_RULE_INIT;
        rule.dither = (float)(c >> 1);
        memcpy(ours->state, before->state, sizeof ours->state);
        float *bad = &ours->state[cases[c % 2].array][cases[c % 2].at];
        *bad = NAN;
        cr_expect(EXPECT_STATUS(select_with(&rule), PULSE_ERROR_RANGE, cases[c % 2].words));
        *bad = before->state[cases[c % 2].array][cases[c % 2].at];
        size_t lost = 0;
        for (size_t i = 0; i < SITE_COUNT; i++)
            lost += !(fabs((double)ours->state[LOCAL][i] - ours->state[RESIDUAL][i] -
                           before->state[LOCAL][i]) < 1e-8);
        cr_expect_eq(lost, 0);
    }
}

Test(errors, steps) {
    REFUSED(pulse_apply(updater, shards, 2, NULL, 1), ARGUMENT, "steps is NULL");
    REFUSED(apply((pulse_step){NULL, 2, NULL, 2}), ARGUMENT, "NULL for its 2 updates");
    REFUSED(apply((pulse_step){updates, 2, NULL, 0}), ARGUMENT, "has 0 sites");
    REFUSED(apply((pulse_step){updates, 2, NULL, 2, NAN}), ARGUMENT, "must be finite");
    REFUSED(apply((pulse_step){updates, 2, (float[]){1, INFINITY}, 2}), ARGUMENT,
            "scale of update 1");
    REFUSED(apply((pulse_step){updates, 2, NULL, 2, 1, 0, 1, 2}), ARGUMENT, "own_count 2");
    REFUSED(apply((pulse_step){&(pulse_update){NULL, 40}, 1, NULL, 1}), ARGUMENT,
            "data of update 0");
    REFUSED(apply((pulse_step){&(pulse_update){0}, 1, NULL, 1}), CORRUPT, "too short");
}

Test(errors, other_models) {
    REFUSED(pulse_apply(updater, shards, 1, &step, 1), MISMATCH, "\"head\", which is not among");
    shards[1].shape = (size_t[]){50, 3};
    REFUSED(apply(step), MISMATCH, "\"head\" with shape (3, 50), and the shards have (50, 3)");
    shards[1].name = "tail";
    REFUSED(pulse_rebase(updater, shards, 2, NULL, 2, updates, 1), MISMATCH, "\"head\"");
}

Test(errors, damage_in_the_last_packet_of_the_last_step) {
    const pulse_step steps[] = {{updates, 1, NULL, 1, 0.7F}, step};
    uint8_t *bytes = (uint8_t *)updates[1].data;
    bytes[updates[1].size - 9] ^= 1;
    REFUSED(pulse_apply(updater, shards, 2, steps, 2), CORRUPT, "update 1 of step 1 is invalid");

    /* Now with a good checksum, and a packet of no known kind. */
    uint8_t *chunk = bytes + 20 + bytes[16];
    chunk += 2 + (chunk[0] & 0x7F) + ((size_t)chunk[1] << 7);
    cr_assert(chunk[0] >= 0x80 && chunk[2] == 4);
    chunk[2] = 9;
    seal_update(bytes, updates[1].size);
    REFUSED(pulse_apply(updater, shards, 2, steps, 2), CORRUPT, "chunk 1, which starts in tensor");
    REFUSED(pulse_rebase(updater, shards, 2, NULL, 2, updates, 2), CORRUPT, "update 1 is invalid");
}

Test(errors, rebasing) {
    REFUSED(pulse_rebase(updater, shards, 2, NULL, NAN, NULL, 0), ARGUMENT, "scale is nan");
    REFUSED(pulse_rebase(updater, shards, 2, NULL, 1, NULL, 1), ARGUMENT, "taken is NULL");
    const float *onto[] = {before->shards[0].theta, NULL};
    REFUSED(pulse_rebase(updater, shards, 2, onto, 1, NULL, 0), ARGUMENT, "for tensor \"head\"");
    onto[1] = shards[0].local + 1;
    REFUSED(pulse_rebase(updater, shards, 2, onto, 1, NULL, 0), ARGUMENT, "the new theta of");
}

Test(errors, adding_residuals) {
    site *departed = make_site(1);
    REFUSED(pulse_add_residual(updater, shards, NULL, 2), ARGUMENT, "departed is NULL");
    REFUSED(pulse_add_residual(updater, shards, shards, 2), ARGUMENT, "the departed residual");
    departed->state[LOCAL][SITE_COUNT - 1] = NAN;
    REFUSED(pulse_add_residual(updater, shards, departed->shards, 2), RANGE,
            "residual[149] is NaN");
    departed->shards[1].theta = NULL;
    REFUSED(pulse_add_residual(updater, shards, departed->shards, 2), ARGUMENT,
            "theta of tensor \"head\" is NULL in departed");
    departed->shards[1].shape = (size_t[]){2, 50};
    REFUSED(pulse_add_residual(updater, shards, departed->shards, 2), MISMATCH, "\"head\"");
    free(departed);
}

static uint64_t fingerprint(void) {
    cr_assert(EXPECT_OK(select_with(&(pulse_rule){sizeof(pulse_rule), 23, 1, .dry_run = 1})));
    return selection.fingerprint;
}

Test(errors, sites_that_differ_have_other_fingerprints) {
    static const size_t places[] = {0, 4095, 65536, FIRST_COUNT - 1, FIRST_COUNT, SITE_COUNT - 1};
    uint64_t last = fingerprint();
    ours->state[LOCAL][0] = ours->state[RESIDUAL][0] = 1;
    cr_expect_eq(fingerprint(), last);
    for (size_t i = 0; i < sizeof places / sizeof *places; i++, last = selection.fingerprint) {
        ours->state[THETA][places[i]] = nextafterf(ours->state[THETA][places[i]], 1);
        cr_expect_neq(fingerprint(), last, "theta[%zu]", places[i]);
    }
    ours->state[MOMENTUM][SITE_COUNT - 1] = 1;
    cr_expect_neq(fingerprint(), last);
}
