/* Digests, copies and settling on the emulated GPU. The shared library hides those calls, so this
 * program links the static one. */
#include <stdlib.h>

#include "support/upkeep_trial.h"
#include "update/upkeep.h"
#include "updaters.h"

static void run_trials(const trial_place *place) {
    pulse_updater *updater;
    if (!EXPECT_OK(pulse_cuda_updater_create(1, NULL, own_stream, &updater)))
        return;
    for (uint64_t seed = 0; seed < 24; seed++)
        run_upkeep_trial(updater, place, seed, 3000);
    shrink_windows(updater);
    for (uint64_t seed = 0; seed < 3; seed++)
        run_upkeep_trial(updater, place, seed, 300000);
    pulse_updater_destroy(updater);
}

/* It is an updater's first call, and takes more than one stage. */
static void copy_much(void) {
    enum {
        COUNT = (1 << 21) + 3
    };
    float *sent = allocate(COUNT, sizeof(float));
    float *back = allocate(COUNT, sizeof(float));
    float *device = on_gpu.allocate(COUNT * sizeof(float));
    for (size_t i = 0; i < COUNT; i++)
        sent[i] = (float)i;
    pulse_updater *updater;
    pl_error error = {0};
    EXPECT_OK(pulse_cuda_updater_create(1, NULL, own_stream, &updater));
    EXPECT(pl_copy_floats(updater, device, sent, COUNT, &error) &&
           pl_copy_floats(updater, back, device, COUNT, &error));
    EXPECT(memcmp((void *)sent, (void *)back, COUNT * sizeof(float)) == 0);
    EXPECT(!pl_copy_floats(updater, device + 1, sent, COUNT, &error) &&
           error.status == PULSE_ERROR_ARGUMENT);
    pulse_updater_destroy(updater);
    on_gpu.release(device);
    free(sent);
    free(back);
}

int main(void) {
    take_gpu(0);
    run_trials(&on_gpu);
    run_trials(&(trial_place){sizeof(float), allocate_anywhere, release_anywhere, on_gpu.copy});
    copy_much();
    leave_gpu();
    return failed_expectations() > 0;
}
