/* Making communicators: settings, the environment, threads, statistics and logging. */
#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/cores.h"
#include "pulseloco_sync.h"
#include "support/team.h"
#include "support/trainer.h"

typedef struct refusal {
    pulse_config config; /* rank 1's */
    const char *words;
} refusal;

static void create_badly(member *self) {
    const refusal *bad = self->context;
    EXPECT_STATUS(pulse_comm_from_transport(self->transport, self->rank == 1 ? &bad->config : NULL,
                                            &self->comm),
                  PULSE_ERROR_ARGUMENT, bad->words);
    EXPECT(self->comm == NULL);
    EXPECT_OK(pulse_comm_from_transport(self->transport, NULL, &self->comm));
    EXPECT_STATUS(pulse_comm_set_config(self->comm, &bad->config), PULSE_ERROR_ARGUMENT,
                  bad->words + strlen("rank 1"));
    pulse_config kept = PULSE_CONFIG_INIT;
    EXPECT_OK(pulse_comm_get_config(self->comm, &kept));
    EXPECT(kept.mantissa_bits == 23 && kept.gate_scale == 1);
    expect_next_round_works(self->comm);
}

#define REFUSES(field, value, text)                                                                \
    do {                                                                                           \
        refusal bad = {PULSE_CONFIG_INIT, "rank 1: " text};                                        \
        bad.config.field = value;                                                                  \
        run_on_each_transport(                                                                     \
            (team){.ranks = 3, .body = create_badly, .context = &bad, .no_comm = true});           \
    } while (0)

Test(comm, one_ranks_bad_setting_is_refused_on_all) {
    REFUSES(mantissa_bits, 24, "mantissa_bits is 24");
    REFUSES(mantissa_bits, -1, "mantissa_bits is -1");
    REFUSES(gate_scale, 0, "gate_scale is 0");
    REFUSES(gate_scale, -1, "gate_scale is -1");
    REFUSES(gate_scale, NAN, "gate_scale is nan");
    REFUSES(gate_scale, INFINITY, "gate_scale is inf");
    REFUSES(dither, 3, "dither is 3; it must be 0, or a power of two");
    REFUSES(dither, -1, "dither is -1");
    REFUSES(dither, 512, "dither is 512");
    REFUSES(dither, 0x1p-9F, "dither is 0.001953125");
    REFUSES(dither, 0x1p-140F, "dither is 7.17");
    REFUSES(dither, NAN, "dither is nan");
    REFUSES(codec, (pulse_codec)3, "codec is 3");
    REFUSES(algorithm, (pulse_algorithm)3, "algorithm is 3");
    REFUSES(threads, -1, "threads is -1");
    REFUSES(log_level, (pulse_log_level)9, "log_level is 9");
    REFUSES(timeout_ms, -5, "timeout_ms is -5");
    REFUSES(size, 0, "a struct's size field is 0; initialise it with PULSE_CONFIG_INIT");
    cr_assert_eq(failed_expectations(), 0);
}

static pulse_status create_alone(const pulse_config *config, pulse_comm **comm) {
    pulse_transport transport = PULSE_TRANSPORT_INIT;
    transport.ranks = 1;
    return pulse_comm_from_transport(&transport, config, comm);
}

Test(comm, a_bad_transport_is_refused) {
    pulse_comm *comm;
    pulse_transport transport = PULSE_TRANSPORT_INIT;
    EXPECT_STATUS(pulse_comm_from_transport(NULL, NULL, &comm), PULSE_ERROR_ARGUMENT, "is NULL");
    EXPECT_STATUS(pulse_comm_from_transport(&transport, NULL, &comm), PULSE_ERROR_ARGUMENT,
                  "rank 0 of 0");
    transport.ranks = 2;
    EXPECT_STATUS(pulse_comm_from_transport(&transport, NULL, &comm), PULSE_ERROR_ARGUMENT,
                  "start is NULL");
    network *net = make_network(2, STREAMS, NULL, NULL);
    transport = transport_of(net, 0);
    transport.receive = NULL;
    EXPECT_STATUS(pulse_comm_from_transport(&transport, NULL, &comm), PULSE_ERROR_ARGUMENT,
                  "only one of send and receive");
    free_network(net);
    EXPECT_STATUS(create_alone(NULL, NULL), PULSE_ERROR_ARGUMENT, "comm is NULL");
    cr_assert_eq(failed_expectations(), 0);
}

/* `call` uses a struct named `given`, which must be refused and left as it was. */
#define REFUSES_OTHER_SIZES(type, init, call)                                                      \
    for (size_t i = 0; i < 3; i++) {                                                               \
        type given;                                                                                \
        type before;                                                                               \
        memset(&given, 0x5A, sizeof given);                                                        \
        given.size = (size_t[]){0, sizeof given - 8, sizeof given + 8}[i];                         \
        memcpy(&before, &given, sizeof given);                                                     \
        EXPECT_STATUS(call, PULSE_ERROR_ARGUMENT, "initialise it with " #init);                    \
        EXPECT(memcmp((const char *)&given, (const char *)&before, sizeof given) == 0);            \
    }

Test(comm, a_struct_of_another_size_is_refused) {
    pulse_comm *comm;
    REFUSES_OTHER_SIZES(pulse_transport, PULSE_TRANSPORT_INIT,
                        pulse_comm_from_transport(&given, NULL, &comm))
    cr_assert_eq(create_alone(NULL, &comm), PULSE_OK);
    REFUSES_OTHER_SIZES(pulse_config, PULSE_CONFIG_INIT, pulse_comm_set_config(comm, &given))
    REFUSES_OTHER_SIZES(pulse_config, PULSE_CONFIG_INIT, pulse_comm_get_config(comm, &given))
    REFUSES_OTHER_SIZES(pulse_stats, PULSE_STATS_INIT, pulse_comm_get_stats(comm, &given))

    float value = 1;
    const pulse_tensor tensor = {"w", &value, 1, PULSE_F32, 0, NULL};
    const char *chain = "/dev/null/chain";
    pulse_sync *sync;
    pulse_patch *patch;
    cr_assert_eq(pulse_sync_create(1, &sync), PULSE_OK);
    cr_assert_eq(pulse_sync_diff(sync, NULL, 0, &tensor, 1, 0, 1, &patch), PULSE_OK);
    REFUSES_OTHER_SIZES(pulse_patch_info, PULSE_PATCH_INFO_INIT,
                        pulse_patch_get_info(patch, &given))
    REFUSES_OTHER_SIZES(pulse_sync_report, PULSE_SYNC_REPORT_INIT,
                        pulse_sync_broadcast(sync, patch, &tensor, 1, 0, comm, &given))
    REFUSES_OTHER_SIZES(pulse_sync_report, PULSE_SYNC_REPORT_INIT,
                        pulse_chain_pull(sync, chain, &tensor, 1, 1, &given))
    REFUSES_OTHER_SIZES(pulse_chain_config, PULSE_CHAIN_CONFIG_INIT,
                        pulse_chain_publish(sync, chain, NULL, &tensor, 1, 1, &given, NULL))
    REFUSES_OTHER_SIZES(pulse_store, PULSE_STORE_INIT, pulse_store_register("shop://", &given))
    pulse_patch_destroy(patch);
    pulse_sync_destroy(sync);
    pulse_comm_destroy(comm);
    cr_assert_eq(failed_expectations(), 0);
}

Test(comm, a_malformed_variable_is_named) {
    pulse_comm *comm;
    setenv("PULSELOCO_ISA", "sse9", 1);
    EXPECT_STATUS(create_alone(NULL, &comm), PULSE_ERROR_ARGUMENT, "PULSELOCO_ISA is \"sse9\"");
#ifdef __x86_64__
    setenv("PULSELOCO_ISA", "neon", 1);
    EXPECT_STATUS(create_alone(NULL, &comm), PULSE_ERROR_ARGUMENT, "does not have");
#endif
    setenv("PULSELOCO_ISA", "", 1);
    setenv("PULSELOCO_LOG", "loud", 1);
    EXPECT_STATUS(create_alone(NULL, &comm), PULSE_ERROR_ARGUMENT, "PULSELOCO_LOG is \"loud\"");
    cr_assert_eq(failed_expectations(), 0);
}

Test(comm, ranks_divide_the_cores_that_they_share) {
    const pl_affinity affinities[] = {
        {1, {0xFF}}, {1, {0xFF}}, {1, {0xF00}}, {2, {0xFF}}, {1, {0x3}}};
    cr_assert_float_eq(pl_cores_shared(affinities, 4, 0), 4, 1e-9);
    cr_assert_float_eq(pl_cores_shared(affinities, 4, 2), 4, 1e-9);
    cr_assert_float_eq(pl_cores_shared(affinities, 4, 3), 8, 1e-9);
    cr_assert_float_eq(pl_cores_shared(affinities, 5, 4), 2.0 / 3, 1e-9);
    cr_assert_eq(pl_cores_usable(affinities, 5, 4), 1);
    setenv("LOCAL_WORLD_SIZE", "4096", 1);
    cr_assert_eq(pl_cores_usable(affinities, 4, 3), 1);
}

static void count_bytes(member *self) {
    trainer t = make_trainer(self->rank, 50000, DATA_TRAINING);
    size_t sent = *self->bytes_sent;
    size_t received = *self->bytes_received;
    EXPECT(stats_of(self->comm).elements == 0);
    EXPECT_OK(trainer_step(&t, self->comm));
    pulse_stats stats = stats_of(self->comm);
    EXPECT(stats.bytes_sent == *self->bytes_sent - sent);
    EXPECT(stats.bytes_received == *self->bytes_received - received);
    EXPECT(stats.dense_ring_bytes == 300000);
    EXPECT(stats.select_seconds > 0 && stats.encode_seconds > 0 && stats.decode_seconds > 0 &&
           stats.wait_seconds > 0 && stats.commit_seconds > 0);
    free_trainer(&t);
}

Test(comm, statistics_count_what_the_transport_carried) {
    cr_assert(run_on_each_transport((team){.ranks = 4, .body = count_bytes}));
}

static void connect_unlike_transports(member *self) {
    pulse_transport transport = *self->transport;
    if (self->rank == 1) {
        transport.send = NULL;
        transport.receive = NULL;
        transport.progress = NULL;
    }
    if (EXPECT_OK(pulse_comm_from_transport(&transport, NULL, &self->comm)))
        expect_next_round_works(self->comm);
}

Test(comm, streams_are_used_only_if_all_ranks_have_them) {
    cr_assert(run_team((team){
        .ranks = 3, .body = connect_unlike_transports, .no_comm = true, .transport = STREAMS}));
}

static void mix_codecs(member *self) {
    trainer t = make_trainer(self->rank, 5000, DATA_TRAINING);
    pulse_config config = PULSE_CONFIG_INIT;
    config.codec = self->rank == 1 ? PULSE_CODEC_SMALL : PULSE_CODEC_AUTO;
    EXPECT_OK(pulse_comm_set_config(self->comm, &config));
    EXPECT_STATUS(trainer_step(&t, self->comm), PULSE_ERROR_MISMATCH,
                  "codec differs between ranks: rank 1 has small, and rank 0 has auto");
    free_trainer(&t);
}

Test(comm, ranks_must_have_the_same_codec) {
    cr_assert(run_team((team){.ranks = 3, .body = mix_codecs}));
}

typedef struct transcript {
    char text[4096];
    int lines[PULSE_LOG_INFO + 1];
} transcript;

static void note(void *context, pulse_log_level level, const char *line) {
    transcript *log = context;
    size_t used = strlen(log->text);
    snprintf(log->text + used, sizeof log->text - used, "%s\n", line);
    log->lines[level]++;
}

/* Two dense rounds, and one that fails. */
static void make_noise(const pulse_config *config) {
    pulse_comm *comm;
    cr_assert_eq(create_alone(config, &comm), PULSE_OK);
    trainer t = make_trainer(0, 1000, DATA_DENSE);
    cr_assert_eq(trainer_allreduce(&t, comm), PULSE_OK);
    cr_assert_eq(trainer_allreduce(&t, comm), PULSE_OK);
    t.grad[0] = NAN;
    cr_assert_eq(trainer_allreduce(&t, comm), PULSE_ERROR_RANGE);
    free_trainer(&t);
    pulse_comm_destroy(comm);
}

Test(logging, goes_to_the_callback_by_level) {
    for (pulse_log_level level = PULSE_LOG_NONE; level <= PULSE_LOG_INFO; level++) {
        transcript log = {0};
        pulse_config config = PULSE_CONFIG_INIT;
        config.log_level = level;
        config.log = note;
        config.log_context = &log;
        make_noise(&config);
        cr_assert_eq(log.lines[PULSE_LOG_WARN], level >= PULSE_LOG_WARN ? 2 : 0);
        cr_assert_eq(log.lines[PULSE_LOG_INFO], level >= PULSE_LOG_INFO ? 3 : 0);
        cr_assert(level == PULSE_LOG_NONE || (strstr(log.text, "100% of the entries are visible") &&
                                              strstr(log.text, "round 3 failed")));
    }
}

Test(logging, is_silent_unless_asked) {
    cr_redirect_stdout();
    cr_redirect_stderr();
    make_noise(NULL);
    fflush(NULL);
    cr_assert_stdout_eq_str("");
    cr_assert_stderr_eq_str("");
}

Test(logging, the_variable_turns_on_stderr) {
    cr_redirect_stderr();
    setenv("PULSELOCO_LOG", "info", 1);
    make_noise(NULL);
    char line[256] = "";
    cr_assert(fgets(line, sizeof line, cr_get_redirected_stderr()));
    cr_assert(strstr(line, "pulseloco rank 0: version ") && strstr(line, pulse_version()));
}
