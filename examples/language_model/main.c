/* Pretrains a small language model, and trains it further three times on the same batches: with
 * dense DiLoCo, with PULSELoCo's gate, and with the dithered rule. The runs differ only in their
 * outer step. */
#include <pulseloco_mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "corpus.h"
#include "options.h"

enum {
    HELD_OUT_BATCHES = 256,
    REPORTS = 5 /* lines of progress in each phase */
};

static const float OUTER_LR = 0.7F;
static const float OUTER_MOMENTUM = 0.9F;

typedef enum method {
    DENSE,
    GATE,
    DITHER,
    METHODS
} method;

static const char *const names[METHODS] = {"dense DiLoCo", "the gate", "dithered"};

typedef struct job {
    int rank;
    int ranks;
    options settings;
    corpus text;
    pulse_comm *comms[METHODS]; /* dense DiLoCo has none */
} job;

typedef struct trainer {
    float theta[PARAMETERS]; /* shared by all ranks */
    float local[PARAMETERS];
    float momentum[PARAMETERS];
    float residual[PARAMETERS];
    float gradient[PARAMETERS];
    float cast[PARAMETERS];
    adamw optimizer;
} trainer;

/* Entries and bytes are this rank's, over all rounds. */
typedef struct outcome {
    double loss;
    double entries;
    double bytes;
} outcome;

static void check(const job *run, pulse_status status) {
    if (status == PULSE_OK)
        return;
    fprintf(stderr, "finetune: rank %d stops: %s\n", run->rank, pulse_last_error());
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static double mean_over_ranks(const job *run, double value) {
    MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    return value / run->ranks;
}

static void average(const job *run, float *values) {
    MPI_Allreduce(MPI_IN_PLACE, values, PARAMETERS, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    for (size_t i = 0; i < PARAMETERS; i++)
        values[i] /= (float)run->ranks;
}

/* The same examples every time, shared out among the ranks. */
static double held_out_loss(const job *run, trainer *self, const float *weights) {
    unsigned short seed[3] = {0};
    double total = 0;
    model_cast(weights, self->cast);
    for (int i = 0; i < HELD_OUT_BATCHES; i++) {
        batch data = corpus_draw(&run->text, HELD_OUT, seed);
        if (i % run->ranks == run->rank)
            total += model_loss(self->cast, &data, NULL);
    }
    return mean_over_ranks(run, total) * run->ranks / HELD_OUT_BATCHES;
}

static void compute_gradient(const job *run, trainer *self, part from, unsigned short seed[3]) {
    batch data = corpus_draw(&run->text, from, seed);
    model_cast(self->local, self->cast);
    model_loss(self->cast, &data, self->gradient);
}

static bool time_to_report(int done, int total) {
    return (long)done * REPORTS / total > (long)(done - 1) * REPORTS / total;
}

/* Ordinary data parallelism. */
static void pretrain(const job *run, trainer *self) {
    unsigned short seed[3] = {1, (unsigned short)run->rank, (unsigned short)(run->rank * 7919)};
    int steps = run->settings.pretraining_steps;
    model_init(self->local);
    for (int step = 1; step <= steps; step++) {
        compute_gradient(run, self, PRETRAINING, seed);
        average(run, self->gradient);
        float lr = 3e-3F * (float)(steps + 1 - step) / (float)steps;
        adamw_step(&self->optimizer, self->local, self->gradient, lr);
        if (!time_to_report(step, steps))
            continue;
        double loss = held_out_loss(run, self, self->local);
        if (run->rank == 0)
            printf("pretraining   step  %4d/%d   held-out loss %.4f\n", step, steps, loss);
    }
    MPI_Bcast(self->local, PARAMETERS, MPI_FLOAT, 0, MPI_COMM_WORLD);
}

/* MPI does not say what it sent, so this counts a ring, which sends least. */
static void dense_outer_step(const job *run, trainer *self, outcome *total) {
    float *g = self->gradient;
    for (size_t i = 0; i < PARAMETERS; i++)
        g[i] = self->theta[i] - self->local[i];
    average(run, g);
    for (size_t i = 0; i < PARAMETERS; i++) {
        self->momentum[i] = OUTER_MOMENTUM * self->momentum[i] + g[i];
        self->theta[i] -= OUTER_LR * (g[i] + OUTER_MOMENTUM * self->momentum[i]);
        self->local[i] = self->theta[i];
    }
    total->entries += PARAMETERS;
    total->bytes += 2.0 * (run->ranks - 1) / run->ranks * sizeof self->theta;
}

static void pulse_step(const job *run, pulse_comm *comm, trainer *self, outcome *total) {
    float *residual = run->settings.lean ? NULL : self->residual;
    check(run, pulse_outer_step(self->theta, self->local, self->momentum, residual, PARAMETERS,
                                OUTER_LR, OUTER_MOMENTUM, comm));
    pulse_stats stats = PULSE_STATS_INIT;
    check(run, pulse_comm_get_stats(comm, &stats));
    total->entries += (double)stats.entries_sent;
    total->bytes += (double)stats.bytes_sent;
}

static outcome fine_tune(const job *run, trainer *self, const float *pretrained, method which,
                         float lr) {
    unsigned short seed[3] = {2, (unsigned short)run->rank, (unsigned short)(run->rank * 7919)};
    int rounds = run->settings.rounds;
    outcome total = {0};
    memset(self, 0, sizeof *self);
    memcpy(self->theta, pretrained, sizeof self->theta);
    memcpy(self->local, pretrained, sizeof self->local);
    for (int round = 1; round <= rounds; round++) {
        for (int step = 0; step < run->settings.inner_steps; step++) {
            compute_gradient(run, self, FINE_TUNING, seed);
            adamw_step(&self->optimizer, self->local, self->gradient, lr);
        }
        if (which == DENSE)
            dense_outer_step(run, self, &total);
        else
            pulse_step(run, run->comms[which], self, &total);
        if (!time_to_report(round, rounds))
            continue;
        /* After a lean step, each rank's own weights also hold what it has not sent. */
        total.loss = held_out_loss(run, self, self->theta);
        double bytes = mean_over_ranks(run, total.bytes);
        if (run->rank == 0)
            printf("%-13s round %4d/%d    held-out loss %.4f   %7.2f MB sent\n", names[which],
                   round, rounds, total.loss, bytes / 1e6);
    }
    total.entries = mean_over_ranks(run, total.entries);
    total.bytes = mean_over_ranks(run, total.bytes);
    return total;
}

static void print_comparison(const job *run, double before, const outcome *outcomes) {
    const outcome *dense = &outcomes[DENSE];
    printf("\n%-13s %14s %18s %13s %14s %12s\n", "", "held-out loss", "of DiLoCo's gain",
           "entries sent", "MB by a rank", "fewer bytes");
    printf("%-13s %14.4f\n", "before", before);
    for (method which = 0; which < METHODS; which++) {
        const outcome *own = &outcomes[which];
        printf("%-13s %14.4f ", names[which], own->loss);
        if (dense->loss < before)
            printf("%17.1f%%", 100 * (before - own->loss) / (before - dense->loss));
        else
            printf("%18s", "it gained none");
        printf(" %12.2f%% %14.2f", 100 * own->entries / PARAMETERS / run->settings.rounds,
               own->bytes / 1e6);
        if (run->ranks > 1)
            printf(" %11.1fx", dense->bytes / own->bytes);
        printf("\n");
    }
}

/* Rank 0 reads, so that the files need not be on every host, and may be a pipe. */
static bool share_text(job *run) {
    uint64_t size = 0;
    if (run->rank == 0 && corpus_read(&run->text, run->settings.paths, run->settings.path_count))
        size = run->text.size;
    MPI_Bcast(&size, 1, MPI_UINT64_T, 0, MPI_COMM_WORLD);
    if (size == 0)
        return false;
    if (run->rank != 0)
        run->text = (corpus){malloc(size), size};
    if (!run->text.bytes)
        MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Bcast(run->text.bytes, (int)size, MPI_BYTE, 0, MPI_COMM_WORLD);
    return true;
}

static bool connect_ranks(job *run) {
    pulse_config dithered = PULSE_CONFIG_INIT;
    dithered.codec = run->settings.config.codec;
    dithered.dither = run->settings.dither;
    if (pulse_comm_from_mpi(MPI_COMM_WORLD, &run->settings.config, &run->comms[GATE]) == PULSE_OK &&
        pulse_comm_from_mpi(MPI_COMM_WORLD, &dithered, &run->comms[DITHER]) == PULSE_OK)
        return true;
    if (run->rank == 0)
        fprintf(stderr, "finetune: %s\n", pulse_last_error());
    return false;
}

static int compare(job *run) {
    static trainer self;
    static float pretrained[PARAMETERS];
    if (!connect_ranks(run) || !share_text(run))
        return 1;
    pulse_stats stats = PULSE_STATS_INIT;
    check(run, pulse_comm_get_stats(run->comms[GATE], &stats));
    if (run->rank == 0)
        printf("pulseloco %s on %s kernels; ranks: %d; %d parameters; %zu bytes of text\n"
               "AdamW, %d steps a round, BF16 forward pass, dither %g%s\n\n",
               pulse_version(), stats.isa, run->ranks, PARAMETERS, run->text.size,
               run->settings.inner_steps, run->settings.dither, run->settings.lean ? ", lean" : "");

    pretrain(run, &self);
    memcpy(pretrained, self.local, sizeof pretrained);
    double before = held_out_loss(run, &self, pretrained);
    for (const float *lr = run->settings.rates; *lr > 0; lr++) {
        if (run->rank == 0)
            printf("\nAt a learning rate of %g:\n", *lr);
        outcome outcomes[METHODS];
        for (method which = 0; which < METHODS; which++)
            outcomes[which] = fine_tune(run, &self, pretrained, which, *lr);
        if (run->rank == 0)
            print_comparison(run, before, outcomes);
    }
    return 0;
}

int main(int argc, char **argv) {
    job run = {0};
    int provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &run.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &run.ranks);
    setvbuf(stdout, NULL, _IOLBF, 0);
    int status = parse_options(argc, argv, run.rank == 0, &run.settings);
    if (status < 0)
        status = compare(&run);
    pulse_comm_destroy(run.comms[GATE]);
    pulse_comm_destroy(run.comms[DITHER]);
    free(run.text.bytes);
    MPI_Finalize();
    return status;
}
