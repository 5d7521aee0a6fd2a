/* Tells whether this host's TCP settings explain why a long link is slow. */
#ifndef PL_TCP_SETTINGS_H
#define PL_TCP_SETTINGS_H

#include <stdbool.h>

/* What one pair of ranks sent in a round, and the link as they measured it. */
typedef struct pl_traffic {
    double bytes;
    double bytes_per_second;
    double round_trip; /* seconds */
} pl_traffic;

typedef struct pl_tcp_settings {
    double largest_window; /* bytes in flight on one connection; 0 if not known */
    bool restarts_after_idle;
} pl_tcp_settings;

/* Reads those of this process's network namespace. */
pl_tcp_settings pl_read_tcp_settings(void);

/* Returns what to change, or NULL. `read` is called only if the link is long. */
const char *pl_tcp_advice(pl_tcp_settings (*read)(void), pl_traffic traffic);

#endif
