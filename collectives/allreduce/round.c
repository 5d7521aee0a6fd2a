/* The public calls of a round, blocking and nonblocking. They drive an all-reduce's pipeline or an
 * all-gather, on the caller's thread or a background one, and then commit or abort. */
#include "allreduce/round.h"

#include <fenv.h>
#include <math.h>

#include "allreduce/state.h"
#include "allreduce/statistics.h"
#include "base/clock.h"
#include "base/interrupt.h"
#include "comm/agreement.h"
#include "comm/log.h"

/* Sets the default floating-point modes, in which the results are defined: keep subnormals, and
 * round to nearest. Returns the caller's modes, to be restored. */
static fenv_t enter_default_modes(void) {
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    return callers;
}

static pl_progress run_until_idle(pulse_round *round) {
    pl_allreduce *state = round->comm->allreduce;
    return round->is_allgather ? pl_gather_advance(&state->gather)
                               : pl_pipeline_advance(&state->pipeline);
}

static pl_progress run_to_end(pulse_round *round) {
    pl_progress progress;
    while ((progress = run_until_idle(round)) == PL_PENDING)
        pl_link_pause(&round->comm->channel.link, !atomic_load(&round->awaited));
    return progress;
}

static bool is_set(void *flag) {
    return atomic_load((atomic_bool *)flag);
}

static void *run_in_background(void *argument) {
    pulse_round *round = argument;
    pl_swap_interrupt_source((pl_interrupt_source){is_set, &round->comm->channel.link.interrupted});
    atomic_store(&round->progress, run_to_end(round));
    return NULL;
}

static pl_progress drive(pulse_round *round, bool wait) {
    if (wait)
        atomic_store(&round->awaited, true);
    if (round->in_background) {
        if (!wait && atomic_load(&round->progress) == PL_PENDING)
            return PL_PENDING;
        pthread_join(round->thread, NULL);
        round->in_background = false;
        return atomic_load(&round->progress);
    }
    fenv_t modes = enter_default_modes();
    pl_progress progress = wait ? run_to_end(round) : run_until_idle(round);
    fesetenv(&modes);
    return progress;
}

static void advance(pulse_round *round, bool wait) {
    if (round->comm->round_state != PL_COMMUNICATING)
        return;
    pulse_comm *comm = round->comm;
    pl_progress progress = drive(round, wait);
    if (progress == PL_ARRIVED) {
        comm->round_state = PL_READY;
        comm->allreduce->stats =
            round->is_allgather ? comm->allreduce->gather.stats : comm->allreduce->pipeline.stats;
    } else if (progress == PL_STOPPED) {
        comm->round_state = PL_FAILED;
        if (!round->is_allgather)
            pl_agree_on_round_number(comm);
        /* Free what this round allocated, so that it does not make a smaller round fail too. */
        if (comm->channel.error.status == PULSE_ERROR_MEMORY)
            pl_allreduce_release(comm->allreduce);
        if (!atomic_load(&comm->abort_asked))
            pl_log_failure(comm);
    }
}

static void accept_allgather(pulse_comm *comm, const pl_call *call) {
    if (call->lacks_round)
        pl_fail(&comm->channel.error, PULSE_ERROR_ARGUMENT, "rank %d: round is NULL",
                pulse_comm_rank(comm));
    pl_gather_begin(&comm->allreduce->gather, call->list, call->count);
    /* Buffers that were sized for another call would count against the limit. */
    if (comm->config.workspace_limit)
        pl_allreduce_release(comm->allreduce);
}

static void accept_allreduce(pulse_comm *comm, const pl_call *call) {
    pl_allreduce *state = comm->allreduce;
    const pl_tensors *tensors = &state->pipeline.round.tensors;
    size_t last_elements = tensors->elements;
    pl_error *error = &comm->channel.error;
    pl_gather_release(&state->gather);
    pl_workers_prepare(&state->workers, error);
    pl_backend *device = call->device_backend ? call->device_backend(comm, error) : NULL;
    pl_pipeline_begin(&state->pipeline, call, device ? device : state->host);
    if (error->status == PULSE_OK && !device && state->device)
        state->device->refuse_own_memory(state->device, tensors, error);
    /* Buffers that were sized for another round would count against the limit, and be of no use. */
    if (comm->config.workspace_limit && tensors->elements != last_elements)
        pl_allreduce_release_buffers(state);
}

static pulse_status open_round(pulse_comm *comm, const pl_call *call) {
    pulse_status status = pl_check_usable(comm);
    if (status != PULSE_OK)
        return status;
    fenv_t modes = enter_default_modes();
    atomic_store(&comm->abort_asked, false);
    comm->allreduce->round.is_allgather = call->is_allgather;
    /* A call that is refused leaves its error in the channel, to be reported on all ranks. */
    comm->channel.error = (pl_error){0};
    (call->is_allgather ? accept_allgather : accept_allreduce)(comm, call);
    fesetenv(&modes);
    comm->round_state = PL_COMMUNICATING;
    atomic_store(&comm->allreduce->round.awaited, false);
    atomic_store(&comm->allreduce->round.progress, PL_PENDING);
    return PULSE_OK;
}

pulse_status pl_run_round(pulse_comm *comm, pl_call call) {
    pulse_status status = open_round(comm, &call);
    return status == PULSE_OK ? pulse_round_commit(&comm->allreduce->round) : status;
}

pulse_status pl_begin_round(pulse_comm *comm, pl_call call, pulse_round **handle) {
    call.lacks_round = !handle;
    if (!handle)
        return pl_run_round(comm, call);
    pulse_status status = open_round(comm, &call);
    if (status != PULSE_OK) {
        /* Do not clear *handle if it is the round that is still open: it may be the only copy. */
        if (!comm || *handle != &comm->allreduce->round)
            *handle = NULL;
        return status;
    }
    pulse_round *round = &comm->allreduce->round;
    const pulse_transport *transport = &comm->channel.link.transport;
    round->in_background = (transport->flags & PULSE_TRANSPORT_ANY_THREAD) &&
                           pl_thread_start(&round->thread, run_in_background, round);
    if (!round->in_background && (comm->channel.uses_streams || transport->test)) {
        /* A yes cannot be taken back, and the caller may yet abort straight away. */
        comm->holds_vote = comm->channel.uses_streams;
        advance(round, false);
        comm->holds_vote = false;
    }
    *handle = round;
    return PULSE_OK;
}

pulse_status pulse_allreduce(const float *grad, float *out, const float *theta, float *residual,
                             size_t count, pulse_op op, pulse_comm *comm) {
    const pulse_allreduce_tensor tensor = {grad, out, theta, residual, count};
    return pl_run_round(comm, pl_allreduce_call(&tensor, 1, false, op));
}

pulse_status pulse_outer_step(float *theta, float *local, float *momentum, float *residual,
                              size_t count, float lr, float mu, pulse_comm *comm) {
    const pulse_outer_step_tensor tensor = {theta, local, momentum, residual, count};
    return pl_run_round(comm, pl_step_call(&tensor, 1, false, lr, mu));
}

pulse_status pulse_allreduce_list(const pulse_allreduce_tensor *tensors, size_t tensor_count,
                                  pulse_op op, pulse_comm *comm) {
    return pl_run_round(comm, pl_allreduce_call(tensors, tensor_count, true, op));
}

pulse_status pulse_outer_step_list(const pulse_outer_step_tensor *tensors, size_t tensor_count,
                                   float lr, float mu, pulse_comm *comm) {
    return pl_run_round(comm, pl_step_call(tensors, tensor_count, true, lr, mu));
}

pulse_status pulse_allreduce_begin(const pulse_allreduce_tensor *tensors, size_t tensor_count,
                                   pulse_op op, pulse_comm *comm, pulse_round **round) {
    return pl_begin_round(comm, pl_allreduce_call(tensors, tensor_count, true, op), round);
}

pulse_status pulse_outer_step_begin(const pulse_outer_step_tensor *tensors, size_t tensor_count,
                                    float lr, float mu, pulse_comm *comm, pulse_round **round) {
    return pl_begin_round(comm, pl_step_call(tensors, tensor_count, true, lr, mu), round);
}

pulse_status pulse_allgather_begin(const void *data, size_t size, pulse_comm *comm,
                                   pulse_round **round) {
    return pl_begin_round(comm, (pl_call){.is_allgather = true, .list = data, .count = size},
                          round);
}

const void *pulse_comm_gathered(const pulse_comm *comm, int rank, size_t *size) {
    pl_span bytes = comm ? pl_gather_result(&comm->allreduce->gather, rank) : (pl_span){0};
    if (size)
        *size = bytes.size;
    return bytes.data;
}

static pulse_status check_open(const pulse_round *round) {
    if (!round)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "round is NULL");
    if (round->comm->round_state == PL_IDLE)
        return pl_refuse(PULSE_ERROR_STATE, "rank %d: the round was already committed or aborted",
                         pulse_comm_rank(round->comm));
    return PULSE_OK;
}

static pulse_status test_or_wait(pulse_round *round, bool wait) {
    pulse_status status = check_open(round);
    if (status != PULSE_OK)
        return status;
    advance(round, wait);
    return round->comm->round_state == PL_FAILED ? pl_report(&round->comm->channel.error)
                                                 : PULSE_OK;
}

pulse_status pulse_round_test(pulse_round *round, int *done) {
    if (!done)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "done is NULL");
    pulse_status status = test_or_wait(round, false);
    *done = status != PULSE_OK || round->comm->round_state == PL_READY;
    return status;
}

pulse_status pulse_round_wait(pulse_round *round) {
    return test_or_wait(round, true);
}

static pulse_status commit_allgather(pulse_round *round) {
    round->comm->allreduce->gather.is_committed = true;
    round->comm->round_state = PL_IDLE;
    pl_log_allgather(round->comm);
    return PULSE_OK;
}

static pulse_status commit_allreduce(pulse_round *round) {
    pulse_comm *comm = round->comm;
    pl_backend *backend = comm->allreduce->pipeline.backend;
    fenv_t modes = enter_default_modes();
    double start = pl_now();
    double squares = 0;
    pl_error error = {0};
    /* Disable interrupts, which would leave the results half written. */
    pl_interrupt_source source = pl_swap_interrupt_source((pl_interrupt_source){0});
    bool written = backend->commit(backend, &squares, &error);
    pl_swap_interrupt_source(source);
    if (written) {
        comm->allreduce->stats.residual_norm = sqrt(squares);
        comm->allreduce->stats.commit_seconds = pl_now() - start;
        comm->rounds_committed++;
        comm->round_state = PL_IDLE;
        pl_log_commit(comm);
    } else if (error.status != PULSE_ERROR_STATE) {
        comm->channel.error = error;
        comm->channel.broken = true;
        comm->round_state = PL_FAILED;
    }
    fesetenv(&modes);
    return pl_report(&error);
}

pulse_status pulse_round_commit(pulse_round *round) {
    pulse_status status = test_or_wait(round, true);
    if (status != PULSE_OK)
        return status;
    return round->is_allgather ? commit_allgather(round) : commit_allreduce(round);
}

pulse_status pulse_round_abort(pulse_round *round) {
    if (!round)
        return PULSE_OK;
    pulse_status status = check_open(round);
    if (status != PULSE_OK)
        return status;
    pulse_comm *comm = round->comm;
    bool had_failed = comm->round_state == PL_FAILED;
    if (comm->round_state == PL_COMMUNICATING) {
        atomic_store(&comm->abort_asked, true);
        advance(round, true);
    }
    comm->round_state = PL_IDLE;
    return comm->channel.broken && !had_failed ? pl_report(&comm->channel.error) : PULSE_OK;
}
