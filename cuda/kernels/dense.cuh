/* How a warp reads and writes its warp tile of the caller's arrays, a row at a time. */
#ifndef PL_CUDA_DENSE_CUH
#define PL_CUDA_DENSE_CUH

#include "kernels/warp_tile.cuh"

typedef enum access_kind {
    BY_VECTOR, /* the warp tile lies in one tensor, whose arrays allow 16-byte accesses */
    BY_FLOAT,  /* it lies in one tensor, with an array that is not 16-byte aligned */
    BY_SEARCH  /* it crosses a tensor's end, so each element's tensor must be found */
} access_kind;

typedef struct dense_tile {
    access_kind access;
    const pl_gpu_tensor *tensor;  /* of the warp tile's first element */
    float *starts[PL_GPU_ARRAYS]; /* where this lane's first element would lie in that tensor */
} dense_tile;

/* Calls function(dense, ...) with dense.access as a constant. Each kind then gets code of its own,
 * in which no branch stands between one load and the next. */
#define WITH_CONSTANT_ACCESS(function, dense, ...)                                                 \
    ((dense).access == BY_VECTOR  ? function(with_access(dense, BY_VECTOR), __VA_ARGS__)           \
     : (dense).access == BY_FLOAT ? function(with_access(dense, BY_FLOAT), __VA_ARGS__)            \
                                  : function(with_access(dense, BY_SEARCH), __VA_ARGS__))

PL_DEVICE dense_tile with_access(dense_tile dense, access_kind access) {
    dense.access = access;
    return dense;
}

PL_DEVICE const pl_gpu_tensor *find_tensor(const pl_geometry *geometry, warp_tile own) {
    unsigned low = geometry->first_tensors[own.chunk];
    unsigned high = geometry->first_tensors[own.chunk + 1];
    while (low < high) {
        unsigned middle = low + (high - low) / 2;
        if (geometry->tensors[middle].end <= own.first)
            low = middle + 1;
        else
            high = middle;
    }
    return geometry->tensors + low;
}

PL_DEVICE dense_tile find_dense(const pl_geometry *geometry, warp_tile own) {
    dense_tile dense;
    dense.tensor = find_tensor(geometry, own);
    uint64_t skipped = (own.first - dense.tensor->first + offset_of(own, 0)) * sizeof(float);
    uintptr_t all_bits = skipped;
    PL_UNROLL
    for (unsigned array = 0; array < PL_GPU_ARRAYS; array++) {
        /* Use integer arithmetic, since the array is NULL if the round does not have it. */
        uintptr_t start = (uintptr_t)dense.tensor->arrays[array];
        dense.starts[array] = (float *)(start + skipped); /* NOLINT(performance-no-int-to-ptr) */
        all_bits |= start + skipped;
    }
    dense.access = own.first + own.size > dense.tensor->end ? BY_SEARCH
                   : all_bits % sizeof(float4) != 0         ? BY_FLOAT
                                                            : BY_VECTOR;
    return dense;
}

/* Returns the first tensor, from `tensor` onwards, that ends after an element. */
PL_DEVICE const pl_gpu_tensor *search_tensor(const pl_gpu_tensor *tensor, uint64_t element) {
    while (element >= tensor->end)
        tensor++;
    return tensor;
}

/* The tensor of a lane's four elements of a row, if every tensor starts at a word. Padding may get
 * the next one. */
PL_DEVICE const pl_gpu_tensor *tensor_of_row(const dense_tile *dense, warp_tile own, unsigned row) {
    return dense->access == BY_SEARCH
               ? search_tensor(dense->tensor, own.first + offset_of(own, 4 * row))
               : dense->tensor;
}

/* Returns an element's address, searching from `tensor` onwards, or NULL for padding. */
PL_DEVICE float *search_element(const pl_gpu_tensor *tensor, unsigned array, uint64_t element) {
    tensor = search_tensor(tensor, element);
    bool exists = tensor->arrays[array] && element >= tensor->first;
    return exists ? tensor->arrays[array] + (element - tensor->first) : NULL;
}

PL_DEVICE void load_vector(const float *from, float *four) {
    float4 vector = __ldcs((const float4 *)from);
    four[0] = vector.x;
    four[1] = vector.y;
    four[2] = vector.z;
    four[3] = vector.w;
}

PL_DEVICE void store_vector(float *to, const float *four) {
    __stcs((float4 *)to, make_float4(four[0], four[1], four[2], four[3]));
}

/* Loads a lane's four elements of a row. Padding reads as zeros. */
PL_DEVICE void load_row(const dense_tile *dense, unsigned array, warp_tile own, unsigned row,
                        float *four) {
    clear(four, 4);
    if (!has_row(own, row))
        return;
    if (dense->access == BY_VECTOR) {
        load_vector(dense->starts[array] + row * PL_ROW, four);
        return;
    }
    PL_UNROLL
    for (unsigned k = 0; k < 4; k++) {
        const float *element =
            dense->access == BY_FLOAT
                ? dense->starts[array] + row * PL_ROW + k
                : search_element(dense->tensor, array, own.first + offset_of(own, 4 * row) + k);
        if (dense->access == BY_FLOAT || element)
            four[k] = __ldca(element);
    }
}

PL_DEVICE void store_row(const dense_tile *dense, unsigned array, warp_tile own, unsigned row,
                         const float *four) {
    if (!has_row(own, row))
        return;
    if (dense->access == BY_VECTOR) {
        store_vector(dense->starts[array] + row * PL_ROW, four);
        return;
    }
    PL_UNROLL
    for (unsigned k = 0; k < 4; k++) {
        float *element =
            dense->access == BY_FLOAT
                ? dense->starts[array] + row * PL_ROW + k
                : search_element(dense->tensor, array, own.first + offset_of(own, 4 * row) + k);
        if (dense->access == BY_FLOAT || element)
            __stwb(element, four[k]);
    }
}

PL_DEVICE void load_theta_rows(dense_tile dense, warp_tile own, float *held) {
    PL_UNROLL
    for (unsigned row = 0; row < PL_ROWS; row++)
        load_row(&dense, PL_GPU_THETA, own, row, held + 4 * row);
}

/* Loads theta for all of a lane's elements. A lossless round has no theta, and gets zeros. */
PL_DEVICE void load_theta(const pl_geometry *geometry, warp_tile own, float *held) {
    dense_tile dense = find_dense(geometry, own);
    if (!dense.tensor->arrays[PL_GPU_THETA])
        clear(held, PL_HELD);
    else
        WITH_CONSTANT_ACCESS(load_theta_rows, dense, own, held);
}

/* Loads a warp tile from the library's own memory, which is always aligned. */
PL_DEVICE void load_rows(const float *start, warp_tile own, float *held) {
    clear(held, PL_HELD);
    PL_UNROLL
    for (unsigned row = 0; row < PL_ROWS; row++)
        if (has_row(own, row))
            load_vector(start + offset_of(own, 4 * row), held + 4 * row);
}

#endif
