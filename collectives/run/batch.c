#include "run/batch.h"

enum {
    AT_ONCE = 32,
    BYTES_AT_ONCE = 256 << 20 /* of bulky files, unless one has more */
};

static uint64_t bytes_of(const pl_request *request) {
    return request && request->is_bulky ? request->limit : 0;
}

bool pl_carry_out_batch(pl_client *client, pl_batch batch, pl_error *error) {
    pl_request *requests[AT_ONCE] = {0};
    uint64_t bytes = 0;
    for (size_t i = 0, started = 0; i < batch.count && error->status == PULSE_OK; i++) {
        for (; started < batch.count && started < i + AT_ONCE && bytes < BYTES_AT_ONCE; started++) {
            requests[started % AT_ONCE] = pl_submit(client, batch.make(batch.owner, started));
            bytes += bytes_of(requests[started % AT_ONCE]);
        }
        pl_error cause = {0};
        if (!pl_await(client, requests[i % AT_ONCE], &cause) && !pl_is_damage(&cause))
            pl_fail(error, cause.status, "%s", cause.text);
        else if (batch.take)
            batch.take(batch.owner, i, requests[i % AT_ONCE], error);
        bytes -= bytes_of(requests[i % AT_ONCE]);
        pl_release(requests[i % AT_ONCE]);
        requests[i % AT_ONCE] = NULL;
    }
    for (int i = 0; i < AT_ONCE; i++)
        pl_release(requests[i]);
    return error->status == PULSE_OK;
}
