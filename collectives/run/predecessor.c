/* Offers that an earlier process of the site has left standing, and that are not of this one's
 * work. A round takes only one update of a site, which makes its others void. */
#include <stdlib.h>

#include "run/tasks.h"

/* Finds the latest such offer to the round that is `ahead` after the site's next. */
static bool find_offer(pulse_run *run, uint64_t ahead, pl_offer *latest, pl_error *error) {
    const int fragment = pl_fragment_after(&run->manifest, run->progress.count + ahead);
    const pl_path folder = pl_offers_folder(run->progress.applied + 1 + ahead);
    json_t *files = pl_carry_out(&run->client, (pl_request){PL_LIST, folder}, error);
    const pl_peer *self = run->member.self;
    *latest = (pl_offer){0};
    for (size_t i = 0; i < json_array_size(files); i++) {
        const char *name = json_string_value(json_array_get(files, i));
        pl_offer offer;
        if (pl_read_offer_path(pl_make_path("%s/%s", folder.text, name).text, &offer) &&
            pl_has_update(&offer) && offer.tag == self->tag && !pl_is_own(run, &offer) &&
            offer.place.basis >= PL_MAX(self->taken[fragment], run->member.inbox.least_basis) &&
            !pl_is_covered(&offer, latest->process, latest->serial))
            *latest = offer;
    }
    json_decref(files);
    return latest->process > 0;
}

/* Such an offer has the checkpoint's unsent work. Forgetting that now, and not when a round takes
 * the offer, keeps the training in between. */
pl_task pl_plan_forgetting(pulse_run *run, pl_rank_message *order, pl_error *error) {
    pl_progress *progress = &run->progress;
    pl_fragments forgotten = 0;
    for (uint64_t i = 0; i < (uint64_t)run->manifest.fragments && error->status == PULSE_OK; i++) {
        const int fragment = pl_fragment_after(&run->manifest, progress->count + i);
        if (progress->inherited & pl_only(fragment) && find_offer(run, i, &(pl_offer){0}, error)) {
            forgotten |= pl_only(fragment);
            progress->unsent[fragment] = progress->fresh[fragment] = 0;
        }
    }
    progress->inherited &= ~forgotten;
    return pl_put(order->head, "forgotten", pl_hex(forgotten)) || pl_no_memory(error) ? PL_FORGET
                                                                                      : PL_NO_TASK;
}

bool pl_do_forget(pulse_run *run, const pl_rank_message *order, pl_rank_message *result,
                  pl_error *error) {
    (void)result;
    return pl_forget_work(run, pl_hex_in(order->head, "forgotten"), error);
}

static void drop_adopted(pulse_run *run) {
    for (int i = 0; i < PL_MOST_FRAGMENTS; i++) {
        pl_drop_file(run->adopted[i]);
        run->adopted[i] = NULL;
    }
}

/* Leaves the file held in run->adopted, if there is one and it is valid. */
static void fetch_offer(pulse_run *run, uint64_t ahead, pl_error *error) {
    const int fragment = pl_fragment_after(&run->manifest, run->progress.count + ahead);
    pl_offer offer;
    if (!find_offer(run, ahead, &offer, error) || offer.process >= run->member.process ||
        run->progress.inherited & pl_only(fragment))
        return;
    pl_held_file *file = pl_hold_file(&run->log, pl_update_path(&offer), true);
    pl_tick(&run->client);
    while (file && file->state != PL_READY && file->state != PL_UNREADABLE &&
           pl_wait(&run->client, error))
        continue;
    if (file && file->state == PL_READY &&
        pl_count_in(file->header, "fragment") == (uint64_t)fragment)
        run->adopted[fragment] = file;
    else
        pl_drop_file(file);
}

/* A site that leaves cannot offer again, so it adds such offers to its own work, and sends both as
 * one. It must have applied every round. */
pl_task pl_plan_adopting(pulse_run *run, pl_rank_message *order, pl_error *error) {
    pl_fragments adopted = 0;
    drop_adopted(run);
    for (uint64_t i = 0; i < (uint64_t)run->manifest.fragments && error->status == PULSE_OK; i++)
        fetch_offer(run, i, error);
    for (int i = 0; i < run->manifest.fragments; i++) {
        if (run->adopted[i] && pl_add_sections(&order->parts, run->adopted[i], error)) {
            order->parts.count--; /* its buffers */
            adopted |= pl_only(i);
        }
    }
    if (adopted && run->progress.applied == run->log.head &&
        (pl_put(order->head, "adopted", pl_hex(adopted)) || pl_no_memory(error)))
        return PL_ADOPT;
    order->parts.count = 0;
    drop_adopted(run);
    return adopted ? PL_WAIT : PL_NO_TASK;
}

/* Rebasing adds what was taken to the weights. Between two changes of sign, it subtracts that. */
bool pl_do_adopt(pulse_run *run, const pl_rank_message *order, pl_rank_message *result,
                 pl_error *error) {
    (void)result;
    pl_model *model = &run->model;
    const pl_fragments adopted = pl_hex_in(order->head, "adopted");
    pulse_update *updates = calloc(order->parts.count + 1, sizeof *updates);
    if (!updates)
        return pl_no_memory(error);
    for (size_t i = 0; i < order->parts.count; i++)
        updates[i] = (pulse_update){order->parts.items[i].data, order->parts.items[i].size};
    for (size_t i = 0; i < model->count; i++) {
        const pl_declared *tensor = &run->manifest.tensors[i];
        model->chosen[i] =
            adopted & pl_only(tensor->fragment) ? model->shards[i] : pl_empty_shard(tensor);
    }
    pl_note_written(run, adopted);
    for (size_t turn = 0; turn < 2 && error->status == PULSE_OK; turn++)
        pl_succeeds(pulse_rebase(model->given->updater, model->chosen, model->count, NULL, -1,
                                 updates, turn * order->parts.count),
                    error);
    free(updates);
    return error->status == PULSE_OK;
}

bool pl_conclude_adopt(pulse_run *run, pl_error *error) {
    (void)error;
    pl_progress *progress = &run->progress;
    for (int i = 0; i < run->manifest.fragments; i++) {
        if (!run->adopted[i])
            continue;
        const json_t *header = run->adopted[i]->header;
        const uint64_t steps = pl_count_in(json_object_get(header, "report"), "inner_steps");
        progress->unsent[i] += PL_MAX(steps, 1);
        progress->fresh[i] += PL_MAX(steps, 1);
        progress->inherited |= pl_only(i);
        const pl_offer offer = {.process = pl_count_in(header, "process"),
                                .serial = pl_count_in(header, "serial")};
        if (offer.process != progress->lineage[0][0])
            memmove(progress->lineage[1], progress->lineage[0],
                    sizeof progress->lineage - sizeof progress->lineage[0]);
        else if (offer.serial < progress->lineage[0][1])
            continue;
        progress->lineage[0][0] = offer.process;
        progress->lineage[0][1] = offer.serial;
    }
    drop_adopted(run);
    run->call.has_looked_around = true;
    return true;
}
