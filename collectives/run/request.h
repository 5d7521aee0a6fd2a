/* One request to a run's store, and how it is carried out. */
#ifndef PL_RUN_REQUEST_H
#define PL_RUN_REQUEST_H

#include <jansson.h>

#include "sync/location.h"

/* The path of a file or folder within a run. */
typedef struct pl_path {
    char text[192];
} pl_path;

pl_path pl_make_path(const char *format, ...) PL_PRINTF(1, 2);

typedef enum pl_verb {
    PL_READ,   /* a whole file; may give PULSE_ERROR_NOT_FOUND */
    PL_LIST,   /* a folder */
    PL_WRITE,  /* a file that no other writer has a name for */
    PL_CREATE, /* a file, if it is absent; may give PULSE_ERROR_CONFLICT */
    PL_REMOVE
} pl_verb;

typedef struct pl_request pl_request;
struct pl_request {
    pl_verb verb;
    pl_path path;
    bool is_bulky;  /* it may take long on a healthy store */
    uint64_t limit; /* a file that is larger than this gives PULSE_ERROR_CORRUPT */
    pl_span bytes;  /* those to write, or those that were read */
    uint8_t *owned; /* freed with the request */
    json_t *found;  /* a listing's names, or whatever `examine` has made; freed likewise */
    pl_error error;
    uint64_t expected; /* the most that a read is likely to give, beyond a small document */

    /* Work that goes with the request, and runs on its thread with no lock held: before a write,
     * and after a read. Either may be NULL, and may fail the request. */
    bool (*prepare)(pl_request *request);
    bool (*examine)(pl_request *request);
    /* Called with the lock held, when the request has ended. It is freed after that. */
    void (*done)(pl_request *request);
    void *owner;
    uint64_t number; /* for the owner to use */

    /* The client's. */
    pl_request *next;
    double began; /* its first attempt */
    double retry_at;
    int failures;
    pl_error last_failure;
    bool has_ended;
    bool is_abandoned;
    /* The engine's. */
    pl_request *next_queued;
};

/* Makes one attempt, and leaves any failure in request->error. Thread-safe. */
void pl_perform_request(const pl_location *run, pl_request *request);

void pl_free_request(pl_request *request);

#endif
