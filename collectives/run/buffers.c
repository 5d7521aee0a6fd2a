#include "run/buffers.h"

#include <math.h>
#include <stdlib.h>

static bool is_in_range(float value) {
    return fabsf(value) < 0x1p100F;
}

bool pl_init_buffers(pl_buffers *buffers, const pl_manifest *manifest, const pl_model *model,
                     pl_error *error) {
    if (!(buffers->shared = calloc(manifest->buffer_elements + 1, 2 * sizeof(float))))
        return pl_no_memory(error);
    buffers->base = buffers->shared + manifest->buffer_elements;
    pl_read_buffers(buffers, manifest, model);
    memcpy(buffers->shared, buffers->base, manifest->buffer_elements * sizeof(float));
    return true;
}

void pl_free_buffers(pl_buffers *buffers) {
    free(buffers->shared);
    *buffers = (pl_buffers){0};
}

void pl_read_buffers(pl_buffers *buffers, const pl_manifest *manifest, const pl_model *model) {
    for (size_t i = 0; i < manifest->buffer_count; i++)
        if (manifest->buffers[i].count > 0)
            memcpy(buffers->base + manifest->buffers[i].first, model->buffers[i]->shard.local,
                   manifest->buffers[i].count * sizeof(float));
}

static float value_in(pl_span values, size_t index) {
    return pl_float(pl_load32(values.data + index * sizeof(float)));
}

/* A value that is out of range counts as the first that is not, so that it cannot spread. */
static float mean_at(const float *scales, const pl_span *values, size_t count, size_t index) {
    size_t first = 0;
    while (first < count && !is_in_range(value_in(values[first], index)))
        first++;
    if (first == count)
        return value_in(values[0], index);
    float sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += scales[i] *
               value_in(values[is_in_range(value_in(values[i], index)) ? i : first], index);
    return sum / (float)count;
}

void pl_average_buffers(pl_buffers *buffers, const pl_manifest *manifest, const float *scales,
                        const pl_span *values, size_t count) {
    for (size_t i = 0; i < manifest->buffer_count; i++) {
        const pl_declared *buffer = &manifest->buffers[i];
        const size_t start = buffer->first * sizeof(float);
        bool differ = false;
        bool has_weight = false;
        for (size_t k = 0; k < count; k++) {
            differ |= memcmp(values[k].data + start, values[0].data + start,
                             buffer->count * sizeof(float)) != 0;
            has_weight |= scales[k] > 0;
        }
        /* A constant is not worn down by rounding. */
        for (size_t k = buffer->first; k < buffer->first + buffer->count; k++)
            buffers->shared[k] =
                differ && has_weight ? mean_at(scales, values, count, k) : value_in(values[0], k);
    }
}

/* A sum, such as a router's bias, must keep what was added to it while the round was open. In a
 * running variance that change can outweigh the mean, so a buffer that has no negative values
 * takes the mean alone wherever the result would be one. */
void pl_write_buffers(pl_buffers *buffers, const pl_manifest *manifest, const pl_model *model) {
    for (size_t i = 0; i < manifest->buffer_count; i++) {
        const pl_declared *buffer = &manifest->buffers[i];
        const float *mean = buffers->shared + buffer->first;
        float *base = buffers->base + buffer->first;
        float *own = model->buffers[i]->shard.local;
        bool has_negative = false;
        for (size_t k = 0; k < buffer->count; k++)
            has_negative |= mean[k] < 0 || base[k] < 0 || own[k] < 0;
        for (size_t k = 0; k < buffer->count; k++) {
            const float moved = mean[k] + (own[k] - base[k]);
            const bool keeps_change =
                own[k] != base[k] && is_in_range(moved) && (has_negative || moved >= 0);
            base[k] = own[k] = keeps_change ? moved : mean[k];
        }
    }
}
