/* All that a peer sends, from the handshake to the end of a round, a broadcast or an all-gather.
 *
 * The first byte picks the call and the kind of transport. Records follow, each with a header, the
 * size of a body in two bytes, and the body. They reach the library as frames or as batches, under
 * good checksums. */
#include <xxhash.h>

#include "comm/comm.h"
#include "fuzz/target.h"
#include "support/team.h"
#include "support/trainer.h"
#include "support/weights.h"

enum {
    IS_STREAM = 1,
    IS_SPLIT = 2,
    IS_LOSSLESS = 4,
    IS_FAST = 8,
    IS_BROADCAST = 16,
    FAILS = 32, /* in a seed, the peer fails */
    IS_ALLGATHER = 64,
    HEADER = offsetof(pl_frame_header, check),
    HEADERS = 2 * sizeof(pl_frame_header),
    FRAMING = HEADERS + 8,
    COUNT = 1500
};

_Static_assert(sizeof(pl_frame_header) == sizeof(pl_batch_header), "a record serves for both");

typedef struct script {
    pl_span rest;
    uint64_t serial;
    uint8_t frame[FRAMING + UINT16_MAX];
    pl_span unread; /* of `frame` */
} script;

static uint64_t signed_by_peer(const script *self, const void *data, size_t size) {
    const uint64_t words[] = {XXH3_64bits(data, size), self->serial, 1};
    return XXH3_64bits(words, sizeof words);
}

/* Reads the next record into self->frame. Its body is cut or padded to `size`, unless that is
 * SIZE_MAX. */
static bool next_record(script *self, size_t size) {
    uint16_t given;
    pl_span body;
    if (!pl_take_into(&self->rest, self->frame, HEADER) ||
        !pl_take_into(&self->rest, &given, sizeof given) || !pl_take(&self->rest, given, &body))
        return false;
    /* Peers are trusted not to ask for gigabytes, nor for slices, which this does not cut. */
    self->frame[2] = self->frame[3] = 0;
    if (size != SIZE_MAX) {
        memset(self->frame + offsetof(pl_batch_header, next_most) + 2, 0, 2);
        memset(self->frame + offsetof(pl_batch_header, slice_kib), 0xFF, 2);
    }
    size = size == SIZE_MAX ? given : size;
    uint8_t *copy = memset(self->frame + FRAMING, 0, size);
    memcpy(copy, body.data, PL_MIN(size, body.size));
    if (size == sizeof(pl_call_header))
        memset(copy + offsetof(pl_call_header, patch_size) + 3, 0, 5);

    pl_store32(self->frame + HEADER, (uint32_t)signed_by_peer(self, self->frame, HEADER));
    memcpy(self->frame + HEADERS / 2, self->frame, HEADERS / 2);
    pl_store64(self->frame + HEADERS, signed_by_peer(self, copy, size));
    self->unread = (pl_span){self->frame, size ? FRAMING + size : HEADERS};
    self->serial++;
    return true;
}

static pulse_status exchange(void *context, const pulse_exchange *x) {
    script *self = context;
    size_t size = x->recv_sizes[1];
    if (size < HEADERS || !next_record(self, size > HEADERS ? size - FRAMING : 0))
        return PULSE_ERROR_TRANSPORT;
    memcpy((uint8_t *)x->recv + x->recv_offsets[1], self->frame, size);
    return PULSE_OK;
}

static pulse_status discard(void *context, int peer, const void *data, size_t size, size_t *taken) {
    (void)context;
    (void)peer;
    (void)data;
    *taken = size;
    return PULSE_OK;
}

static pulse_status recite(void *context, int peer, void *data, size_t capacity, size_t *received) {
    (void)peer;
    script *self = context;
    if (self->unread.size == 0 && !next_record(self, SIZE_MAX))
        return PULSE_ERROR_TRANSPORT;
    *received = PL_MIN(capacity, self->unread.size);
    pl_take_into(&self->unread, data, *received);
    return PULSE_OK;
}

static pulse_status make_round(uint8_t choice, pulse_comm *comm) {
    trainer t = make_trainer(pulse_comm_rank(comm), COUNT, DATA_HALF);
    bool gated = !(choice & IS_LOSSLESS);
    pulse_status status = pulse_allreduce(t.grad, t.out, gated ? t.theta : NULL,
                                          gated ? t.residual : NULL, t.count, PULSE_SUM, comm);
    REQUIRE(status == PULSE_OK || is_unchanged(&t));
    free_trainer(&t);
    return status;
}

static pulse_status make_broadcast(uint8_t choice, pulse_comm *comm) {
    pulse_sync *sync;
    REQUIRE(pulse_sync_create(1, &sync) == PULSE_OK);
    weights base = model_weights((size_t[]){COUNT, 0});
    weights next = copy_weights(&base);
    train_weights(&next, 1, 0.1);
    bool is_root = pulse_comm_rank(comm) == 1;
    pulse_patch *patch = is_root && choice & IS_FAST ? diff_weights(sync, &base, &next) : NULL;
    weights own = copy_weights(is_root ? &next : &base);
    pulse_status status = pulse_sync_broadcast(sync, patch, own.tensors, own.count, 1, comm, NULL);
    REQUIRE(is_root || status == PULSE_OK || same_weights(&own, &base));
    pulse_patch_destroy(patch);
    pulse_sync_destroy(sync);
    free_weights(&base);
    free_weights(&next);
    free_weights(&own);
    return status;
}

static pulse_status make_allgather(pulse_comm *comm) {
    static const uint8_t own[COUNT] = {1, 2, 3};
    pulse_round *round;
    REQUIRE(pulse_allgather_begin(own, sizeof own, comm, &round) == PULSE_OK);
    pulse_status status = pulse_round_commit(round);
    size_t size;
    const void *copy = pulse_comm_gathered(comm, 0, &size);
    REQUIRE(status == PULSE_OK ? size == sizeof own && memcmp(copy, own, size) == 0 : !copy);
    return status;
}

static pulse_status make_call(uint8_t choice, const pulse_transport *transport) {
    pulse_config config = PULSE_CONFIG_INIT;
    config.threads = 1;
    config.timeout_ms = 2000;
    config.codec = choice & IS_FAST ? PULSE_CODEC_FAST : PULSE_CODEC_SMALL;
    config.algorithm = choice & IS_SPLIT ? PULSE_ALGORITHM_SPLIT : PULSE_ALGORITHM_ALLGATHER;
    pulse_comm *comm;
    pulse_status status = pulse_comm_from_transport(transport, &config, &comm);
    if (status == PULSE_OK && transport->rank == 1 && choice & FAILS)
        status = pulse_allreduce(NULL, NULL, NULL, NULL, 1, PULSE_SUM, comm);
    else if (status == PULSE_OK && choice & IS_ALLGATHER)
        status = make_allgather(comm);
    else if (status == PULSE_OK)
        status = (choice & IS_BROADCAST ? make_broadcast : make_round)(choice, comm);
    pulse_comm_destroy(comm);
    return status;
}

static pulse_status play(const uint8_t *data, size_t size) {
    static script peer;
    peer.rest = (pl_span){data + 1, size - 1};
    peer.serial = peer.unread.size = 0;
    pulse_transport transport = {sizeof transport, &peer, 0, 2};
    transport.start = data[0] & IS_STREAM ? NULL : exchange;
    transport.send = data[0] & IS_STREAM ? discard : NULL;
    transport.receive = data[0] & IS_STREAM ? recite : NULL;
    return make_call(data[0], &transport);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size > 0)
        play(data, size);
    return 0;
}

typedef struct recording {
    size_t size;
    uint8_t bytes[16384];
} recording;

static bool record(void *context, transit *passing) {
    recording *tape = context;
    if (passing->from == 1) {
        uint16_t size = (uint16_t)(PL_MAX(passing->size, FRAMING) - FRAMING);
        REQUIRE(tape->size + HEADER + sizeof size + size <= sizeof tape->bytes);
        uint8_t *end = mempcpy(tape->bytes + tape->size, passing->data, HEADER);
        end = mempcpy(end, &size, sizeof size);
        end = mempcpy(end, passing->data + passing->size - size, size);
        tape->size = (size_t)(end - tape->bytes);
    }
    return true;
}

static void rehearse(member *self) {
    uint8_t choice = ((recording *)self->context)->bytes[0];
    pulse_transport transport = *self->transport;
    transport.start = choice & IS_STREAM ? NULL : transport.start;
    make_call(choice, &transport);
}

void make_seeds(void (*take)(const void *data, size_t size)) {
    for (unsigned choice = 0; choice < IS_ALLGATHER + 2; choice++) {
        if (choice == FAILS + 2)
            choice = IS_ALLGATHER;
        recording tape = {1, {(uint8_t)choice}};
        REQUIRE(run_team((team){.ranks = 2,
                                .body = rehearse,
                                .context = &tape,
                                .no_comm = true,
                                .transport = choice & IS_STREAM ? STREAMS : BLOCKING_EXCHANGES,
                                .tamper = record}));
        REQUIRE(play(tape.bytes, tape.size) == (choice & FAILS ? PULSE_ERROR_ARGUMENT : PULSE_OK));
        take(tape.bytes, tape.size);
    }
}
