/* Select, apply, rebase and add_residual on device buffers. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "support/update_trial.h"
#include "updaters.h"

enum {
    COUNT = 140000 /* three chunks */
};

/* The kind of data goes by the seed. */
static bool run_trials(const trial_place *place, uint64_t first_seed) {
    pulse_updater *updater;
    take_gpu(0);
    if (!EXPECT_OK(pulse_cuda_updater_create(2, NULL, own_stream, &updater)))
        return false;
    for (uint64_t seed = first_seed; seed < first_seed + 2 * (uint64_t)DATA_KINDS; seed++)
        run_update_trial(updater, place, seed, 3000);
    run_replay_trial(updater, place, first_seed, 3000);
    shrink_windows(updater);
    run_update_trial(updater, place, first_seed, 200000);
    pulse_updater_destroy(updater);
    leave_gpu();
    return true;
}

static bool on_the_device(void) {
    return run_trials(&on_gpu, 0);
}

static bool with_pinned_buffers(void) {
    const trial_place mixed = {sizeof(float), allocate_anywhere, release_anywhere, on_gpu.copy};
    return run_trials(&mixed, 2 * DATA_KINDS + DATA_HALF);
}

/* Each side applies the other's update. A lane searches one list, so there are more than lanes. */
static void swap_updates(twins *both, float dither, size_t copies) {
    const cut_trainer *sides[2] = {&both->host, &both->device};
    pulse_rule rule = PULSE_RULE_INIT;
    rule.dither = dither;
    pulse_selection made[2] = {0};
    for (int side = 0; side < 2; side++)
        EXPECT_OK(pulse_select(sides[side]->updater, sides[side]->shards, CUT_SHARDS, &rule,
                               &made[side]));
    EXPECT(twins_match(both));
    EXPECT(made[0].entries > 0 && made[0].entries == made[1].entries);
    EXPECT(made[0].fingerprint == made[1].fingerprint);
    if (made[0].entries < both->host.buffers.count / 10) /* a GPU leaves dense chunks plain */
        EXPECT(made[1].update.size < made[0].update.size + made[0].update.size / 10);
    pulse_update *updates = allocate(copies, sizeof *updates);
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < copies; i++)
            updates[i] = made[(i + 1 - (size_t)side) % 2].update;
        const pulse_step steps[] = {{updates, copies, NULL, copies, 0.7F, 0.9F, copies - 1, 1},
                                    {updates, 1, NULL, 2, 1, 0.5F}};
        EXPECT_OK(pulse_apply(sides[side]->updater, sides[side]->shards, CUT_SHARDS, steps, 2));
    }
    free(updates);
    EXPECT(twins_match(both));
}

static void compare_with_host(size_t count, bool shrinks, size_t copies) {
    take_gpu(0);
    for (int offloads = 0; offloads < 2; offloads++) {
        twins *both = make_twins(count, offloads, NULL);
        if (shrinks)
            shrink_windows(both->device.updater);
        swap_updates(both, (float)offloads, copies);
        const pulse_update update = host_update(both);
        for (update_call call = CALL_REBASE; call <= CALL_ADD_RESIDUAL; call++) {
            EXPECT_OK(call_updater(&both->host, call, update));
            EXPECT_OK(call_updater(&both->device, call, update));
            EXPECT(twins_match(both));
        }
        free_twins(both);
    }
    leave_gpu();
}

static bool beside_a_host(void) {
    compare_with_host(COUNT, true, 35);
    take_gpu(0);
    twins *both = make_twins(COUNT, false, NULL);
    /* A warp then has elements of a shard with no residual, and of one with. */
    both->host.shards->residual = both->device.shards->residual = NULL;
    swap_updates(both, 1, 2);
    both->host.shards->residual = both->host.buffers.residual;
    both->device.shards->residual = both->device.buffers.residual;
    for (size_t i = 0; i < COUNT; i++) /* so that every element of a chunk is sent */
        both->host.buffers.local[i] += 1;
    send_twin(both);
    swap_updates(both, 0, 2);
    free_twins(both);
    leave_gpu();
    return true;
}

static bool in_many_windows(void) {
    compare_with_host(large_count() + 5, false, 2);
    return true;
}

static void refuse_buffers(twins *both) {
    const pulse_status bad = PULSE_ERROR_ARGUMENT;
    const pulse_update update = host_update(both);
    cut_trainer *device = &both->device;
    const pulse_shard good = device->shards[2];
    for (update_call call = 0; call < UPDATE_CALLS; call++) {
        device->shards[2].local = both->host.shards[2].local;
        device->shards[2].residual = both->host.shards[2].residual;
        EXPECT_STATUS(call_updater(device, call, update), bad, "of tensor \"c\" is host memory");
        device->shards[2] = good;

        cudaGraph_t graph;
        EXPECT_CUDA(cudaStreamBeginCapture(own_stream, cudaStreamCaptureModeGlobal));
        EXPECT_STATUS(call_updater(device, call, update), bad, "capturing a CUDA graph");
        EXPECT(!strstr(pulse_last_error(), "rank"));
        EXPECT_CUDA(cudaStreamEndCapture(own_stream, &graph));
        EXPECT_CUDA(cudaGraphDestroy(graph));
    }
    cut_trainer foreign = *device;
    foreign.buffers.grad = both->host.buffers.grad;
    EXPECT_STATUS(call_updater(&foreign, CALL_REBASE, update), bad,
                  "the new theta of tensor \"a\"");
    EXPECT_STATUS(call_updater(&foreign, CALL_ADD_RESIDUAL, update), bad, "the departed theta of");
    EXPECT_STATUS(call_updater(device, CALL_APPLY, (pulse_update){update.data, update.size - 1}),
                  PULSE_ERROR_CORRUPT, "checksum");
    EXPECT(twins_match(both));
    EXPECT_OK(pulse_select(device->updater, NULL, 0, NULL, &(pulse_selection){0}));
    EXPECT_OK(pulse_apply(device->updater, device->shards, CUT_SHARDS, NULL, 0));
    EXPECT(twins_match(both));
}

static double unsent(const trainer *t, size_t i) {
    return (double)t->theta[i] - t->local[i] + t->residual[i];
}

/* Spoils an element of shard "c". Only a bad theta or residual may leave others selected. */
static void refuse_value(twins *both, update_call call, float *array, float value,
                         const char *words) {
    trainer *host = &both->host.buffers;
    const size_t spoilt = both->host.counts[0] + 131000;
    const float good = array[spoilt];
    array[spoilt] = value;
    send_twin(both);
    EXPECT_STATUS(call_updater(&both->device, call, (pulse_update){0}), PULSE_ERROR_RANGE, words);
    if (array != host->theta && array != host->residual) {
        EXPECT(twins_match(both));
    } else {
        double *before = allocate(COUNT, sizeof *before);
        for (size_t i = 0; i < COUNT; i++)
            before[i] = unsent(host, i);
        fetch_twin(both);
        size_t lost = 0;
        for (size_t i = 0; i < COUNT; i++)
            lost += i != spoilt && !(fabs(unsent(host, i) - before[i]) <=
                                     0x1p-23 * fabsf(host->theta[i]) + 0x1p-40);
        EXPECT(lost == 0 && array[spoilt] == value);
        free(before);
    }
    array[spoilt] = good;
    send_twin(both);
}

static bool mistakes_are_named(void) {
    take_gpu(0);
    for (int offloads = 0; offloads < 2; offloads++) {
        twins *both = make_twins(COUNT, offloads, NULL);
        const trainer *host = &both->host.buffers;
        shrink_windows(both->device.updater);
        refuse_buffers(both);
        refuse_value(both, CALL_SELECT, host->local, NAN, "\"c\": local[131000] is NaN");
        refuse_value(both, CALL_SELECT, host->theta, -INFINITY, "\"c\": theta[131000] is infinite");
        refuse_value(both, CALL_SELECT, host->residual, 0x1p100F, "residual[131000] is too large");
        refuse_value(both, CALL_ADD_RESIDUAL, host->out, NAN, "work, residual[131000] is NaN");
        EXPECT_OK(call_updater(&both->host, CALL_SELECT, (pulse_update){0}));
        EXPECT_OK(call_updater(&both->device, CALL_SELECT, (pulse_update){0}));
        EXPECT(twins_match(both));
        free_twins(both);
    }
    leave_gpu();
    return true;
}

typedef struct ration {
    bool is_spent;
    size_t held;
} ration;

static void *allocate_rationed(void *context, size_t size, int device, cudaStream_t stream) {
    (void)device;
    (void)stream;
    ration *self = context;
    self->held += self->is_spent ? 0 : size;
    return self->is_spent ? NULL : on_gpu.allocate(size);
}

static void release_rationed(void *context, void *memory, size_t size, int device) {
    (void)device;
    ((ration *)context)->held -= size;
    on_gpu.release(memory);
}

static bool memory_runs_out(void) {
    ration memory = {0};
    pulse_cuda_allocator allocator = {sizeof allocator, &memory, allocate_rationed};
    pulse_updater *none;
    take_gpu(0);
    EXPECT_STATUS(pulse_cuda_updater_create(1, &allocator, own_stream, &none), PULSE_ERROR_ARGUMENT,
                  "release is NULL");
    EXPECT_STATUS(pulse_cuda_updater_create(-1, NULL, own_stream, &none), PULSE_ERROR_ARGUMENT,
                  "threads");
    EXPECT_STATUS(pulse_cuda_updater_create(1, NULL, own_stream, NULL), PULSE_ERROR_ARGUMENT,
                  "updater is NULL");
    allocator.release = release_rationed;
    for (update_call call = 0; call < UPDATE_CALLS; call++) {
        twins *both = make_twins(5000, false, &allocator);
        const pulse_update update = host_update(both);
        memory.is_spent = true;
        EXPECT_STATUS(call_updater(&both->device, call, update), PULSE_ERROR_MEMORY,
                      "out of device memory");
        EXPECT(twins_match(both));
        memory.is_spent = false;
        EXPECT_OK(call_updater(&both->device, call, update));
        EXPECT_OK(call_updater(&both->host, call, update));
        EXPECT(twins_match(both) && memory.held > 0);
        free_twins(both);
    }
    leave_gpu();
    return memory.held == 0;
}

const test_case update_cases[] = {
    {"exact, in an updater", on_the_device},
    {"exact, in an updater with pinned buffers", with_pinned_buffers},
    {"exact, in an updater beside a host's", beside_a_host},
    {"large: an updater", in_many_windows},
    {"errors: an updater names mistakes, and loses nothing", mistakes_are_named},
    {"errors: an updater's device memory runs out", memory_runs_out},
    {0}};
