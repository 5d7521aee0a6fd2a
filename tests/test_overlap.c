/* Overlapped outer steps in host memory. */
#include <criterion/criterion.h>

#include "support/overlap.h"
#include "support/team.h"

static pulse_status begin_on_host(const pulse_outer_step_tensor *tensors, size_t count,
                                  pulse_comm *comm, pulse_round **round) {
    return pulse_outer_step_overlap(tensors, count, 0.7F, 0.9F, comm, round);
}

static void check_on_host(member *self) {
    expect_overlap_works(self->comm, &(overlap_place){begin_on_host, memcpy, NULL}, 150001);
}

Test(overlap, keeps_progress_and_loses_nothing_in_a_failure) {
    for (int any_thread = 0; any_thread < 2; any_thread++)
        cr_assert(run_on_each_transport(
            (team){.ranks = 3, .body = check_on_host, .any_thread = any_thread}));
}
