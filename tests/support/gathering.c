#include "support/gathering.h"

#include <stdlib.h>
#include <string.h>

#include "support/data.h"

uint8_t *bytes_of_rank(int rank, uint64_t seed, size_t most, size_t *size) {
    rng random = {1000 * seed + (uint64_t)rank};
    uint64_t turn = (seed + (uint64_t)rank) % 4;
    *size = turn == 0 ? most : turn == 3 ? 0 : random_below(&random, most + 1);
    uint8_t *bytes = allocate(*size + sizeof(uint32_t), 1);
    for (size_t i = 0; i < *size; i += sizeof(uint32_t))
        memcpy(bytes + i, &(uint32_t){(uint32_t)random_bits(&random)}, sizeof(uint32_t));
    return bytes;
}

bool has_gathered(const pulse_comm *comm, uint64_t seed, size_t most) {
    bool same = true;
    for (int rank = 0; rank < pulse_comm_size(comm); rank++) {
        size_t size;
        size_t got_size;
        uint8_t *bytes = bytes_of_rank(rank, seed, most, &size);
        const void *got = pulse_comm_gathered(comm, rank, &got_size);
        same &= got && got_size == size && memcmp(got, bytes, size) == 0;
        free(bytes);
    }
    return same;
}

pulse_status gather_and_check(pulse_comm *comm, uint64_t seed, size_t most) {
    size_t size;
    uint8_t *bytes = bytes_of_rank(pulse_comm_rank(comm), seed, most, &size);
    pulse_round *round = NULL;
    pulse_status status = pulse_allgather_begin(bytes, size, comm, &round);
    status = status == PULSE_OK ? pulse_round_commit(round) : status;
    free(bytes);
    EXPECT(status == PULSE_OK ? has_gathered(comm, seed, most)
                              : !pulse_comm_gathered(comm, 0, NULL));
    return status;
}
