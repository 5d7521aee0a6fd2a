/* Prints a status report for people to read. */
#ifndef CLI_STATUS_TEXT_H
#define CLI_STATUS_TEXT_H

#include "run/document.h"

void print_status(const json_t *status, uint64_t now);
/* Prints a line for each round, and each change of a site's state, since an earlier report. */
void print_status_changes(const json_t *status, const json_t *before);

#endif
