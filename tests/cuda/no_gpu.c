/* The real libraries, with every GPU hidden. */
#include <stdlib.h>

#include "fixture.h"

static void call_without_gpu(member *self) {
    trainer t = make_trainer(self->rank, 1000, DATA_TRAINING);
    EXPECT_STATUS(self->rank == 1 ? step_on_gpu(&t, self->comm) : trainer_step(&t, self->comm),
                  PULSE_ERROR_DEVICE, "rank 1: there is no usable GPU");
    EXPECT(is_unchanged(&t));
    expect_next_round_works(self->comm);
    free_trainer(&t);
}

int main(void) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    pulse_comm *comm;
    EXPECT_STATUS(pulse_cuda_check(), PULSE_ERROR_DEVICE, "there is no usable GPU");
    EXPECT_STATUS(pulse_comm_from_nccl(NULL, NULL, &comm), PULSE_ERROR_DEVICE, "no usable GPU");
    pulse_updater *updater;
    EXPECT_STATUS(pulse_cuda_updater_create(1, NULL, NULL, &updater), PULSE_ERROR_DEVICE,
                  "no usable GPU");
    run_team((team){.ranks = 2, .body = call_without_gpu});
    return failed_expectations() > 0;
}
