#include "support/team.h"

#include <stdlib.h>
#include <unistd.h>

#include "allreduce/state.h"

typedef struct seat {
    const team *plan;
    network *net;
    pthread_barrier_t *barrier;
    pthread_t thread;
    int rank;
    bool ended_well; /* with a communicator that has had no fatal error */
} seat;

void use_small_windows(pulse_comm *comm) {
    pl_pipeline *pipeline = &comm->allreduce->pipeline;
    pipeline->limits = (pl_limits){.chunk_words = 5,
                                   .min_window_chunks = 2,
                                   .device_window_chunks = 3,
                                   .max_window_chunks = 24,
                                   .windows = 12,
                                   .exchange_words = 400};
    comm->channel.link.forced_slice_kib = 1;
    comm->channel.forced_budget_shift = PL_MOST_BUDGET_SHIFT - 3;
    pipeline->forced_effort = pulse_comm_rank(comm) % 2 ? 1.3 : 0.7;
}

static void *run_member(void *argument) {
    seat *own = argument;
    const team *plan = own->plan;
    pulse_transport transport = transport_of(own->net, own->rank);
    transport.flags = plan->any_thread ? PULSE_TRANSPORT_ANY_THREAD : 0;
    const traffic *bytes = traffic_of(own->net, own->rank);
    member self = {own->rank,    plan->ranks,      NULL,     &transport,  plan->context,
                   &bytes->sent, &bytes->received, own->net, own->barrier};

    if (!plan->no_comm &&
        !EXPECT_OK(pulse_comm_from_transport(&transport, plan->config, &self.comm)))
        return NULL;
    if (self.comm && plan->small_windows)
        use_small_windows(self.comm);
    plan->body(&self);
    own->ended_well = self.comm && !self.comm->channel.broken;
    pulse_comm_destroy(self.comm);
    return NULL;
}

bool run_team(team plan) {
    int failures = failed_expectations();
    alarm(180); /* a hang ends the test */
    network *net = make_network(plan.ranks, plan.transport, plan.tamper, plan.context);
    pthread_barrier_t barrier;
    pthread_barrier_init(&barrier, NULL, (unsigned)plan.ranks);
    seat *seats = allocate((size_t)plan.ranks, sizeof *seats);
    for (int rank = 0; rank < plan.ranks; rank++) {
        seats[rank] = (seat){.plan = &plan, .net = net, .barrier = &barrier, .rank = rank};
        if (pthread_create(&seats[rank].thread, NULL, run_member, &seats[rank]) != 0)
            abort();
    }
    bool all_ended_well = true;
    for (int rank = 0; rank < plan.ranks; rank++) {
        pthread_join(seats[rank].thread, NULL);
        all_ended_well &= seats[rank].ended_well;
    }
    bool bytes_are_left_over = free_network(net);
    EXPECT(!(bytes_are_left_over && all_ended_well));
    pthread_barrier_destroy(&barrier);
    free(seats);
    alarm(0);
    return failed_expectations() == failures;
}

bool run_on_each_transport(team plan) {
    bool passed = true;
    for (plan.transport = 0; plan.transport < TRANSPORT_KINDS; plan.transport++)
        passed &= EXPECT_THAT(run_team(plan), "on transport kind %d", plan.transport);
    return passed;
}

void team_barrier(member *self) {
    pthread_barrier_wait(self->barrier);
}
