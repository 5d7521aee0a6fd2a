/* How many bytes rounds send. */
#include <criterion/criterion.h>
#include <stdatomic.h>

#include "support/team.h"
#include "support/trainer.h"

typedef struct meter {
    int ranks;
    size_t count;
    data_kind data;
    bool lossless;
    pulse_config config;
    transport_kind transport;
    atomic_size_t most_sent;
    pulse_stats stats; /* rank 0's */
} meter;

static void measure(member *self) {
    meter *m = self->context;
    trainer t = make_trainer(self->rank, m->count, m->data);
    EXPECT_OK(m->lossless
                  ? pulse_allreduce(t.grad, t.out, NULL, NULL, t.count, PULSE_SUM, self->comm)
                  : trainer_allreduce(&t, self->comm));
    pulse_stats stats = stats_of(self->comm);
    for (size_t seen = 0; seen < stats.bytes_sent;)
        if (atomic_compare_exchange_weak(&m->most_sent, &seen, stats.bytes_sent))
            break;
    if (self->rank == 0)
        m->stats = stats;
    free_trainer(&t);
}

/* A dense ring's bytes over those of the rank that sent most. */
static double saving(meter *m) {
    m->most_sent = 0;
    cr_assert(run_team((team){.ranks = m->ranks,
                              .body = measure,
                              .context = m,
                              .config = &m->config,
                              .transport = m->transport}));
    return (double)m->stats.dense_ring_bytes / (double)m->most_sent;
}

Test(bytes, training_rounds_are_modelled_on_theta) {
    meter m = {.ranks = 2, .count = 1 << 20, .config = PULSE_CONFIG_INIT};
    m.config.codec = PULSE_CODEC_SMALL;
    cr_assert_gt(saving(&m), 33); /* under 20 bits an entry */
    m.config.mantissa_bits = 0;
    cr_assert_gt(saving(&m), 105); /* about 6 bits */
    m.config.codec = PULSE_CODEC_FAST;
    cr_assert_gt(saving(&m), 12);
}

Test(bytes, dense_input_costs_at_most_one_percent_more_than_a_dense_ring) {
    for (int ranks = 2; ranks <= 8; ranks++) {
        meter m = {.ranks = ranks, .count = 262139, .config = PULSE_CONFIG_INIT};
        for (int variant = 0; variant < 4; variant++) {
            m.config.codec = variant & 1 ? PULSE_CODEC_FAST : PULSE_CODEC_SMALL;
            m.lossless = variant & 2;
            m.transport = (ranks + variant) % 2 ? STREAMS : POLLED_EXCHANGES;
            m.data = m.lossless ? DATA_WILD : DATA_DENSE;
            cr_assert_geq(saving(&m), 1 / 1.01, "%d ranks, variant %d", ranks, variant);
        }
    }
}
