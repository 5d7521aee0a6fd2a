/* pulseloco: an exact sparse all-reduce for training across slow links.
 *
 * Collective calls. A call marked "collective" is made by every rank of the communicator, in the
 * same order. Whatever one rank finds wrong in it (an argument, a value, a packet, a difference
 * between ranks) is returned by every rank, with the same status and message. No buffer has then
 * changed, and the communicator is ready for the next call. The exceptions are marked "local" or
 * "fatal" in pulse_status.
 *
 * Buffers. The caller owns every buffer, the residual included. The library keeps no training
 * state, and no pointer once a round has ended. Buffers need no particular alignment.
 *
 * Structs. Start each one that has a `size` field from its _INIT macro. A call refuses any other
 * size with PULSE_ERROR_ARGUMENT.
 *
 * Threads. One thread at a time may use a communicator and its round, but any may call
 * pulse_comm_interrupt. Different communicators are independent. Results do not depend on the
 * caller's floating-point modes, which are restored.
 */
#ifndef PULSELOCO_H
#define PULSELOCO_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define PULSE_API __attribute__((visibility("default")))
#else
#define PULSE_API
#endif

#define PULSE_VERSION_MAJOR 0
#define PULSE_VERSION_MINOR 3
#define PULSE_VERSION_PATCH 0

/* The version of the library that is loaded, as "major.minor.patch". */
PULSE_API const char *pulse_version(void);

/* ---- Errors ---------------------------------------------------------------------------------- */

/* The values are fixed, and later versions may add more. After a fatal error every round on the
 * communicator returns PULSE_ERROR_STATE: destroy it and make another. Buffers are unchanged on
 * each rank that reports one, but other ranks may have finished the round. */
typedef enum pulse_status {
    PULSE_OK = 0,
    /* A bad pointer, setting or environment variable. Local if there is no communicator to use. */
    PULSE_ERROR_ARGUMENT = 1,
    /* A weight or gradient is NaN, infinite, or 2^100 or more in magnitude. */
    PULSE_ERROR_RANGE = 2,
    /* Ranks differ in their arguments, settings, weights, momentum, round number or wire format. */
    PULSE_ERROR_MISMATCH = 3,
    /* An allocation failed, or the round needs more than workspace_limit. */
    PULSE_ERROR_MEMORY = 4,
    /* A message or a patch was damaged. */
    PULSE_ERROR_CORRUPT = 5,
    /* No progress for timeout_ms. Fatal, and other ranks may not hear of it. */
    PULSE_ERROR_TIMEOUT = 6,
    /* The transport failed, or a message could not be taken in: its framing was destroyed, or there
     * was no memory for it. Local and fatal. */
    PULSE_ERROR_TRANSPORT = 7,
    /* Another rank aborted the round while the ranks were still communicating. */
    PULSE_ERROR_ABORTED = 8,
    /* A call out of order, or a round after a fatal error. Local. */
    PULSE_ERROR_STATE = 9,
    /* There is no usable GPU, or a CUDA call failed. See pulseloco_cuda.h. */
    PULSE_ERROR_DEVICE = 10,

    /* The rest are for pulseloco_sync.h. */

    /* A patch was made from other weights. */
    PULSE_ERROR_WRONG_BASE = 11,
    /* A patch was applied already: the weights are its result. */
    PULSE_ERROR_REPEATED = 12,
    /* A file could not be read or written, as when the disk is full. */
    PULSE_ERROR_IO = 13,
    /* A chain has no such step, or lacks a file that is needed to reach it. */
    PULSE_ERROR_NOT_FOUND = 14,
    /* A chain already has this step with other weights, or already has a later step. */
    PULSE_ERROR_CONFLICT = 15,
    /* A file or a GPU failed while a checked patch was being written, and the weights are part old
     * and part new. Local. Applying an anchor repairs them, and so does another pull or
     * broadcast. */
    PULSE_ERROR_INCOMPLETE = 16
} pulse_status;

/* The error message for the last status other than PULSE_OK that this thread received. Never NULL.
 * The text stays valid until another call on this thread fails. */
PULSE_API const char *pulse_last_error(void);

/* The enumerator's name, such as "PULSE_ERROR_RANGE". Never NULL. */
PULSE_API const char *pulse_status_name(pulse_status status);

/* ---- Settings -------------------------------------------------------------------------------- */

/* All codecs are lossless, so they give the same results. */
typedef enum pulse_codec {
    PULSE_CODEC_SMALL = 0, /* fewest bytes: entropy-coded, and modelled on the weights */
    PULSE_CODEC_FAST = 1,  /* least computing, for fast links: plain floats, which GPUs pack */
    /* Chunk by chunk, whatever is predicted to end the round soonest, from the measured speed of
     * the link and the processor. */
    PULSE_CODEC_AUTO = 2
} pulse_codec;

/* All algorithms give the same results. */
typedef enum pulse_algorithm {
    PULSE_ALGORITHM_AUTO = 0,      /* each round, whichever is predicted to end sooner */
    PULSE_ALGORITHM_ALLGATHER = 1, /* every rank sends its entries to every other */
    PULSE_ALGORITHM_SPLIT = 2      /* each rank sums one shard, and sends the sums to all */
} pulse_algorithm;

typedef enum pulse_log_level {
    PULSE_LOG_NONE = 0,
    PULSE_LOG_WARN = 1, /* failed rounds, and one notice each of dense rounds and of untuned TCP */
    PULSE_LOG_INFO = 2  /* also a line for each communicator and each round */
} pulse_log_level;

/* Receives one line, without a newline, on the thread that called the library. It must not use
 * the communicator. */
typedef void (*pulse_log_fn)(void *context, pulse_log_level level, const char *line);

/* Start from PULSE_CONFIG_INIT. mantissa_bits, gate_scale, codec, algorithm and dither must be
 * equal on all ranks. */
typedef struct pulse_config {
    size_t size; /* set by PULSE_CONFIG_INIT */

    /* Mantissa bits kept in each value sent, 0 to 23. The rest stays in the residual. */
    int mantissa_bits;
    /* The gate tests theta - gate_scale * s, so a larger scale sends more entries. It must be
     * finite and above 0. */
    float gate_scale;
    pulse_codec codec;
    pulse_algorithm algorithm;

    /* Threads that compute, the caller's included, up to 1024. 0 means this rank's share of the
     * cores that it may run on, up to 8. */
    int threads;
    /* PULSELOCO_LOG (none, warn or info) raises this level, and never lowers it. */
    pulse_log_level log_level;
    /* How long to wait without progress, for a rank that is late or dead. 0 waits for ever. Data is
     * sent in pieces of at most 64 bytes for each millisecond of the timeout, and each counts as
     * progress, so a link that gives each rank 1 Mbit/s is never too slow. Set this to seconds at
     * the least. */
    int64_t timeout_ms;
    /* Bytes of workspace past which a round fails with PULSE_ERROR_MEMORY. 0 sets no limit.
     * Messages in flight are not counted. They have a budget of 128 MiB, or of a quarter of this
     * limit if that is less, which a rank divides among its peers and may exceed by one window.
     * With no limit on any rank, pulse_allgather_begin on streams has no budget. */
    size_t workspace_limit;
    pulse_log_fn log; /* NULL writes to stderr */
    void *log_context;

    /* 0 selects entries with the paper's gate. A power of two from 1/256 to 256 selects them with
     * the dithered rule, which sends whole quanta: `dither` times BF16's spacing at the size of
     * each block of 64 elements of a tensor. That size is the block's largest weight, unless that
     * is an outlier (docs/algorithm.md). A larger value sends fewer entries, and leaves more noise
     * in the weights. mantissa_bits and gate_scale must then keep their defaults. */
    float dither;
} pulse_config;

#define PULSE_CONFIG_INIT                                                                          \
    {                                                                                              \
        sizeof(pulse_config), 23, 1.0F, PULSE_CODEC_AUTO, PULSE_ALGORITHM_AUTO, 0, PULSE_LOG_NONE, \
            1800000, 0, NULL, NULL, 0                                                              \
    }

/* ---- Communicators --------------------------------------------------------------------------- */

typedef struct pulse_comm pulse_comm;

/* One all-to-all-v of bytes. Each array has an item for every rank: this rank sends
 * send_sizes[r] bytes from send + send_offsets[r] to rank r, and receives recv_sizes[r] bytes
 * from it at recv + recv_offsets[r]. The two sides of a message agree on its size. A rank sends
 * nothing to itself, and other sizes may be 0 too. Regions to send may coincide; regions to
 * receive lie in rank order, perhaps with gaps that must not be written. All offsets and sizes are
 * below 2^31. The struct and all that it points to stay valid until the exchange is done. */
typedef struct pulse_exchange {
    const void *send;
    const size_t *send_sizes;
    const size_t *send_offsets;
    void *recv;
    const size_t *recv_sizes;
    const size_t *recv_offsets;
    int64_t timeout_ms; /* the configured timeout, for a transport that blocks */
} pulse_exchange;

/* A transport that the caller implements. Start from PULSE_TRANSPORT_INIT. It needs rank, ranks,
 * and a way to move bytes: exchanges (`start`), streams (`send` and `receive`), or both. Streams
 * are quicker on a long link. With both, exchanges make the communicator, and streams do the rest
 * if every rank has them. Either all ranks have `start`, or none.
 *
 * All ranks start the same exchanges in the same order, one at a time. A callback returns PULSE_OK,
 * PULSE_ERROR_TIMEOUT or PULSE_ERROR_TRANSPORT, and must not use the communicator. */
typedef struct pulse_transport {
    size_t size; /* set by PULSE_TRANSPORT_INIT */
    void *context;
    int rank;
    int ranks;
    /* Starts an exchange. If `test` is NULL, this must also finish the exchange, and enforce the
     * timeout itself. */
    pulse_status (*start)(void *context, const pulse_exchange *exchange);
    /* Advances the exchange without blocking, and sets *done once all is sent and received. */
    pulse_status (*test)(void *context, int *done);
    /* Cancels an exchange (never a stream) after a timeout or a failed test. Returns PULSE_OK if
     * the transport will not touch the exchange's buffers again. On any other status, or without
     * this callback, the library never frees those buffers. */
    pulse_status (*cancel)(void *context);
    /* Returns the error message for the last callback that failed, for pulse_last_error. */
    const char *(*last_error)(void *context);
    /* Called once, by pulse_comm_destroy. Not called if creation fails. Bytes that `send` has
     * accepted must still arrive. */
    void (*destroy)(void *context);
    uint64_t flags; /* 0 or PULSE_TRANSPORT_ANY_THREAD */

    /* A reliable, ordered stream of bytes to each other rank and one from it, as on a nonblocking
     * socket with TCP_NODELAY. Neither call may block, nor use `data` once it has returned. `send`
     * sets *taken to the bytes that it accepted from the front, and `receive` sets *received to
     * those that it gave; 0 means that the call would block. `peer` is never this rank, and the
     * size is never 0.
     *
     * Neither is called for a peer that has finished the collective call. So a stream that has been
     * closed is PULSE_ERROR_TRANSPORT, once `receive` has given all that came before. */
    pulse_status (*send)(void *context, int peer, const void *data, size_t size, size_t *taken);
    pulse_status (*receive)(void *context, int peer, void *data, size_t capacity, size_t *received);
    /* Needed if `send` keeps bytes in this process, or the streams move only while they are called;
     * NULL for plain sockets. Advances the streams without blocking, and sets *unsent to the bytes
     * that `send` has accepted and that have not left. A collective call ends only once that is 0.
     * It must not fail merely because a peer has closed its streams. */
    pulse_status (*progress)(void *context, size_t *unsent);
} pulse_transport;

/* Lets one of the library's own threads call the callbacks (never two at once). Nonblocking rounds
 * then advance in the background. */
#define PULSE_TRANSPORT_ANY_THREAD 1U

#define PULSE_TRANSPORT_INIT                                                                       \
    { sizeof(pulse_transport), NULL, 0, 0, NULL, NULL, NULL, NULL, NULL, 0, NULL, NULL, NULL }

/* Collective. Copies both structs; config may be NULL for the defaults. On failure *comm is NULL.
 * PULSELOCO_ISA and PULSELOCO_LOG are read here. For MPI, see pulseloco_mpi.h. */
PULSE_API pulse_status pulse_comm_from_transport(const pulse_transport *transport,
                                                 const pulse_config *config, pulse_comm **comm);

/* Aborts any open round and frees everything. All ranks should call it. NULL is ignored. */
PULSE_API void pulse_comm_destroy(pulse_comm *comm);

/* Return this rank and the number of ranks, or -1 if comm is NULL. */
PULSE_API int pulse_comm_rank(const pulse_comm *comm);
PULSE_API int pulse_comm_size(const pulse_comm *comm);

/* Local. Fills a config that was initialised with PULSE_CONFIG_INIT. */
PULSE_API pulse_status pulse_comm_get_config(const pulse_comm *comm, pulse_config *config);

/* Local, between rounds. NULL restores the defaults. On failure the old settings stay. */
PULSE_API pulse_status pulse_comm_set_config(pulse_comm *comm, const pulse_config *config);

/* Local, between rounds. Frees the memory that rounds reuse; the next round allocates it again. */
PULSE_API pulse_status pulse_comm_release_workspace(pulse_comm *comm);

/* Local, between rounds. Names the tensors of the rounds that take a list, until it is called
 * again; a count of 0 removes the names. They are copied. Error messages then use them, and a round
 * fails unless it has `count` tensors, and all ranks have the same names in the same order. */
PULSE_API pulse_status pulse_comm_set_tensor_names(pulse_comm *comm, const char *const *names,
                                                   size_t count);

/* Permanently stops the communicator from waiting for other ranks. The wait that is under way, and
 * every later one, ends with PULSE_ERROR_TRANSPORT, which is fatal. Local, from any thread or a
 * signal handler. It cannot end a transport's callback that blocks. NULL is ignored. */
PULSE_API void pulse_comm_interrupt(pulse_comm *comm);

/* ---- Rounds ---------------------------------------------------------------------------------- */

typedef enum pulse_op {
    PULSE_MEAN = 0, /* divides by the number of ranks, not of senders */
    PULSE_SUM = 1
} pulse_op;

/* Collective. With s = grad + residual, sends the entries of s that would change bf16(theta), or
 * whole quanta of s if `dither` is set. It leaves the rest in residual, and writes the sum or mean
 * of what all ranks sent to out. The result has the same bits on every rank. grad is the shared
 * weights minus the local ones; theta must be the same on all ranks; residual is this rank's own,
 * and starts as zeros.
 *
 * With theta and residual both NULL, every non-zero entry is sent whole, and mantissa_bits,
 * gate_scale and dither are ignored: a lossless sparse all-reduce.
 *
 * out may be grad, and two buffers that are only read may be the same. Any other overlap is
 * refused. With count 0 the pointers are ignored. */
PULSE_API pulse_status pulse_allreduce(const float *grad, float *out, const float *theta,
                                       float *residual, size_t count, pulse_op op,
                                       pulse_comm *comm);

/* Collective. DiLoCo's whole outer step: the gated mean g of theta - local, then Nesterov,
 *     momentum = mu * momentum + g;   theta -= lr * (g + mu * momentum);   local = theta.
 * A momentum below 2^-120 is then stored as 0. The four buffers must not overlap. lr and mu must be
 * finite, and equal on all ranks. Momentum must be equal on all ranks too. A sample of it is
 * compared, unless mu is 0.
 *
 * With residual NULL the step is lean: it needs a buffer less, and is quicker. What this rank does
 * not send then stays in its local weights, which must carry over to the next step:
 *     local = new theta - ((theta - sent) - local).
 * Ranks may differ in whether they are lean. */
PULSE_API pulse_status pulse_outer_step(float *theta, float *local, float *momentum,
                                        float *residual, size_t count, float lr, float mu,
                                        pulse_comm *comm);

/* The arguments of pulse_allreduce and of pulse_outer_step, for one tensor of a list. */
typedef struct pulse_allreduce_tensor {
    const float *grad;
    float *out;
    const float *theta;
    float *residual;
    size_t count;
} pulse_allreduce_tensor;

typedef struct pulse_outer_step_tensor {
    float *theta;
    float *local;
    float *momentum;
    float *residual;
    size_t count;
} pulse_outer_step_tensor;

/* Collective. One round over many tensors, which need not be adjacent in memory. All ranks list the
 * same counts in the same order. The overlap rules hold across the list, so list tied weights once.
 * Either every tensor that is not empty has a theta, or none has, and likewise a residual. */
PULSE_API pulse_status pulse_allreduce_list(const pulse_allreduce_tensor *tensors,
                                            size_t tensor_count, pulse_op op, pulse_comm *comm);
PULSE_API pulse_status pulse_outer_step_list(const pulse_outer_step_tensor *tensors,
                                             size_t tensor_count, float lr, float mu,
                                             pulse_comm *comm);

/* ---- Nonblocking rounds ---------------------------------------------------------------------- */

/* The handle of a nonblocking round, from begin until commit or abort. A communicator has at most
 * one open round. */
typedef struct pulse_round pulse_round;

/* Collective. The nonblocking forms of pulse_allreduce_list and pulse_outer_step_list: they do not
 * wait for other ranks. The list is copied. Every buffer that the round reads is frozen until
 * commit or abort: the caller may read it, but must not write it. Errors that are reported on all
 * ranks, bad tensors included, come from test, wait or commit. On failure *round is NULL, unless it
 * is a round that is still open.
 *
 * Communication runs in the background if the transport has PULSE_TRANSPORT_ANY_THREAD. Otherwise a
 * round advances only inside its own begin, test, wait and commit, so with rounds open on several
 * communicators, all ranks must wait for them in the same order, or else poll them all. */
PULSE_API pulse_status pulse_allreduce_begin(const pulse_allreduce_tensor *tensors,
                                             size_t tensor_count, pulse_op op, pulse_comm *comm,
                                             pulse_round **round);
PULSE_API pulse_status pulse_outer_step_begin(const pulse_outer_step_tensor *tensors,
                                              size_t tensor_count, float lr, float mu,
                                              pulse_comm *comm, pulse_round **round);

/* Collective. Begins an all-gather, which gives every rank the bytes of all, as sites need to
 * exchange updates (pulseloco_update.h). `data` is in host memory, and is frozen until commit or
 * abort. Sizes may differ between ranks, and may be 0. *round advances, fails and ends as those
 * above do. An all-gather leaves the round number as it is, and does not compare the ranks' rules,
 * codecs or algorithms. The bytes of all ranks count as workspace. */
PULSE_API pulse_status pulse_allgather_begin(const void *data, size_t size, pulse_comm *comm,
                                             pulse_round **round);

/* Local. Gives a rank's bytes, this rank's included, after an all-gather's commit. They last until
 * the communicator's next collective begins, or its workspace is released, as a change of
 * workspace_limit also does. At other times, or if there is no such rank, it returns NULL and sets
 * *size to 0. `size` may be NULL. */
PULSE_API const void *pulse_comm_gathered(const pulse_comm *comm, int rank, size_t *size);

/* Advances the round, and sets *done once its communication has succeeded or failed. It does not
 * wait for other ranks, unless the transport itself blocks and allows no background thread. */
PULSE_API pulse_status pulse_round_test(pulse_round *round, int *done);

/* Waits for the round's communication to end. After PULSE_OK, commit cannot fail on the host. If
 * the round has failed, here or in test, the buffers are free again and another round may begin;
 * until one does, commit repeats the error and abort is harmless. */
PULSE_API pulse_status pulse_round_wait(pulse_round *round);

/* Waits if need be, writes the results and ends the round. On failure nothing is written. */
PULSE_API pulse_status pulse_round_commit(pulse_round *round);

/* Ends the round with nothing written. If the ranks are still communicating, this waits until the
 * others have been told, and they get PULSE_ERROR_ABORTED. If it is too late for that, as it is
 * once this rank has voted, they may commit. The next round then reports it once, as
 * PULSE_ERROR_MISMATCH, unless this was an all-gather. NULL is ignored. */
PULSE_API pulse_status pulse_round_abort(pulse_round *round);

/* ---- Statistics ------------------------------------------------------------------------------ */

/* One round, as this rank saw it. Start from PULSE_STATS_INIT. An all-gather has no elements, and
 * all its time is in wait_seconds. */
typedef struct pulse_stats {
    size_t size;               /* set by PULSE_STATS_INIT */
    uint64_t elements;         /* in all tensors */
    uint64_t entries_sent;     /* elements that this rank selected */
    uint64_t entries_union;    /* elements that any rank selected */
    uint64_t bytes_sent;       /* given to the transport, the library's own framing included */
    uint64_t bytes_received;   /* taken from the transport, framing included */
    uint64_t dense_ring_bytes; /* what a rank sends in a dense ring: 8 * elements * (R - 1) / R */
    uint64_t workspace_bytes;  /* memory held for reuse */
    double residual_norm;      /* L2 norm of what was not sent, to 5 digits; 0 before commit */

    /* Wall-clock seconds. */
    double select_seconds; /* error feedback, the gate and theta's fingerprint */
    double encode_seconds; /* making packets */
    double decode_seconds; /* reading packets and adding them up */
    double wait_seconds;   /* the rest of the time until communication ended */
    double commit_seconds; /* writing the results */

    pulse_algorithm algorithm; /* the one that ran */
    int threads;
    /* A static string: "scalar", "avx2", "avx512" or "neon", or "cuda" after a CUDA call. */
    const char *isa;

    /* The network round trips that the protocol took one after another; TCP's own are not counted.
     * Over streams it is 1 for all-gather and 1.5 for split. It is one more each time that the
     * budget of bytes in flight ran out, as it may when a rank is late, and half more for
     * PULSE_CODEC_FAST on a GPU. Otherwise it is half the number of exchanges. */
    double round_trips;
    /* The link as the ranks have measured it, or 0 until they have. The round trip is to the
     * farthest rank from the most central one. The rate is between the slowest pair, and is only a
     * guess while rounds do not fill the link. */
    double link_round_trip_seconds;
    double link_bytes_per_second;
} pulse_stats;

#define PULSE_STATS_INIT                                                                           \
    {                                                                                              \
        sizeof(pulse_stats), 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, PULSE_ALGORITHM_AUTO, 0, NULL, \
            0, 0, 0                                                                                \
    }

/* Local. Gives the statistics of the last round whose communication this rank saw succeed. threads,
 * isa and workspace_bytes are read at the time of this call; the other fields are zero before the
 * first such round. */
PULSE_API pulse_status pulse_comm_get_stats(const pulse_comm *comm, pulse_stats *stats);

#ifdef __cplusplus
}
#endif

#endif
