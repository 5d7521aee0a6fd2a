/* What a chain may say of weights that were published from memory: when in training each step was
 * made, and the side files that a loader needs. No route depends on either. */
#ifndef PL_NOTES_H
#define PL_NOTES_H

#include "sync/chain.h"
#include "sync/pipeline.h"

typedef struct pl_note {
    uint64_t training_step;
    uint64_t time; /* in seconds since 1970 */
} pl_note;

bool pl_is_note(const pl_extra_file *file);
/* False if the step has no note that can be read. */
bool pl_read_note(const pl_chain *chain, uint64_t step, pl_note *note);
/* Notes a step's training step and the time. Sets *earlier to the training step of the last noted
 * step before it, or to 0. */
bool pl_write_note(const char *directory, uint64_t step, uint64_t training_step, uint64_t *earlier,
                   pl_error *error);

/* The side files are stored as an anchor, with a U8 tensor for each file. */
bool pl_write_side_files(pulse_sync *sync, const char *directory, pl_checkpoint *files,
                         pl_error *error);
/* Sets *files to that anchor, or to NULL if the chain has none. */
bool pl_open_side_files(const pl_chain *chain, pulse_patch **files, pl_error *error);

#endif
