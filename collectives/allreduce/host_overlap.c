#include "allreduce/host_overlap.h"

#include <stdatomic.h>

enum {
    JOB_ELEMENTS = 1 << 16
};

typedef struct pass_jobs {
    pl_overlap_pass pass;
    const pl_tensors *tensors;
    atomic_bool out_of_range;
} pass_jobs;

static bool all_in_range(pl_arrays arrays, size_t first, size_t end) {
    unsigned bad = 0;
    for (size_t i = first; i < end; i++)
        bad |= (unsigned)!pl_in_range(pl_form_s(PL_FORM_STEP, arrays, i)) |
               (unsigned)!pl_in_range(pl_element(arrays.theta, i));
    return bad == 0;
}

/* `pass` is a constant at each call, which leaves a loop without branches. */
static inline void rewrite(pl_overlap_pass pass, const pl_tensor *tensor, size_t first,
                           size_t end) {
    const float *thetas = tensor->arrays.theta;
    float *locals = tensor->local;
    float *residuals = tensor->arrays.residual;
    for (size_t i = first; i < end; i++) {
        float theta = pl_element(thetas, i);
        float local = pass == PL_RETURN_GRADIENT ? 0 : pl_element(locals, i);
        float residual = pl_element(residuals, i);
        if (pass != PL_RETURN_GRADIENT)
            pl_store32(locals + i, pl_bits(pl_overlap_local(pass, theta, local, residual)));
        if (pass == PL_TAKE_GRADIENT || pass == PL_RETURN_GRADIENT)
            pl_store32(residuals + i, pl_bits(pl_overlap_residual(pass, theta, local, residual)));
    }
}

static void run_on_range(pass_jobs *jobs, const pl_tensor *tensor, size_t first, size_t end) {
    switch (jobs->pass) {
    case PL_CHECK_RANGE:
        if (!all_in_range(tensor->arrays, first, end))
            atomic_store(&jobs->out_of_range, true);
        break;
    case PL_TAKE_GRADIENT:
        rewrite(PL_TAKE_GRADIENT, tensor, first, end);
        break;
    case PL_MEASURE_PROGRESS:
        rewrite(PL_MEASURE_PROGRESS, tensor, first, end);
        break;
    case PL_ADD_PROGRESS:
        rewrite(PL_ADD_PROGRESS, tensor, first, end);
        break;
    case PL_RETURN_GRADIENT:
        rewrite(PL_RETURN_GRADIENT, tensor, first, end);
        break;
    }
}

static void run_job(void *context, size_t job, int thread) {
    (void)thread;
    pass_jobs *jobs = context;
    const pl_tensors *tensors = jobs->tensors;
    size_t first = job * JOB_ELEMENTS;
    size_t end = first + JOB_ELEMENTS;
    for (const pl_tensor *t = tensors->items + pl_tensor_at(tensors, first);
         t < tensors->items + tensors->count && t->first < end; t++)
        if (t->local)
            run_on_range(jobs, t, first - PL_MIN(first, t->first),
                         PL_MIN(end - t->first, t->count));
}

bool pl_run_overlap_pass(pl_overlap_pass pass, const pl_tensors *tensors, pl_pool *pool, int rank,
                         pl_error *error) {
    pass_jobs jobs = {.pass = pass, .tensors = tensors};
    pl_pool_run(pool, pl_ceil_div(tensors->extent, JOB_ELEMENTS), run_job, &jobs);
    return !atomic_load(&jobs.out_of_range) || pl_blame_range(tensors, 0, rank, error);
}
