/* A file or folder that is written under a hidden name, and then appears whole. Its writer keeps it
 * locked, so the next writer in that folder can tell one that was killed, and removes its draft. */
#ifndef PL_DRAFT_H
#define PL_DRAFT_H

#include "sync/store.h"

#define PL_DRAFT_PREFIX ".pulseloco-draft-"

/* Zeroed, it may be closed. */
typedef struct pl_draft {
    pl_store store; /* has the target's path, for messages */
    char *folder;
    char *hidden;
    bool is_folder;
} pl_draft;

bool pl_draft_open(pl_draft *draft, const char *target, bool is_folder, pl_error *error);

/* Flushes the draft to the disk. The files in a folder are for their writer to flush. */
bool pl_draft_flush(pl_draft *draft, pl_error *error);

/* Gives a flushed draft its name. Unless it `replaces`, a target that exists is
 * PULSE_ERROR_CONFLICT. A folder replaces only a folder, and a file only a file. */
bool pl_draft_publish(pl_draft *draft, bool replaces, pl_error *error);

/* Removes whatever is left under the hidden name. */
void pl_draft_close(pl_draft *draft);

/* With its parents. */
bool pl_make_folder(const char *path, pl_error *error);
/* As far as its file system allows. */
void pl_flush_folder(const char *path);

#endif
