/* Answers questions about paths and file names. */
#ifndef CLI_PATHS_H
#define CLI_PATHS_H

#include <fts.h>
#include <limits.h>
#include <stdbool.h>

bool is_folder(const char *path);
/* True for a folder or a URL. */
bool is_chain(const char *path);
/* True if path is folder or lies inside it. False if either does not exist. */
bool lies_in(const char *path, const char *folder);
/* The same for two real paths, by their text alone. */
bool starts_with_folder(const char *path, const char *folder);
/* Either part may be empty. Fails, and sets errno, if the result is too long. */
bool join_path(char joined[PATH_MAX], const char *folder, const char *path);
/* Cuts the last name off a relative path. Returns false if that is its only one. */
bool to_parent(char *path);
/* Copies a path without the slash that marks a folder in a listing. True if it had one. */
bool unlist_path(char path[PATH_MAX], const char *listed);
/* True if a file in a folder is read as safetensors, which its name decides. */
bool has_tensors(const char *path);
/* True if any name in a relative path starts with a dot or is __pycache__. Other programs keep
 * their state there. */
bool is_hidden(const char *path);
/* Returns an entry's path relative to the folder that is being walked. */
const char *path_below(const FTSENT *entry);

#endif
