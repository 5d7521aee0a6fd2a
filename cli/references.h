/* Finds the subfolders and the code that a model's configuration files have loaders read. */
#ifndef CLI_REFERENCES_H
#define CLI_REFERENCES_H

#include "path_list.h"

/* Adds to the list `paths` what the file `name` refers to, if that exists. The file lies in
 * `folder`, which like those paths is relative to `root`. A damaged file refers to nothing. */
bool add_references(const char *root, const char *folder, const char *name, pl_store *paths,
                    pl_error *error);

#endif
