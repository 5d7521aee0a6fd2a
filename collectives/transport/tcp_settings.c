#include "transport/tcp_settings.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    LINE = 64,
    /* TCP starts with ten segments in flight, and doubles that with each round trip. This is what
     * it sends in four. */
    SLOW_START_BYTES = 15 * 14600
};

static const double LONG_ROUND_TRIP = 5e-3;

/* Gives an empty line if the setting cannot be read. */
static void read_setting(const char *path, char line[LINE]) {
    FILE *file = fopen(path, "re");
    if (!file || !fgets(line, LINE, file))
        line[0] = '\0';
    if (file)
        fclose(file);
}

static double last_number(const char *path) {
    char line[LINE];
    read_setting(path, line);
    const char *tab = strrchr(line, '\t');
    return (double)strtoull(tab ? tab : line, NULL, 10);
}

pl_tcp_settings pl_read_tcp_settings(void) {
    char algorithm[LINE];
    read_setting("/proc/sys/net/ipv4/tcp_congestion_control", algorithm);
    /* Linux keeps about half of a receive buffer for its own bookkeeping. BBR never restarts. */
    return (pl_tcp_settings){.largest_window = fmin(last_number("/proc/sys/net/ipv4/tcp_wmem"),
                                                    last_number("/proc/sys/net/ipv4/tcp_rmem") / 2),
                             .restarts_after_idle =
                                 last_number("/proc/sys/net/ipv4/tcp_slow_start_after_idle") > 0 &&
                                 strncmp(algorithm, "bbr", 3) != 0};
}

const char *pl_tcp_advice(pl_tcp_settings (*read)(void), pl_traffic traffic) {
    double window = traffic.bytes_per_second * traffic.round_trip;
    if (traffic.round_trip < LONG_ROUND_TRIP || window == 0 || traffic.bytes < 2 * window)
        return NULL;
    pl_tcp_settings settings = read();
    bool is_capped = window > settings.largest_window / 3 && window < 2 * settings.largest_window;
    /* A restart matters if doubling up to the rate takes much of the transfer's time. */
    bool restarts = settings.restarts_after_idle && traffic.bytes > SLOW_START_BYTES &&
                    traffic.bytes / window < 4 * log2(traffic.bytes / SLOW_START_BYTES * 16);
#define RAISE_BUFFERS                                                                              \
    "raise the last numbers of net.ipv4.tcp_rmem and net.ipv4.tcp_wmem to twice the link's rate "  \
    "times its round trip"
#define KEEP_WINDOW "set net.ipv4.tcp_slow_start_after_idle to 0"
    if (is_capped)
        return settings.restarts_after_idle ? "on every host, " RAISE_BUFFERS ", and " KEEP_WINDOW
                                            : "on every host, " RAISE_BUFFERS;
    return restarts ? "on every host, " KEEP_WINDOW : NULL;
}
