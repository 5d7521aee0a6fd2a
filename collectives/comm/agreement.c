#include "comm/agreement.h"

#include <inttypes.h>
#include <stdio.h>

#include "comm/log.h"

_Static_assert(sizeof(pl_call_header) == 64, "the header is a wire format, and has no padding");

static const char *const forms[] = {"a lossless pulse_allreduce (theta is NULL)",
                                    "a gated pulse_allreduce", "pulse_outer_step", NULL};
static const char *const collectives[] = {"a round", "a broadcast", "an all-gather", NULL};
static const char *const ops[] = {"PULSE_MEAN", "PULSE_SUM", NULL};
static const char *const dithers[] = {
    "0", "0.00390625", "0.0078125", "0.015625", "0.03125", "0.0625", "0.125", "0.25", "0.5", "1",
    "2", "4",          "8",         "16",       "32",      "64",     "128",   "256",  NULL};

typedef struct field {
    const char *name;
    size_t offset;
    size_t size;
    const char *const *names; /* a name for each value, or NULL to print the number */
    const char *advice;
    bool is_float;
} field;

#define AT(member) offsetof(pl_call_header, member), sizeof(((pl_call_header *)0)->member)

/* The first field that differs is the one reported, so root causes come before their effects. */
static const field fields[] = {
    {"the collective", AT(collective), collectives, ""},
    {"the root", AT(root), NULL, ""},
    {"the round number", AT(round), NULL,
     "; one committed a round that another aborted, so their weights may differ"},
    {"the element count", AT(elements), NULL, ""},
    {"the call", AT(form), forms, ""},
    {"the tensor count", AT(tensors), NULL, ""},
    {"the hash of the tensors' names or sizes", AT(boundaries), NULL,
     "; list the same tensors in the same order"},
    {"op", AT(op), ops, ""},
    {"lr", AT(lr), NULL, "", true},
    {"mu", AT(mu), NULL, "", true},
    {"dither", AT(dither), dithers, ""},
    {"mantissa_bits", AT(mantissa_bits), NULL, ""},
    {"gate_scale", AT(gate_scale), NULL, "", true},
    {"algorithm", AT(algorithm), pl_algorithm_names, ""},
    {"codec", AT(codec), pl_codec_names, ""},
};

enum {
    COMMON_FIELDS = 2, /* a broadcast or an all-gather compares only the first of them */
    ROUND_FIELDS = sizeof fields / sizeof *fields
};

bool pl_find_mismatch(const void *values, size_t size, size_t stride, int ranks,
                      pl_mismatch *found) {
    const char *bytes = values;
    int most = 0;
    for (int rank = 0; rank < ranks && 2 * most <= ranks; rank++) {
        int alike = 0;
        int unlike = 0;
        for (int other = ranks - 1; other >= 0; other--) {
            if (memcmp(bytes + (size_t)rank * stride, bytes + (size_t)other * stride, size) == 0)
                alike++;
            else
                unlike = other;
        }
        if (alike > most) {
            most = alike;
            *found = (pl_mismatch){.odd = unlike, .usual = rank};
        }
    }
    return most < ranks;
}

static void format_field(const field *what, const pl_call_header *header, char *text,
                         size_t capacity) {
    uint64_t value = 0;
    memcpy(&value, (const char *)header + what->offset, what->size);
    if (what->is_float)
        snprintf(text, capacity, "%.9g", pl_float((uint32_t)value));
    else
        snprintf(text, capacity, "%" PRIu64, value);
    for (uint64_t i = 0; what->names && what->names[i]; i++)
        if (i == value)
            snprintf(text, capacity, "%s", what->names[i]);
}

static bool check_field(const field *what, const pl_call_header *headers, int ranks,
                        pl_error *error) {
    pl_mismatch mismatch = {0};
    if (!pl_find_mismatch((const char *)headers + what->offset, what->size, sizeof *headers, ranks,
                          &mismatch))
        return true;
    char odd[48];
    char usual[48];
    format_field(what, &headers[mismatch.odd], odd, sizeof odd);
    format_field(what, &headers[mismatch.usual], usual, sizeof usual);
    return pl_fail(error, PULSE_ERROR_MISMATCH,
                   "%s differs between ranks: rank %d has %s, and rank %d has %s%s", what->name,
                   mismatch.odd, odd, mismatch.usual, usual, what->advice);
}

void pl_open_with_header(pulse_comm *comm) {
    pl_channel_open(&comm->channel, &comm->headers[pulse_comm_rank(comm)], sizeof *comm->headers);
}

static void read_headers(pulse_comm *comm) {
    for (int rank = 0; rank < pulse_comm_size(comm); rank++)
        memcpy(&comm->headers[rank], comm->channel.box.peers[rank].opening, sizeof *comm->headers);
}

bool pl_compare_headers(pulse_comm *comm) {
    const pl_call_header *headers = comm->headers;
    int ranks = pulse_comm_size(comm);
    read_headers(comm);
    for (size_t i = 0; i < (headers->collective == PL_ALLREDUCE ? ROUND_FIELDS : COMMON_FIELDS);
         i++)
        if (!check_field(&fields[i], headers, ranks, &comm->channel.error))
            return false;
    return true;
}

void pl_agree_on_round_number(pulse_comm *comm) {
    if (comm->channel.error.status != PULSE_ERROR_MISMATCH ||
        !pl_channel_has_openings(&comm->channel))
        return;
    read_headers(comm);
    for (int rank = 0; rank < pulse_comm_size(comm); rank++)
        comm->rounds_committed = PL_MAX(comm->rounds_committed, comm->headers[rank].round);
}

bool pl_fail_if_aborted(pulse_comm *comm) {
    return atomic_load(&comm->abort_asked) &&
           !pl_fail(&comm->channel.error, PULSE_ERROR_ABORTED, "rank %d aborted the round",
                    pulse_comm_rank(comm));
}

bool pl_vote_yes_unless_held(pulse_comm *comm) {
    if (!comm->holds_vote)
        pl_channel_vote_yes(&comm->channel, false);
    return !comm->holds_vote;
}

pulse_status pl_fail_on_all_ranks(pulse_comm *comm, pulse_status status, const char *message) {
    pulse_status usable = pl_check_usable(comm);
    if (usable != PULSE_OK)
        return usable;
    comm->round_state = PL_IDLE;
    comm->channel.error = (pl_error){0};
    pl_fail(&comm->channel.error, status, "rank %d: %s", pulse_comm_rank(comm), message);
    comm->headers[pulse_comm_rank(comm)] = (pl_call_header){0};
    pl_open_with_header(comm);
    pl_channel_finish(&comm->channel, NULL, NULL);
    pl_log_failure(comm);
    return pl_report(&comm->channel.error);
}
