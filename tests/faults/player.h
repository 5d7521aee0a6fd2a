/* One rank's part in a few turns of rounds, broadcasts or all-gathers of bytes, all drawn from a
 * seed. */
#ifndef PLAYER_H
#define PLAYER_H

#include "support/trainer.h"
#include "support/weights.h"

typedef enum game_kind {
    GAME_ALLGATHER,
    GAME_SPLIT,
    GAME_BROADCAST,
    GAME_BYTES,
    GAME_KINDS
} game_kind;

typedef struct game {
    game_kind kind;
    uint64_t seed;
    int ranks;
    size_t count;
} game;

typedef struct player {
    const game *rules;
    int rank;
    uint64_t turn;
    trainer trainer;
    pulse_sync *sync;
    weights roots; /* the root's weights, which every rank works out */
    weights own;
    pulse_patch *patch;
    uint8_t *bytes;
    size_t size;
    uint64_t gathered; /* a hash of all that it has gathered */
} player;

pulse_config config_for(const game *rules);

player make_player(const game *rules, int rank);
void free_player(player *self);

/* Local. Trains, for the next turn. */
void prepare_turn(player *self);
/* Collective. It may be tried again after a failure. */
pulse_status take_turn(player *self, pulse_comm *comm);

/* Of all that a turn may write. */
uint64_t state_of(const player *self);

#endif
