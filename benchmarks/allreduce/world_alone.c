#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "world.h"

const bool world_has_mpi = false;

void world_start(int *argc, char ***argv) {
    (void)argc;
    (void)argv;
}

void world_end(void) {
}

int world_rank(void) {
    return 0;
}

int world_size(void) {
    return 1;
}

int world_rank_on_host(void) {
    return 0;
}

void world_abort(const char *reason) {
    fprintf(stderr, "pulseloco-bench: %s\n", reason);
    exit(1);
}

pulse_status world_connect(const pulse_config *config, pulse_comm **comm) {
    pulse_transport transport = PULSE_TRANSPORT_INIT;
    transport.ranks = 1;
    return pulse_comm_from_transport(&transport, config, comm);
}

double over_ranks(double value, world_op op) {
    (void)op;
    return value;
}

void world_barrier(void) {
}

void world_broadcast(void *bytes, size_t size) {
    (void)bytes;
    (void)size;
}

void world_sum(const float *values, float *sums, size_t count) {
    memmove(sums, values, count * sizeof *sums);
}

void world_sum_in_order(float *values, size_t count) {
    (void)values;
    (void)count;
}
