#include "allreduce/choose_coding.h"

#include <math.h>

enum {
    STEPS = 8 /* mixtures to try between one coding and the next */
};

/* How much of a total outlasts a stage that adds to it, and one that does not. */
static const double DECAY = 0.875;
static const double IDLE_DECAY = 0.97;
/* The processor's time to send a byte and receive another: copies, checksums and the network stack.
 */
static const double TRANSPORT_SECONDS = 1.5e-9;

/* For a coding that has not run lately: its bytes as a share of plain ones, and its time as a share
 * of the time to select. They are typical of training. */
static const double USUAL_BYTES[PL_CODINGS] = {1, 0.48, 0.36};
static const double USUAL_TIME[PL_CODINGS] = {0.05, 0.18, 0.75};
static const double WEIGHT_OF_USUAL = 0.005; /* against all that was selected lately */

static void add(pl_work_total *total, pl_work_total more) {
    double kept = more.plain_bytes > 0 ? DECAY : IDLE_DECAY;
    *total = (pl_work_total){kept * total->plain_bytes + more.plain_bytes,
                             kept * total->bytes + more.bytes,
                             kept * total->seconds + (more.plain_bytes > 0 ? more.seconds : 0)};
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
    if (selected == 0)
        return;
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

/* Returns a coding's bytes and time for each plain byte. A measurement fades while its coding is
 * not used, so that one which a stall has spoilt does not rule that coding out for ever. */
static pl_work_total expected_work(const pl_coding_costs *costs, size_t coding) {
    /* Data that one coding shrinks more than usual, the other does too. */
    double seen = 0;
    double usual = 0;
    for (size_t each = PL_CODING_PACKED; each < PL_CODINGS; each++) {
        seen += costs->encoding[each].bytes;
        usual += costs->encoding[each].plain_bytes * USUAL_BYTES[each];
    }
    double scale = coding != PL_CODING_PLAIN && usual > 0 ? seen / usual : 1;
    const pl_work_total *measured = &costs->encoding[coding];
    double weight = WEIGHT_OF_USUAL * costs->selecting.plain_bytes;
    double total = measured->plain_bytes + weight;
    return (pl_work_total){
        1, (measured->bytes + weight * fmin(USUAL_BYTES[coding] * scale, 1)) / total,
        (measured->seconds + WEIGHT_OF_USUAL * costs->selecting.seconds * USUAL_TIME[coding]) /
            total};
}

static load predict(const pl_coding_costs *costs, const pl_plan *plan, double rate, size_t coding) {
    double selecting = costs->selecting.seconds / costs->selecting.plain_bytes;
    pl_work_total work = expected_work(costs, coding);

    /* Plain packets save little work, and cost much if the rate was overestimated. So the bytes
     * that they add count three times, and they need a link with room to spare. */
    double at_risk =
        coding == PL_CODING_PLAIN ? 1 - expected_work(costs, PL_CODING_PACKED).bytes : 0;

    /* A rank receives as much as it sends, and decoding takes about as long as encoding. */
    const double usual_union = 2;
    double sent = plan->algorithm->entries_sent(1, usual_union, plan->ranks);
    double encoded =
        plan->algorithm->has_owners ? (plan->ranks - 1 + usual_union) / plan->ranks : 1;
    return (load){sent / (plan->ranks - 1) * (work.bytes + 2 * at_risk) / rate,
                  selecting + (encoded + sent) * work.seconds +
                      sent * work.bytes * TRANSPORT_SECONDS};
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
