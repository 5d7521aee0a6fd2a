#include "heap.h"

#include <stdlib.h>

#include "base/bytes.h"
#include "base/sized_struct.h"
#include "queue.h"

enum {
    GRANULARITY =
        256, /* so that a warp's accesses do not straddle more cache lines than they must */
    MIN_BLOCK = 64 << 10
};

typedef struct pl_block {
    struct pl_block *next;
    uint8_t *data;
    size_t size;
    size_t taken;
    bool used;
} block;

bool pl_read_allocator(const pulse_cuda_allocator *given, const char *prefix,
                       pulse_cuda_allocator *allocator, pl_error *error) {
    *allocator = (pulse_cuda_allocator)PULSE_CUDA_ALLOCATOR_INIT;
    if (!given)
        return true;
    if (!PL_CHECK_SIZE(given, PULSE_CUDA_ALLOCATOR_INIT, error))
        return false;
    *allocator = *given;
    return (given->allocate && given->release) ||
           pl_fail(error, PULSE_ERROR_ARGUMENT, "%sthe allocator's %s is NULL", prefix,
                   given->allocate ? "release" : "allocate");
}

static void deallocate(const pl_heap *heap, void *data, size_t size) {
    const pl_source *source = heap->source;
    pl_error ignored = {0};
    if (heap->pinned)
        pl_cuda_worked(cudaFreeHost(data), "", 0, &ignored);
    else if (source->allocator.release)
        source->allocator.release(source->allocator.context, data, size, source->device);
    else
        pl_cuda_worked(cudaFree(data), "", 0, &ignored);
}

static void *allocate(const pl_heap *heap, size_t size, cudaStream_t stream, pl_error *error) {
    const pl_source *source = heap->source;
    int rank = source->workspace->rank;
    void *data = NULL;
    pl_error cause = {0};
    if (heap->pinned)
        pl_cuda_worked(cudaHostAlloc(&data, size, cudaHostAllocPortable | cudaHostAllocMapped),
                       "cudaHostAlloc", rank, &cause);
    else if (source->allocator.allocate)
        data = source->allocator.allocate(source->allocator.context, size, source->device, stream);
    else
        pl_cuda_worked(cudaMalloc(&data, size), "cudaMalloc", rank, &cause);

    if (cause.status == PULSE_ERROR_DEVICE) {
        pl_fail(error, cause.status, "%s", cause.text);
    } else if (cause.status != PULSE_OK || !data) {
        pl_fail(error, PULSE_ERROR_MEMORY, "rank %d: out of %s memory, allocating %zu bytes", rank,
                heap->pinned ? "pinned" : "device", size);
    } else if ((uintptr_t)data % 16 != 0) {
        deallocate(heap, data, size);
        pl_fail(error, PULSE_ERROR_ARGUMENT,
                "rank %d: the allocator gave memory that is not aligned to 16 bytes", rank);
    } else {
        return data;
    }
    return NULL;
}

static pl_workspace *account_of(const pl_heap *heap) {
    return heap->is_in_flight ? heap->source->in_flight : heap->source->workspace;
}

static block *add_block(pl_heap *heap, size_t size, cudaStream_t stream, pl_error *error) {
    pl_workspace *workspace = account_of(heap);
    /* Sizes depend on the data, so leave room for the next round's to be larger, unless the
     * workspace has a limit. */
    size = PL_MAX(heap->source->workspace->limit ? size : size + size / 4, MIN_BLOCK);
    if (!pl_workspace_charge(workspace, size, workspace->limit, error))
        return NULL;
    block *added = calloc(1, sizeof *added);
    if (added && (added->data = allocate(heap, size, stream, error))) {
        added->size = size;
        heap->grown = true;
        return added;
    }
    pl_fail(error, PULSE_ERROR_MEMORY, "rank %d: out of memory", workspace->rank);
    pl_workspace_refund(workspace, size);
    free(added);
    return NULL;
}

static size_t rounded_size(size_t size) {
    return pl_ceil_div(size, GRANULARITY) * GRANULARITY;
}

/* Returns the link to the first block with room for `size` bytes, or else the NULL link that ends
 * the list. */
static block **find_room(pl_heap *heap, size_t size) {
    block **link = &heap->blocks;
    while (*link && rounded_size(size) > (*link)->size - (*link)->taken)
        link = &(*link)->next;
    return link;
}

bool pl_heap_has_room(pl_heap *heap, size_t size) {
    return *find_room(heap, size) != NULL;
}

void *pl_heap_take(pl_heap *heap, size_t size, cudaStream_t stream, pl_error *error) {
    size = rounded_size(size);
    block **link = find_room(heap, size);
    if (!*link && !(*link = add_block(heap, size, stream, error)))
        return NULL;
    block *found = *link;
    found->used = true;
    found->taken += size;
    return found->data + found->taken - size;
}

void pl_heap_reset(pl_heap *heap) {
    for (block *each = heap->blocks; each; each = each->next)
        each->taken = 0;
}

static void remove_block(pl_heap *heap, block **link) {
    block *removed = *link;
    *link = removed->next;
    pl_workspace_refund(account_of(heap), removed->size);
    free(removed);
}

static void free_block(pl_heap *heap, block **link) {
    deallocate(heap, (*link)->data, (*link)->size);
    remove_block(heap, link);
}

void pl_heap_trim(pl_heap *heap) {
    for (block **link = &heap->blocks; *link;) {
        if (heap->grown && !(*link)->used) {
            free_block(heap, link);
        } else {
            (*link)->used = false;
            link = &(*link)->next;
        }
    }
    heap->grown = false;
}

void pl_heap_release(pl_heap *heap) {
    while (heap->blocks)
        free_block(heap, &heap->blocks);
}

void pl_heap_abandon(pl_heap *heap) {
    while (heap->blocks)
        remove_block(heap, &heap->blocks);
}
