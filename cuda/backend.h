#ifndef PL_CUDA_BACKEND_H
#define PL_CUDA_BACKEND_H

#include "allreduce/engine.h"

extern const pl_backend pl_cuda_backend;

#endif
