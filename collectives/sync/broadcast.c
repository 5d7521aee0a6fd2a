/* pulse_sync_broadcast: sends a patch, and an anchor if needed, over a communicator's channel.
 *
 * Each of the two is a collective call of its own. The root sends every receiver one share of the
 * bytes, straight after its call header, and the receivers forward their shares to each other as
 * they come. A rank that the patch does not fit raises the flag of its vote, to ask for the anchor.
 */
#include <stdlib.h>

#include "base/interrupt.h"
#include "base/range.h"
#include "base/sized_struct.h"
#include "comm/agreement.h"
#include "sync/apply.h"
#include "sync/chain.h"
#include "sync/patch_write.h"

enum {
    MESSAGE_BYTES = 120 << 10 /* small enough that forwarding starts soon */
};

/* One rank's part in sending a patch. */
typedef struct party {
    bool receives;
    pl_range share;  /* the bytes that the root sends to it */
    size_t sent;     /* to it, by this rank */
    size_t received; /* of its share, by this rank */
} party;

typedef struct broadcast {
    pulse_sync *sync;
    pulse_comm *comm;
    pl_channel *channel;
    int rank;
    int ranks;
    int root;
    pl_checkpoint weights;
    /* The patch that was received, or on the root the anchor that it made. */
    pulse_patch *own_patch;
    pl_application application;
    uint64_t step;
    pl_error error; /* a local error, to be reported to all ranks */

    /* The rest belongs to one of the two calls. */
    bool is_anchor;
    bool has_agreed;
    party *parties; /* for each rank */
    uint8_t *bytes; /* of the patch, on the root and the receivers */
    size_t size;
} broadcast;

static bool is_root(const broadcast *self) {
    return self->rank == self->root;
}

static void report_own_error(broadcast *self) {
    if (self->error.status != PULSE_OK)
        pl_fail(&self->channel->error, self->error.status, "rank %d: %s", self->rank,
                self->error.text);
}

static void divide_patch(broadcast *self, size_t size) {
    size_t receivers = 0;
    for (int rank = 0; rank < self->ranks; rank++)
        receivers += self->parties[rank].receives;
    size_t index = 0;
    for (party *each = self->parties; each < self->parties + self->ranks; each++) {
        *each = (party){each->receives};
        if (each->receives && index < receivers)
            each->share = pl_even_part(size, receivers, index++);
    }
    self->size = size;
}

/* Gives the bytes that this rank has for a peer and has not queued yet. */
static pl_range unsent_to(const broadcast *self, int peer) {
    const party *to = &self->parties[peer];
    const party *own = &self->parties[self->rank];
    if (peer == self->rank || !to->receives)
        return (pl_range){0};
    pl_range have = is_root(self) ? to->share : (pl_range){own->share.first, own->received};
    return (pl_range){have.first + to->sent, have.count - to->sent};
}

/* Queues a message for each peer that there are bytes for. Returns whether there was any. */
static bool send_some(broadcast *self) {
    bool sent = false;
    for (int peer = 0; peer < self->ranks; peer++) {
        pl_range unsent = unsent_to(self, peer);
        if (unsent.count == 0 || (!sent && !pl_channel_may_send(self->channel)))
            continue;
        size_t size = PL_MIN(unsent.count, MESSAGE_BYTES);
        pl_message *message = pl_new_message(&self->channel->box, peer, 0, size);
        if (!message)
            return true;
        memcpy(message->data, self->bytes + unsent.first, size);
        pl_queue_outgoing(&self->channel->box, message);
        self->parties[peer].sent += size;
        sent = true;
    }
    return sent;
}

/* Reads the messages that have arrived. Returns whether there was any. */
static bool receive_some(broadcast *self) {
    pl_mailbox *box = &self->channel->box;
    bool received = false;
    for (int peer = 0; peer < self->ranks; peer++) {
        party *owner = &self->parties[peer == self->root ? self->rank : peer];
        for (const pl_message *message; (message = pl_peek(box, peer, 0)); received = true) {
            if (!self->parties[self->rank].receives ||
                message->size > owner->share.count - owner->received)
                return !pl_fail(&self->error, PULSE_ERROR_CORRUPT,
                                "a message from rank %d has the wrong size", peer);
            memcpy(self->bytes + owner->share.first + owner->received, message->data,
                   message->size);
            owner->received += message->size;
            pl_consume(box, peer, 0);
        }
    }
    return received;
}

static bool has_done_its_part(const broadcast *self) {
    for (int rank = 0; rank < self->ranks; rank++) {
        const party *each = &self->parties[rank];
        if (unsent_to(self, rank).count > 0 ||
            (self->parties[self->rank].receives && each->received < each->share.count))
            return false;
    }
    /* Checking a patch takes long, and the transport does not advance meanwhile. */
    return is_root(self) || !pl_channel_has_unsent(self->channel);
}

static void agree(broadcast *self) {
    self->has_agreed = pl_compare_headers(self->comm);
    if (!self->has_agreed || is_root(self))
        return;
    divide_patch(self, self->comm->headers[self->root].patch_size);
    if (self->parties[self->rank].receives && self->size > 0 && !(self->bytes = malloc(self->size)))
        pl_no_memory(&self->error);
}

/* Prepares to apply the received patch, if there is one and it fits. Returns true if this rank
 * needs an anchor instead. */
static bool prepare_or_need_anchor(broadcast *self) {
    pl_error cause = {0};
    if (self->own_patch &&
        pl_prepare(self->sync, self->own_patch, &self->weights, &self->application, &cause))
        return false;
    pl_discard(&self->application);
    pulse_patch_destroy(self->own_patch);
    self->own_patch = NULL;
    if (cause.status != PULSE_OK && cause.status != PULSE_ERROR_REPEATED &&
        cause.status != PULSE_ERROR_WRONG_BASE && cause.status != PULSE_ERROR_MISMATCH)
        return pl_fail(&self->error, cause.status, "%s", cause.text);
    return pl_take_digests(self->sync, &self->weights, &self->error) &&
           pl_weights_digest(&self->weights) != self->comm->headers[self->root].digest;
}

/* Checks what this rank has received against its weights. Returns true if it needs an anchor. */
static bool prepare(broadcast *self) {
    if (!self->parties[self->rank].receives)
        return false;
    if (self->bytes) {
        const pl_store store = {.data = self->bytes, .capacity = self->size, .size = self->size};
        self->bytes = NULL;
        if (!(self->own_patch = pl_patch_from(store, &self->error)) ||
            !pl_check_shapes(&self->own_patch->result, &self->weights, &self->error))
            return false;
        self->step = self->own_patch->header.step;
    }
    if (!self->is_anchor)
        return prepare_or_need_anchor(self);
    if (self->own_patch)
        pl_prepare(self->sync, self->own_patch, &self->weights, &self->application, &self->error);
    else
        pl_fail(&self->error, PULSE_ERROR_CORRUPT, "the root sent no anchor");
    return false;
}

static bool take_step(broadcast *self) {
    if (!self->has_agreed && pl_channel_has_openings(self->channel)) {
        agree(self);
        return true;
    }
    if (!self->has_agreed)
        return is_root(self) && send_some(self);
    if (receive_some(self) || send_some(self))
        return true;
    if (!has_done_its_part(self))
        return false;
    pl_channel_vote_yes(self->channel, prepare(self));
    return true;
}

static bool step(void *context) {
    bool worked = take_step(context);
    report_own_error(context);
    return worked;
}

/* Collective. Sends the root's patch, if it has one, to the parties that receive. Returns false if
 * all ranks have stopped with an error. */
static bool distribute(broadcast *self, const pulse_patch *patch, uint64_t digest) {
    size_t size = patch ? patch->header.size : 0;
    self->comm->headers[self->rank] = (pl_call_header){.patch_size = size,
                                                       .digest = digest,
                                                       .collective = PL_BROADCAST,
                                                       .root = (uint32_t)self->root};
    self->has_agreed = false;
    self->bytes = patch ? patch->store.data : NULL;
    if (is_root(self) && self->parties)
        divide_patch(self, size);
    report_own_error(self);
    pl_open_with_header(self->comm);
    pl_progress progress = pl_channel_finish(self->channel, step, self);
    if (!is_root(self))
        free(self->bytes);
    return progress == PL_ARRIVED;
}

static uint64_t digest_of_root(broadcast *self, const pulse_patch *patch) {
    if (!is_root(self) || self->error.status != PULSE_OK ||
        !pl_take_digests(self->sync, &self->weights, &self->error))
        return 0;
    uint64_t digest = pl_weights_digest(&self->weights);
    if (patch && patch->header.digest != digest)
        pl_fail(&self->error, PULSE_ERROR_MISMATCH,
                "the root's weights are not its patch's result");
    return digest;
}

/* Returns true once every rank is ready to commit. Otherwise all ranks have stopped with an
 * error. */
static bool run_protocol(broadcast *self, const pulse_patch *patch, pulse_sync_report *report) {
    self->step = patch ? patch->header.step : PULSE_ANY_STEP;
    for (int rank = 0; self->parties && rank < self->ranks; rank++)
        self->parties[rank].receives = rank != self->root;
    if (!distribute(self, patch, digest_of_root(self, patch)) || !self->parties)
        return false;
    report->step = self->step;
    if (patch)
        pl_count_entry(report, &patch->header);

    for (int rank = 0; rank < self->ranks; rank++) {
        self->parties[rank].receives = pl_channel_flag(self->channel, rank);
        self->is_anchor |= self->parties[rank].receives;
    }
    if (!self->is_anchor)
        return true;
    if (!is_root(self))
        return distribute(self, NULL, 0);
    self->own_patch = pl_make_patch(self->sync, NULL, &self->weights,
                                    (pl_header){.step = report->step}, &self->error);
    if (self->own_patch)
        pl_count_entry(report, &self->own_patch->header);
    return distribute(self, self->own_patch, 0);
}

static void accept_call(broadcast *self, const pulse_tensor *tensors, size_t count,
                        pulse_sync_report *report) {
    pl_error *error = &self->error;
    self->parties = calloc((size_t)self->ranks, sizeof *self->parties);
    if (!self->parties)
        pl_no_memory(error);
    if (self->root < 0 || self->root >= self->ranks)
        pl_fail(error, PULSE_ERROR_ARGUMENT, "root is %d, and there are %d ranks", self->root,
                self->ranks);
    if (report && PL_CHECK_SIZE(report, PULSE_SYNC_REPORT_INIT, error))
        *report = (pulse_sync_report)PULSE_SYNC_REPORT_INIT;
    if (pl_accept_tensors(self->sync, tensors, count, "tensors", &self->weights, error) &&
        self->rank != self->root)
        pl_check_writable(&self->weights, error);
}

pulse_status pulse_sync_broadcast(pulse_sync *sync, const pulse_patch *patch,
                                  const pulse_tensor *tensors, size_t count, int root,
                                  pulse_comm *comm, pulse_sync_report *report) {
    pulse_status status = pl_check_usable(comm);
    if (status != PULSE_OK)
        return status;
    broadcast self = {.sync = sync,
                      .comm = comm,
                      .channel = &comm->channel,
                      .rank = pulse_comm_rank(comm),
                      .ranks = pulse_comm_size(comm),
                      .root = root};
    pulse_sync_report done = PULSE_SYNC_REPORT_INIT;
    comm->round_state = PL_IDLE;
    comm->channel.error = (pl_error){0};
    accept_call(&self, tensors, count, report);
    if (!run_protocol(&self, self.rank == root ? patch : NULL, &done)) {
        status = pl_report(&comm->channel.error);
    } else if (sync && self.application.patch) {
        /* Interrupts are held off, since one would leave the weights half written. */
        pl_interrupt_source source = pl_swap_interrupt_source((pl_interrupt_source){0});
        pl_commit(sync, &self.application, &self.error);
        pl_swap_interrupt_source(source);
        pl_count_entry(&done, &self.own_patch->header);
        status = pl_report(&self.error);
    }
    if (status == PULSE_OK && report)
        *report = done;
    pl_discard(&self.application);
    pulse_patch_destroy(self.own_patch);
    pl_checkpoint_free(&self.weights);
    free(self.parties);
    return status;
}
