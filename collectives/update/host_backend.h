/* The back end for buffers in host memory. */
#ifndef PL_UPDATE_HOST_BACKEND_H
#define PL_UPDATE_HOST_BACKEND_H

#include "update/updater.h"

extern const pl_update_backend pl_host_update_backend;

#endif
