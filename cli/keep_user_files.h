/* Keeps the user's files when a new folder takes the place of an old one. They are hard-linked into
 * the new folder before the swap, so that they are never absent. Files that are made later are
 * moved after the swap. */
#ifndef CLI_KEEP_USER_FILES_H
#define CLI_KEEP_USER_FILES_H

#include "key_set.h"

/* Fails with PULSE_ERROR_CONFLICT, and sets *changed. */
bool changed_meanwhile(const char *path, bool *changed, pl_error *error);

/* Links everything in `folder` that is not `replaceable` into `new_folder`, and gives the new
 * subfolders their final modes. Fills `known` with the files of both folders, for the functions
 * below. Fails as changed_meanwhile does if weights, a hidden file or a subfolder have appeared at
 * a path that the new folder uses. */
bool carry_over(const char *folder, const char *new_folder, const key_set *replaceable,
                key_set *known, bool *changed, pl_error *error);

/* A link whose original has been renamed is dangerous: the next program to write to the old name
 * would overwrite the renamed file. So the links are compared with their originals just before and
 * just after the swap. Files that came or went since carry_over are likely to do so again, and are
 * moved instead of linked.
 *
 * Call this last before the swap. It removes outdated links from `new_folder` and from `known`, and
 * appends the paths that have changed to `busy`, each with its terminating zero. */
bool find_busy_files(const char *folder, const char *new_folder, key_set *known, pl_store *busy,
                     pl_error *error);
/* Call this first after the swap. Whatever it cannot move is left for merge_back. */
void move_busy_files(const char *old, const char *folder, const pl_store *busy);

/* After the swap, this removes from `folder` what was renamed or deleted in `old` at the last
 * moment. It must not run once merge_back has begun to empty `old`.
 *
 * After a kill, a missing file proves less. With `was_killed`, neither this nor merge_back removes
 * the last name of a user's file just because the other folder lacks it. */
bool drop_stale_links(const char *old, const char *folder, const key_set *known, bool was_killed,
                      pl_error *error);

typedef enum leftovers {
    NOTHING_LEFT,
    /* Only unwanted files are left, such as those that are still open on NFS. */
    GARBAGE_LEFT,
    FILES_LEFT
} leftovers;

/* Empties and removes `leftover`, which is the old folder, or the new one if the swap failed. Files
 * that are not `known` were made meanwhile, and are moved to `folder`. */
leftovers merge_back(const char *leftover, const char *folder, const key_set *known,
                     bool was_killed);

#endif
