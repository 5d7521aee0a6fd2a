/* What the GPU's tests share. They are a plain program, which runs on the emulator or on hardware.
 */
#ifndef FIXTURE_H
#define FIXTURE_H

#include "pulseloco_cuda.h"
#include "support/team.h"
#include "support/trainer.h"
#include "support/trial.h"
#include "support/weights.h"

#define EXPECT_CUDA(call) EXPECT((call) == cudaSuccess)

typedef struct test_case {
    const char *name;
    bool (*run)(void);
} test_case;

/* Lists of test cases, each ended by a NULL name. The last list is empty on hardware. */
extern const test_case conformance_cases[];
extern const test_case large_cases[];
extern const test_case error_cases[];
extern const test_case patch_cases[];
extern const test_case update_cases[];
extern const test_case emulator_cases[];

/* Elements in the largest cases. */
size_t large_count(void);
bool large_patches_are_the_same(void);

/* The calling thread's rank takes a GPU, and a stream that its copies and calls go into. */
extern _Thread_local cudaStream_t own_stream;
void take_gpu(int rank);
void leave_gpu(void);

/* Copies to the device are left in the stream, so a round must wait for them. */
extern const trial_place on_gpu;

typedef struct nccl_rank {
    int rank;
    int ranks;
    ncclComm_t nccl;
    pulse_comm *comm;
} nccl_rank;

/* A process for each rank, so that they may share a GPU. Returns whether all passed. */
bool run_on_nccl(int ranks, void (*body)(nccl_rank *self));
/* Without NCCL, so that it works whatever has failed. */
void nccl_rank_barrier(void);

/* A trainer's buffers on the device. `saved` is not used. */
trainer send_trainer(const trainer *host);
void drop_trainer(trainer *device);
bool matches_host(const trainer *device, const trainer *host);
pulse_status step_on_gpu(trainer *device, pulse_comm *comm);
pulse_status begin_on_gpu(trainer *device, pulse_comm *comm, pulse_round **round);

/* The same for named tensors. */
weights send_weights(const weights *host);
void drop_weights(weights *device);
bool holds_weights(const weights *device, const weights *host);

/* Local. Sets these two settings, the defaults otherwise, and a timeout that ends a hung test. */
void configure(pulse_comm *comm, pulse_codec codec, pulse_algorithm algorithm);
/* Collective. */
void expect_gpu_round_works(pulse_comm *comm);

#endif
