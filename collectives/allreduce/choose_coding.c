#include "allreduce/choose_coding.h"

#include <math.h>

enum {
    STEPS = 8 /* mixtures to try between one coding and the next */
};

static const double MEMORY = 0.875; /* how much of a total outlasts a stage */
/* The processor's time to send a byte and receive another: copies, checksums and the network stack.
 */
static const double TRANSPORT_SECONDS = 1.5e-9;

/* For a coding that has not run yet: its bytes as a share of plain ones, and its time as a share of
 * the time to select. They are typical of training. */
static const double USUAL_BYTES[PL_CODINGS] = {1, 0.6, 0.37};
static const double USUAL_TIME[PL_CODINGS] = {0.05, 0.15, 0.8};

static void add(pl_work_total *total, pl_work_total more) {
    if (more.plain_bytes > 0)
        *total = (pl_work_total){MEMORY * total->plain_bytes + more.plain_bytes,
                                 MEMORY * total->bytes + more.bytes,
                                 MEMORY * total->seconds + more.seconds};
}

/* Adds the packets of some chunks to the totals of their codings, and returns their plain size. */
static double measure(const pl_plan *plan, double effort, pl_range chunks, const pl_span *packets,
                      pl_range unsent, pl_work_total *totals) {
    double plain_bytes = 0;
    for (size_t i = 0; i < chunks.count; i++) {
        size_t chunk = chunks.first + i;
        size_t words = pl_chunk_words(plan, chunk).count;
        pl_span packet = packets[i];
        pl_kind kind;
        size_t count;
        if (pl_contains(unsent, chunk) || !pl_read_head(words, &packet, &kind, &count))
            continue;
        size_t plain = PL_HEAD_BOUND + pl_plain_size(pl_best_plain(words, count), words, count);
        pl_work_total *total = &totals[pl_coding_of(effort, chunk)];
        total->plain_bytes += (double)plain;
        total->bytes += (double)packets[i].size;
        plain_bytes += (double)plain;
    }
    return plain_bytes;
}

void pl_record_costs(pl_coding_costs *costs, const pl_plan *plan, pl_stage stage,
                     const pl_packets *packets, const double *seconds) {
    pl_work_total found[PL_CODINGS] = {0};
    bool has_owners = plan->algorithm->has_owners;
    pl_range own = has_owners ? pl_shard(plan, stage.select, plan->rank) : (pl_range){0};
    double selected = measure(plan, stage.effort, pl_window_chunks(plan, stage.select),
                              packets->entries_out, own, found);
    if (has_owners) {
        selected *= plan->ranks / (plan->ranks - 1.0);
        measure(plan, stage.effort, pl_shard(plan, stage.add_up, plan->rank), packets->sums_out,
                (pl_range){0}, found);
    }
    add(&costs->selecting, (pl_work_total){selected, 0, seconds[PL_SELECT]});
    for (size_t coding = 0; coding < PL_CODINGS; coding++) {
        found[coding].seconds = seconds[PL_ENCODE + coding];
        add(&costs->encoding[coding], found[coding]);
    }
}

/* Seconds on the wire and in the processor, for each plain byte that this rank selects. */
typedef struct load {
    double wire;
    double processor;
} load;

static load predict(const pl_coding_costs *costs, const pl_plan *plan, double rate, size_t coding) {
    const pl_work_total *measured = &costs->encoding[coding];
    double selecting = costs->selecting.seconds / costs->selecting.plain_bytes;
    bool is_known = measured->plain_bytes > 0;
    double bytes = is_known ? measured->bytes / measured->plain_bytes : USUAL_BYTES[coding];
    double seconds =
        is_known ? measured->seconds / measured->plain_bytes : USUAL_TIME[coding] * selecting;

    /* A rank receives as much as it sends, and decoding takes about as long as encoding. */
    const double usual_union = 2;
    double sent = plan->algorithm->entries_sent(1, usual_union, plan->ranks);
    double encoded =
        plan->algorithm->has_owners ? (plan->ranks - 1 + usual_union) / plan->ranks : 1;
    return (load){sent / (plan->ranks - 1) * bytes / rate,
                  selecting + (encoded + sent) * seconds + sent * bytes * TRANSPORT_SECONDS};
}

double pl_choose_effort(const pl_coding_costs *costs, const pl_plan *plan, double rate,
                        double overlap) {
    /* Until the link is known, too much work costs far less than too many bytes may. */
    double best = PL_CODING_MODELLED;
    if (rate == 0 || costs->selecting.plain_bytes == 0)
        return best;
    double soonest = INFINITY;
    for (size_t coding = 0; coding + 1 < PL_CODINGS; coding++) {
        load less = predict(costs, plan, rate, coding);
        load more = predict(costs, plan, rate, coding + 1);
        for (int step = 0; step <= STEPS; step++) {
            double share = (double)step / STEPS;
            double wire = less.wire + share * (more.wire - less.wire);
            double processor = less.processor + share * (more.processor - less.processor);
            double seconds = wire + processor - overlap * fmin(wire, processor);
            if (seconds < soonest) {
                soonest = seconds;
                best = (double)coding + share;
            }
        }
    }
    return best;
}
