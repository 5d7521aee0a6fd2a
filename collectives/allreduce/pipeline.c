#include "allreduce/pipeline.h"

#include <stdlib.h>

#include "allreduce/traffic.h"
#include "base/clock.h"
#include "comm/agreement.h"

enum {
    STREAM_ELEMENTS = 4 << 20, /* from this size on, commit's stores to `out` bypass the cache */
    /* The dithered rule's packets are so small that its windows must be larger, or the framing of
     * their messages would count. */
    DITHERED_WINDOW_GROWTH = 4,
    /* Each window costs a GPU several launches and two waits, so a large round has few, large ones.
     */
    DEVICE_WINDOWS = 3,
    DEVICE_WINDOW_GROWTH = 4
};

static const size_t NO_WINDOW = SIZE_MAX;
/* In bytes a second. Below this, two cores model a GPU's packets faster than the link carries them.
 */
static const double HIDES_HOST_CODING = 25e6;

static int own_rank(const pl_pipeline *self) {
    return pulse_comm_rank(self->comm);
}

static int rank_count(const pl_pipeline *self) {
    return pulse_comm_size(self->comm);
}

static bool is_on_device(const pl_pipeline *self) {
    return self->comm->headers[own_rank(self)].on_device != 0;
}

static bool hides_host_coding(pl_link_speed speed) {
    return pl_bytes_per_second(speed) > 0 && pl_bytes_per_second(speed) < HIDES_HOST_CODING;
}

bool pl_pipeline_init(pl_pipeline *pipeline, pulse_comm *comm, pl_backend *backend) {
    *pipeline = (pl_pipeline){.comm = comm,
                              .limits = pl_default_limits,
                              .metadata = {calloc((size_t)pulse_comm_size(comm), sizeof(uint64_t))},
                              .backend = backend};
    return pipeline->metadata.fingerprints != NULL;
}

void pl_pipeline_destroy(pl_pipeline *pipeline) {
    pl_buffer_release(&pipeline->round.tensors.memory, &pipeline->comm->workspace);
    pl_buffer_release(&pipeline->spans, &pipeline->comm->workspace);
    free(pipeline->metadata.fingerprints);
}

/* Sets the arithmetic, and the header that the other ranks will compare with theirs. */
static void describe_round(pl_pipeline *self, const pl_call *call) {
    const pulse_config *config = &self->comm->config;
    const pl_tensors *tensors = &self->round.tensors;
    pl_rule *rule = &self->round.rule;
    bool gated = tensors->form != PL_FORM_LOSSLESS;
    *rule = (pl_rule){.form = tensors->form,
                      .mantissa_bits = gated ? config->mantissa_bits : 23,
                      .gate_scale = gated ? config->gate_scale : 1,
                      .divisor = call->op == PULSE_MEAN ? (float)rank_count(self) : 1,
                      .lr = call->lr,
                      .mu = call->mu,
                      .stream = tensors->elements >= STREAM_ELEMENTS,
                      .dither = gated ? pl_dither_code(config->dither) : 0,
                      .first_counter = pl_first_counter(own_rank(self))};
    /* A lean step sends and receives what any step does, so ranks may differ in that. */
    pl_form shared_form = call->is_step ? PL_FORM_STEP : tensors->form;
    self->comm->headers[own_rank(self)] =
        (pl_call_header){.round = self->comm->rounds_committed,
                         .elements = tensors->elements,
                         .tensors = tensors->count,
                         .boundaries = pl_hash_boundaries(self->round.kernels, tensors),
                         .gate_scale = rule->gate_scale,
                         .lr = call->lr,
                         .mu = call->mu,
                         .form = (uint8_t)shared_form,
                         .op = (uint8_t)call->op,
                         .mantissa_bits = (uint8_t)rule->mantissa_bits,
                         .codec = (uint8_t)config->codec,
                         .algorithm = (uint8_t)config->algorithm,
                         .on_device = !call->device_backend     ? 0
                                      : config->workspace_limit ? PL_ON_DEVICE_WITH_LIMIT
                                                                : PL_ON_DEVICE,
                         .dither = rule->dither};
}

void pl_pipeline_begin(pl_pipeline *pipeline, const pl_call *call, pl_backend *backend) {
    pulse_comm *comm = pipeline->comm;
    pipeline->began = pl_now();
    pipeline->has_opened = pipeline->has_agreed = pipeline->has_plan = false;
    pipeline->selected = pipeline->added_up = pipeline->collected = 0;
    pipeline->metadata.selected = pipeline->metadata.in_union = 0;
    pipeline->stats = (pulse_stats)PULSE_STATS_INIT;
    memset(pipeline->seconds, 0, sizeof pipeline->seconds);
    pipeline->backend = backend;
    pipeline->is_slow = hides_host_coding(comm->channel.agreed_speed);
    pipeline->round.kernels = comm->environment.kernels;
    pipeline->round.timeout_ms = comm->config.timeout_ms;
    comm->headers[own_rank(pipeline)] = (pl_call_header){.collective = PL_ALLREDUCE};

    pl_error *error = &comm->channel.error;
    if (error->status == PULSE_OK &&
        pl_accept_call(call, comm->config.dither != 0, &pipeline->round.tensors, &comm->workspace,
                       error) &&
        backend->accept(backend, &pipeline->round, call->stream, error))
        describe_round(pipeline, call);
}

/* Adds the momentum's fingerprint to the header, and opens the channel. This is separate from
 * pl_pipeline_begin because sampling on a device waits for the caller's stream. */
static void open_channel(pl_pipeline *self) {
    pl_call_header *header = &self->comm->headers[own_rank(self)];
    pl_error *error = &self->comm->channel.error;
    if (error->status == PULSE_OK && header->mu != 0 && rank_count(self) > 1)
        self->backend->sample_momentum(self->backend, &header->momentum, error);
    pl_open_with_header(self->comm);
    self->has_opened = true;
}

static const pl_algorithm *choose_algorithm(const pl_pipeline *self) {
    const pl_channel *channel = &self->comm->channel;
    pulse_algorithm wanted = self->comm->config.algorithm;
    if (wanted != PULSE_ALGORITHM_AUTO)
        return wanted == PULSE_ALGORITHM_SPLIT ? &pl_split : &pl_allgather;
    /* Under a small budget, all-gather's further bytes cost round trips of their own. */
    double extra_trips = channel->has_lowered_budget ? 0 : channel->uses_streams ? 0.5 : 1;
    return pl_choose_algorithm(&self->history, self->round.tensors.elements,
                               self->round.rule.dither != 0, rank_count(self),
                               channel->agreed_speed, extra_trips);
}

/* A round that stays on GPUs has a plan of its own. A rank for which that is possible must see the
 * other ranks' headers before it can start. */
static bool may_stay_on_devices(const pl_pipeline *self) {
    const pl_call_header *own = &self->comm->headers[own_rank(self)];
    bool can_send = self->comm->channel.link.carries_device_payloads && !self->is_slow;
    return own->on_device && (own->codec == PULSE_CODEC_FAST || rank_count(self) == 1 ||
                              (own->codec == PULSE_CODEC_AUTO && can_send));
}

/* Returns whether every rank does all its work on elements and packets on a GPU. */
static bool stays_on_devices(const pl_pipeline *self) {
    const pl_call_header *headers = self->comm->headers;
    bool stays = may_stay_on_devices(self);
    for (int rank = 0; stays && rank < rank_count(self); rank++)
        stays = headers[rank].on_device && headers[rank].codec == headers->codec;
    return stays;
}

/* Call this only once all headers have come. */
static bool all_are_on_devices_without_limit(const pl_pipeline *self) {
    bool all = true;
    for (int rank = 0; rank < rank_count(self); rank++)
        all &= self->comm->headers[rank].on_device == PL_ON_DEVICE;
    return all;
}

static bool make_packet_lists(pl_pipeline *self) {
    const pl_plan *plan = &self->round.plan;
    size_t window = plan->window_chunks;
    size_t count = 3 * window + pl_shard(plan, 0, plan->rank).count * (size_t)plan->ranks;
    size_t size = count * (sizeof(pl_span) + sizeof(uint32_t));
    pl_span *spans =
        pl_buffer_reserve(&self->spans, size, &self->comm->workspace, &self->comm->channel.error);
    if (!spans)
        return false;
    memset(spans, 0, size);
    self->packets = (pl_packets){.entries_out = spans,
                                 .sums_out = spans + window,
                                 .sums_in = spans + 2 * window,
                                 .entries_in = spans + 3 * window,
                                 .packed_counts = (uint32_t *)(spans + count)};
    return true;
}

static pl_limits choose_limits(const pl_pipeline *self) {
    pl_limits limits = self->limits;
    if (self->round.rule.dither) {
        limits.min_window_chunks *= DITHERED_WINDOW_GROWTH;
        limits.windows = pl_ceil_div(limits.windows, DITHERED_WINDOW_GROWTH);
    }
    /* Ranks that have not seen each other's headers go by the last round. Any plan suits any rank.
     */
    if (self->stays_on_devices ||
        (self->was_on_devices && self->comm->config.codec != PULSE_CODEC_FAST))
        limits.min_window_chunks = PL_MAX(limits.min_window_chunks, limits.device_window_chunks);
    bool uses_no_host_memory =
        self->round.packets_on_device || (self->stays_on_devices && rank_count(self) == 1);
    if (uses_no_host_memory && all_are_on_devices_without_limit(self)) {
        limits.max_window_chunks = DEVICE_WINDOW_GROWTH * limits.device_window_chunks;
        limits.windows = DEVICE_WINDOWS;
    }
    return limits;
}

static bool plan_round(pl_pipeline *self) {
    pl_round_spec *round = &self->round;
    int ranks = rank_count(self);
    const pl_algorithm *algorithm = choose_algorithm(self);
    self->stays_on_devices = stays_on_devices(self);
    round->packets_on_device =
        self->stays_on_devices && self->comm->channel.link.carries_device_payloads;
    const pl_limits limits = choose_limits(self);
    round->plan = pl_make_plan(&limits, algorithm, round->tensors.extent, own_rank(self), ranks);
    round->rule.add_own = ranks <= 2 && !algorithm->has_owners;
    self->has_plan = true;
    return make_packet_lists(self) &&
           self->backend->begin(self->backend, &self->comm->channel.error);
}

/* Compares the ranks' fingerprints of theta in a window. Do this before decoding the window, since
 * its packets decode correctly only with the sender's theta. */
static bool check_theta(pl_pipeline *self, size_t window) {
    const pl_plan *plan = &self->round.plan;
    pl_mismatch mismatch;
    self->metadata.fingerprints[plan->rank] = self->own_fingerprints[window % PL_KEPT_WINDOWS];
    if (window >= plan->windows || !pl_find_mismatch(self->metadata.fingerprints, sizeof(uint64_t),
                                                     sizeof(uint64_t), plan->ranks, &mismatch))
        return true;
    pl_range chunks = pl_window_chunks(plan, window);
    size_t first = pl_chunk_words(plan, chunks.first).first * PL_WORD;
    size_t end = pl_chunk_words(plan, chunks.first + chunks.count).first * PL_WORD;
    size_t last = PL_MIN(end, self->round.tensors.extent) - 1;
    bool is_list = self->round.tensors.is_list;
    return pl_fail(&self->comm->channel.error, PULSE_ERROR_MISMATCH,
                   "theta differs between ranks: rank %d's fingerprint is not rank %d's, in %s %zu "
                   "to %zu; all ranks must start from the same weights",
                   mismatch.odd, mismatch.usual, is_list ? "tensors" : "elements",
                   is_list ? pl_tensor_at(&self->round.tensors, first) : first,
                   is_list ? pl_tensor_at(&self->round.tensors, last) : last);
}

/* Compares the ranks' fingerprints of the momentum. This runs after the first check of theta,
 * because where both differ, the weights are the likelier cause. */
static bool check_momentum(pl_pipeline *self) {
    pl_mismatch mismatch;
    if (!pl_find_mismatch(&self->comm->headers->momentum, sizeof(uint64_t), sizeof(pl_call_header),
                          rank_count(self), &mismatch))
        return true;
    return pl_fail(&self->comm->channel.error, PULSE_ERROR_MISMATCH,
                   "momentum differs between ranks: rank %d's fingerprint is not rank %d's; a rank "
                   "that joins or resumes needs the others' momentum as well as their weights",
                   mismatch.odd, mismatch.usual);
}

static bool all_peers_have_sent(const pl_pipeline *self, unsigned lane) {
    for (int peer = 0; peer < rank_count(self); peer++)
        if (peer != own_rank(self) && !pl_peek(&self->comm->channel.box, peer, lane))
            return false;
    return true;
}

static void consume_from_all_peers(pl_pipeline *self, unsigned lane) {
    for (int peer = 0; peer < rank_count(self); peer++)
        if (peer != own_rank(self))
            pl_consume(&self->comm->channel.box, peer, lane);
}

static double choose_effort(const pl_pipeline *self) {
    const pl_channel *channel = &self->comm->channel;
    pulse_codec codec = self->comm->config.codec;
    if (self->stays_on_devices)
        return PL_CODING_PACKED;
    if (codec != PULSE_CODEC_AUTO || rank_count(self) == 1)
        return codec == PULSE_CODEC_SMALL ? PL_CODING_MODELLED : PL_CODING_PLAIN;
    if (self->forced_effort > 0)
        return self->forced_effort;
    /* A GPU packs at next to no cost. */
    if (is_on_device(self))
        return hides_host_coding(pl_combined_speed(&channel->box)) ? PL_CODING_MODELLED
                                                                   : PL_CODING_PACKED;
    return pl_choose_effort(&self->costs, &self->round.plan,
                            pl_bytes_per_second(pl_combined_speed(&channel->box)),
                            pl_channel_overlap(channel));
}

/* Returns the next windows to select, add up and collect, where that can be done now. */
static pl_stage next_stage(pl_pipeline *self) {
    pl_channel *channel = &self->comm->channel;
    const pl_plan *plan = &self->round.plan;
    pl_stage stage = {NO_WINDOW, NO_WINDOW, NO_WINDOW, .retired = self->added_up};
    if (self->round.packets_on_device)
        stage.retired = PL_MIN(stage.retired, pl_oldest_unsent_window(&channel->exchanges));
    if (self->selected < plan->windows && self->selected - stage.retired < PL_KEPT_WINDOWS &&
        pl_channel_may_send(channel))
        stage.select = self->selected;
    if (self->has_agreed && self->added_up < self->selected &&
        all_peers_have_sent(self, PL_ENTRIES_LANE))
        stage.add_up = self->added_up;
    if (plan->algorithm->has_owners && self->collected < self->added_up &&
        all_peers_have_sent(self, PL_SUMS_LANE))
        stage.collect = self->collected;
    return stage;
}

static void count_stage(pl_pipeline *self, pl_stage stage, const double *seconds) {
    if (self->comm->config.codec == PULSE_CODEC_AUTO && rank_count(self) > 1 && !is_on_device(self))
        pl_record_costs(&self->costs, &self->round.plan, stage, &self->packets, seconds);
    for (size_t phase = 0; phase < PL_PHASES; phase++)
        self->seconds[phase] += seconds[phase];
    self->stats.entries_sent += self->packets.selected;
    self->metadata.in_union += self->packets.in_union;
    if (stage.select != NO_WINDOW)
        self->own_fingerprints[self->selected++ % PL_KEPT_WINDOWS] = self->packets.fingerprint;
    if (stage.add_up != NO_WINDOW) {
        consume_from_all_peers(self, PL_ENTRIES_LANE);
        self->added_up++;
    }
    if (stage.collect != NO_WINDOW) {
        consume_from_all_peers(self, PL_SUMS_LANE);
        self->collected++;
    }
}

static void run_stage(pl_pipeline *self, pl_stage stage) {
    pl_channel *channel = &self->comm->channel;
    double seconds[PL_PHASES] = {0};
    stage.effort = choose_effort(self);
    if (!pl_read_messages(&channel->box, &self->round, stage, &self->packets, &self->metadata) ||
        !check_theta(self, stage.add_up) || (stage.add_up == 0 && !check_momentum(self)) ||
        !self->backend->run(self->backend, stage, &self->packets, seconds, &channel->error))
        return;
    count_stage(self, stage, seconds);

    double start = pl_now();
    pl_write_messages(&channel->box, &self->round, stage, &self->packets, self->stats.entries_sent);
    self->seconds[PL_ENCODE] += pl_now() - start;
}

static bool agree(pl_pipeline *self) {
    pulse_comm *comm = self->comm;
    pl_mismatch lists;
    self->has_agreed = pl_compare_headers(comm);
    if (self->round.tensors.is_list &&
        pl_find_mismatch(&comm->headers->boundaries, sizeof comm->headers->boundaries,
                         sizeof *comm->headers, rank_count(self), &lists))
        pl_append_names(&self->round.tensors.names, own_rank(self), &comm->channel.error);
    return self->has_agreed;
}

static bool step(void *context) {
    pl_pipeline *self = context;
    pl_channel *channel = &self->comm->channel;
    if (pl_fail_if_aborted(self->comm))
        return true;
    if (!self->has_agreed && pl_channel_has_openings(channel) && !agree(self))
        return true;
    if (!self->has_plan && !self->has_agreed && may_stay_on_devices(self))
        return false;
    if (!self->has_plan && !plan_round(self))
        return true;

    const pl_plan *plan = &self->round.plan;
    if ((plan->algorithm->has_owners ? self->collected : self->added_up) == plan->windows)
        return pl_vote_yes_unless_held(self->comm);
    pl_stage stage = next_stage(self);
    if (stage.select == NO_WINDOW && stage.add_up == NO_WINDOW && stage.collect == NO_WINDOW)
        return false;
    run_stage(self, stage);
    return true;
}

static void fill_statistics(pl_pipeline *self) {
    pulse_stats *stats = &self->stats;
    uint64_t ranks = (uint64_t)rank_count(self);
    uint64_t both_ways = 2 * sizeof(float) * (uint64_t)self->round.tensors.elements;
    stats->elements = self->round.tensors.elements;
    stats->entries_union = self->metadata.in_union;
    stats->dense_ring_bytes = both_ways - (both_ways + ranks - 1) / ranks;
    stats->algorithm = self->round.plan.algorithm->id;
    stats->select_seconds = self->seconds[PL_SELECT];
    for (size_t coding = 0; coding < PL_CODINGS; coding++)
        stats->encode_seconds += self->seconds[PL_ENCODE + coding];
    stats->decode_seconds = self->seconds[PL_DECODE];
    double work = stats->select_seconds + stats->encode_seconds + stats->decode_seconds;
    double rest = pl_now() - self->began - work;
    stats->wait_seconds = PL_MAX(rest, 0);
    size_t crossings = 1U + self->round.plan.algorithm->has_owners + may_stay_on_devices(self);
    pl_count_traffic(&self->comm->channel, crossings, stats);
}

pl_progress pl_pipeline_advance(pl_pipeline *pipeline) {
    pl_fail_if_aborted(pipeline->comm);
    if (!pipeline->has_opened)
        open_channel(pipeline);
    pl_progress progress = pl_channel_run(&pipeline->comm->channel, step, pipeline);
    if (progress != PL_PENDING && pipeline->backend->end)
        pipeline->backend->end(pipeline->backend);
    if (progress == PL_ARRIVED) {
        const pulse_stats *stats = &pipeline->stats;
        fill_statistics(pipeline);
        pipeline->was_on_devices = all_are_on_devices_without_limit(pipeline);
        pl_remember_round(&pipeline->history,
                          (pl_round_totals){stats->elements,
                                            stats->entries_sent + pipeline->metadata.selected,
                                            stats->entries_union});
    }
    return progress;
}
