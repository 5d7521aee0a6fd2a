#include "sync/desk.h"

#include <stdlib.h>

typedef struct jobs {
    pulse_sync *sync;
    pl_desk_job job;
    void *context;
} jobs;

static void run_job(void *context, size_t job, int thread) {
    const jobs *all = context;
    all->job(all->context, &all->sync->desks[thread], job);
}

void pl_at_desks(pulse_sync *sync, size_t count, pl_desk_job job, void *context) {
    pl_pool_run(sync->pool, count, run_job, &(jobs){sync, job, context});
}

uint64_t pl_chunk_share(const pl_kernels *kernels, const uint8_t *elements, size_t size,
                        size_t chunk) {
    uint64_t sum = 0;
    for (size_t at = 0; at < size; at += PL_BLOCK_BYTES) {
        uint64_t hash = kernels->hash(elements + at, PL_MIN(pl_padded(size - at), PL_BLOCK_BYTES));
        sum += pl_block_share(kernels, hash, chunk, at / PL_BLOCK_BYTES);
    }
    return sum;
}

static void set_record(const pl_desk *desk, pl_piece *piece, pl_coding coding, size_t size) {
    piece->record.coding = coding;
    piece->record.size = (uint32_t)size;
    piece->record.check = desk->kernels->hash(piece->bytes, size);
}

bool pl_code_steps(pl_desk *desk, const pl_changes *changes, pl_piece *piece) {
    size_t size = pl_write_steps(changes, desk->spare, piece->bytes, piece->size + 4);
    if (size > 0)
        set_record(desk, piece, PL_STEPS, size);
    /* Where most elements have changed, they may all have become alike. */
    return size > 0 && (size < piece->size / 16 || changes->count < piece->count / 4);
}

void pl_code_whole(pl_desk *desk, const uint8_t *elements, pl_piece *piece) {
    bool first = piece->record.coding != PL_STEPS;
    uint8_t *out = first ? piece->bytes : desk->coded;
    size_t size = pl_write_whole(&desk->whole, elements, piece->count, piece->layout.width, out);
    if (!first && size >= piece->record.size)
        return;
    if (!first)
        memcpy(piece->bytes, out, size);
    set_record(desk, piece, PL_WHOLE, size);
}

bool pl_decode_steps(pl_desk *desk, const pl_part *part, size_t chunk, pl_changes *changes,
                     pl_error *error) {
    const pl_record *record = &part->records[chunk];
    const uint8_t *bytes = pl_read_record(part, chunk, desk->coded, error);
    changes->count = record->changed;
    return bytes && pl_read_steps((pl_span){bytes, record->size}, desk->spare, changes);
}

bool pl_decode_whole(pl_desk *desk, const pl_part *part, size_t chunk, uint8_t *elements,
                     pl_error *error) {
    size_t size = pl_chunk_bytes(part, chunk);
    size_t width = pl_layout_of(part->dtype).width;
    const uint8_t *bytes = pl_read_record(part, chunk, desk->coded, error);
    memset(elements + size, 0, pl_padded(size) - size);
    return bytes && pl_read_whole(&desk->whole, (pl_span){bytes, part->records[chunk].size},
                                  size / width, width, elements);
}

pl_list *pl_make_list(const pl_piece *piece) {
    pl_list *list = &piece->pair->lists[piece->chunk];
    size_t count = piece->record.changed;
    list->places = malloc(count * (sizeof *list->places + piece->layout.width) + 1);
    if (!list->places)
        return NULL;
    list->values = (uint8_t *)(list->places + count);
    return list;
}
