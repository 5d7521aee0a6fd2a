#include "faults/player.h"

#include <stdlib.h>
#include <xxhash.h>

#include "support/gathering.h"

static int root_of(const game *rules) {
    return (int)(rules->seed % (uint64_t)rules->ranks);
}

static data_kind data_of(const game *rules) {
    static const data_kind kinds[] = {DATA_TRAINING, DATA_HALF, DATA_DENSE, DATA_RARE};
    return kinds[rules->seed / 2 % 4];
}

pulse_config config_for(const game *rules) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.algorithm =
        rules->kind == GAME_SPLIT ? PULSE_ALGORITHM_SPLIT : PULSE_ALGORITHM_ALLGATHER;
    config.codec = rules->seed / 3 % 3;
    config.threads = 1;
    return config;
}

player make_player(const game *rules, int rank) {
    player self = {rules, rank, .trainer = make_trainer(rank, rules->count, data_of(rules))};
    if (rules->kind == GAME_BROADCAST) {
        EXPECT_OK(pulse_sync_create(1, &self.sync));
        self.roots = model_weights((size_t[]){rules->count, 100, 0});
        self.own = copy_weights(&self.roots);
    }
    return self;
}

void free_player(player *self) {
    free_trainer(&self->trainer);
    free_weights(&self->roots);
    free_weights(&self->own);
    free(self->bytes);
    pulse_patch_destroy(self->patch);
    pulse_sync_destroy(self->sync);
}

/* In the first turn, the rank after the root is stale, and so needs an anchor. */
static void prepare_broadcast(player *self) {
    int root = root_of(self->rules);
    train_weights(&self->roots, self->turn, 0.05);
    if (self->rank == root) {
        pulse_patch_destroy(self->patch);
        self->patch = diff_weights(self->sync, &self->own, &self->roots);
        train_weights(&self->own, self->turn, 0.05);
    } else if (self->turn == 1 && self->rank == (root + 1) % self->rules->ranks) {
        ((uint8_t *)self->own.tensors->data)[0] ^= 1;
    }
}

static size_t most_bytes(const game *rules) {
    return 4 * rules->count;
}

static void prepare_bytes(player *self) {
    free(self->bytes);
    self->bytes = bytes_of_rank(self->rank, self->rules->seed + self->turn, most_bytes(self->rules),
                                &self->size);
}

/* It allocates nothing itself, since allocations may be made to fail. */
static pulse_status gather_bytes(player *self, pulse_comm *comm) {
    pulse_round *round = NULL;
    pulse_status status = pulse_allgather_begin(self->bytes, self->size, comm, &round);
    status = status == PULSE_OK ? pulse_round_commit(round) : status;
    for (int rank = 0; status == PULSE_OK && rank < self->rules->ranks; rank++) {
        size_t size;
        const void *bytes = pulse_comm_gathered(comm, rank, &size);
        self->gathered = XXH3_64bits_withSeed(bytes, size, self->gathered);
    }
    return status;
}

void prepare_turn(player *self) {
    self->turn++;
    if (self->rules->kind == GAME_BROADCAST) {
        prepare_broadcast(self);
        return;
    }
    if (self->rules->kind == GAME_BYTES) {
        prepare_bytes(self);
        return;
    }
    trainer *t = &self->trainer;
    rng random = {1000 * self->turn + (uint64_t)self->rank};
    for (size_t i = 0; i < t->count; i++) {
        t->local[i] = random_local(&random, data_of(self->rules), t->theta[i]);
        t->grad[i] = t->theta[i] - t->local[i];
    }
}

pulse_status take_turn(player *self, pulse_comm *comm) {
    if (self->rules->kind == GAME_BROADCAST) {
        pulse_status status =
            pulse_sync_broadcast(self->sync, self->patch, self->own.tensors, self->own.count,
                                 root_of(self->rules), comm, NULL);
        EXPECT(status != PULSE_OK || same_weights(&self->own, &self->roots));
        return status;
    }
    if (self->rules->kind == GAME_BYTES)
        return gather_bytes(self, comm);
    if ((self->rules->seed / 8 + self->turn) % 2)
        return trainer_allreduce(&self->trainer, comm);
    pulse_round *round = NULL;
    trainer buffers = self->trainer;
    if (self->rules->seed / 5 >> self->rank % 2 & 1)
        buffers.residual = NULL; /* a lean step, on all ranks, some or none */
    pulse_status status = trainer_begin(&buffers, comm, &round);
    return status == PULSE_OK ? pulse_round_commit(round) : status;
}

uint64_t state_of(const player *self) {
    const trainer *t = &self->trainer;
    uint64_t state = XXH3_64bits(t->theta, (size_t)(t->out + t->count - t->theta) * sizeof(float));
    for (const pulse_tensor *each = self->own.tensors; each < self->own.tensors + self->own.count;
         each++)
        state = XXH3_64bits_withSeed(each->data, tensor_bytes(each), state);
    return state ^ self->gathered;
}
