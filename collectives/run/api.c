/* Entry points of pulseloco_run.h. */
#include <fenv.h>
#include <math.h>
#include <stdlib.h>

#include "kernels/local_settings.h"
#include "run/join.h"
#include "run/tasks.h"
#include "run/threads.h"
#include "sync/checkpoint.h"
#include "update/upkeep.h"

enum {
    MOST_METRICS = 64,
    LONGEST_METRIC = 64
};

/* Threads start with their maker's floating-point modes, and a round's numbers must not depend on
 * the caller's. */
static fenv_t set_default_modes(void) {
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    return callers;
}

pulse_status pulse_run_check(const char *url, const char *site, const pulse_run_config *config) {
    pl_error error = {0};
    pulse_run *run = NULL;
    pl_check_run(url, site, config, &pl_thread_engine, &run, &error);
    pulse_run_destroy(run);
    return pl_report(&error);
}

pulse_status pulse_run_join(const char *url, const char *site, const pulse_run_config *config,
                            const pulse_run_model *model, pulse_comm *comm, pulse_run **run) {
    if (!run)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "run is NULL");
    pl_error error = {0};
    const fenv_t modes = set_default_modes();
    if (!pl_join_run(url, site, config, model, comm, &pl_thread_engine, run, &error)) {
        pulse_run_destroy(*run);
        *run = NULL;
    }
    fesetenv(&modes);
    return pl_report(&error);
}

static pulse_status check_usable(const pulse_run *run) {
    return run ? pl_report(&run->fatal) : pl_refuse(PULSE_ERROR_ARGUMENT, "run is NULL");
}

static void end_call(pulse_run *run) {
    pl_lock(&run->client);
    run->returned_at = pl_clock(&run->client);
    run->idle_seconds += run->returned_at - run->call.began;
    run->member.is_finishing = run->member.is_done = run->member.is_leaving = false;
    pl_unlock(&run->client);
}

pulse_status pulse_run_count_step(pulse_run *run, int *is_due) {
    const pulse_status status = check_usable(run);
    if (status != PULSE_OK)
        return status;
    pl_error error = {0};
    pl_task task = PL_NO_TASK;
    if (!is_due || run->config.every == 0) {
        pl_fail(&error, PULSE_ERROR_ARGUMENT,
                is_due ? "counting steps needs `every`" : "is_due is NULL");
    } else if (run->ranks.rank == 0) {
        pl_lock(&run->client);
        pl_begin_call(run, PULSE_RUN_AS_DUE, false);
        pl_count_inner_step(run);
        if (pl_check_health(run, &error))
            task = pl_plan_task(run, NULL, &error);
        pl_unlock(&run->client);
    }
    pl_share_order(run, task, (pl_rank_message){0}, &error);
    if (is_due)
        *is_due = pl_count_in(run->ranks.messages[0].head, "task") != PL_NO_TASK;
    end_call(run);
    return pl_report(&error);
}

static void reset_report(pulse_run *run) {
    pulse_run_report *report = &run->report;
    memset(run->written, 0, run->model.count);
    report->rounds = 0;
    if (!run->has_reported)
        return;
    run->reported_sent += report->bytes_sent;
    run->reported_received += report->bytes_received;
    report->elements = report->entries_sent = 0;
    report->residual_norm = report->select_seconds = report->apply_seconds = 0;
}

/* With the lock. */
static void count_overhead(pulse_run *run, double seconds) {
    const double since = pl_clock(&run->client) - run->joined_at;
    run->idle_seconds = fmin(run->idle_seconds + fmax(seconds, 0), since);
}

pulse_status pulse_run_advance(pulse_run *run, const pulse_run_model *model,
                               pulse_run_action action) {
    const pulse_status status = check_usable(run);
    if (status != PULSE_OK)
        return status;
    pl_error error = {0};
    const fenv_t modes = set_default_modes();
    reset_report(run);
    if ((unsigned)action > PULSE_RUN_LEAVE)
        pl_fail(&error, PULSE_ERROR_ARGUMENT, "action is %d, which is none", (int)action);
    else
        pl_bind_model(&run->model, model, &run->manifest, &error);
    if (pl_agree(&run->ranks, &error)) {
        pl_lock(&run->client);
        if (run->ranks.rank == 0) {
            count_overhead(run, model->overhead_seconds);
            pl_begin_call(run, action, model->has_trained);
        }
        pl_unlock(&run->client);
        pl_run_tasks(run, &error);
        end_call(run);
    }
    run->has_reported = run->report.rounds > 0;
    if (error.status == PULSE_OK && action >= PULSE_RUN_FINISH) {
        pl_fail(&run->fatal, PULSE_ERROR_STATE, "this site has left the run");
        pl_lock(&run->client);
        run->client.on_tick = NULL;
        pl_unlock(&run->client);
    }
    fesetenv(&modes);
    return pl_report(&error);
}

pulse_status pulse_run_record(pulse_run *run, const char *name, double value) {
    if (!run || !name)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "run or name is NULL");
    run->metrics = run->metrics ? run->metrics : json_object();
    const json_t *sums = json_object_get(run->metrics, name);
    if (!name[0] || strlen(name) > LONGEST_METRIC ||
        (!sums && json_object_size(run->metrics) == MOST_METRICS))
        return pl_refuse(PULSE_ERROR_ARGUMENT,
                         "an update can have %d metrics, with names of 1 to %d bytes; \"%.80s\" "
                         "does not fit",
                         MOST_METRICS, LONGEST_METRIC, name);
    const double sum = json_number_value(json_array_get(sums, 0)) + value;
    const double count = json_number_value(json_array_get(sums, 1)) + 1;
    if (fabs(sum) < 1e300 && !pl_put(run->metrics, name, json_pack("[ff]", sum, count)))
        return pl_refuse(PULSE_ERROR_ARGUMENT, "a metric's name is not UTF-8, or memory is short");
    return pl_report(&(pl_error){0});
}

const pulse_run_report *pulse_run_get_report(const pulse_run *run) {
    return run ? &run->report : NULL;
}

void pulse_run_destroy(pulse_run *run) {
    if (!run)
        return;
    pl_close_client(&run->client);
    pl_free_jump(&run->jump);
    pl_free_member(&run->member);
    pl_free_log(&run->log);
    pl_free_snapshot_writer(&run->writer);
    pl_free_loaded_snapshot(&run->loaded);
    pl_free_buffers(&run->buffers);
    pl_free_model(&run->model);
    pl_free_manifest(&run->manifest);
    pl_free_ranks(&run->ranks);
    json_decref(run->metrics);
    json_decref(run->being_written);
    free(run->written);
    free(run->state);
    free(run->last_round);
    free(run->site);
    free(run);
}

static const char *read_slice(const pulse_slice *slice, pl_block *block) {
    const pulse_tensor *tensor = &slice->tensor;
    *block = (pl_block){1, {tensor->count}, {0}, {tensor->count}};
    if (slice->strides || tensor->ndim > PL_BLOCK_DIMENSIONS || tensor->dtype > PULSE_BOOL ||
        tensor->dtype < PULSE_BF16 || (tensor->count > 0 && !tensor->data))
        return "it has strides, too many dimensions, a wrong type or no data";
    if (slice->offsets && (!tensor->shape || !slice->whole_shape))
        return "it has offsets, and so needs both shapes";
    for (int i = 0; slice->offsets && i < tensor->ndim; i++) {
        block->ndim = i + 1;
        block->whole[i] = slice->whole_shape[i];
        block->offsets[i] = slice->offsets[i];
        block->shape[i] = tensor->shape[i];
    }
    const char *fault = pl_block_fault(block);
    return fault || pl_block_count(block) == tensor->count ? fault : "its count is not its shape's";
}

pulse_status pulse_slice_digest(const pulse_slice *slice, uint64_t *digest) {
    pl_block block;
    const char *fault = slice && digest ? read_slice(slice, &block) : "it or the digest is NULL";
    if (fault)
        return pl_refuse(PULSE_ERROR_ARGUMENT, "the slice cannot be hashed: %s", fault);
    pl_error error = {0};
    int threads = 1;
    const pl_kernels *kernels = pl_local_settings(&threads, &error);
    if (kernels)
        *digest = pl_digest_block(kernels, &block, slice->tensor.data,
                                  pl_layout_of(slice->tensor.dtype).width);
    return pl_report(&error);
}
