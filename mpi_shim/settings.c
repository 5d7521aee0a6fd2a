#include "settings.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "report.h"

#define PREFIX "PULSELOCO_"

typedef enum variable {
    MANTISSA_BITS,
    GATE_SCALE,
    DITHER,
    CODEC,
    ALGORITHM,
    THREADS,
    TIMEOUT_MS,
    WORKSPACE_LIMIT,
    LOSSLESS,
    REPORT,
    ISA, /* the library reads the last two */
    LOG,
    VARIABLES
} variable;

static const char *const names[VARIABLES] = {
    PREFIX "MANTISSA_BITS", PREFIX "GATE_SCALE", PREFIX "DITHER",     PREFIX "CODEC",
    PREFIX "ALGORITHM",     PREFIX "THREADS",    PREFIX "TIMEOUT_MS", PREFIX "WORKSPACE_LIMIT",
    PREFIX "LOSSLESS",      PREFIX "REPORT",     PREFIX "ISA",        PREFIX "LOG"};

/* An empty variable counts as unset. */
static const char *lookup(variable which) {
    const char *text = getenv(names[which]);
    return text && text[0] ? text : NULL;
}

static void reject(shim_settings *settings, variable which, const char *wanted) {
    if (!settings->error[0])
        snprintf(settings->error, sizeof settings->error, "%s is \"%.64s\"; it must be %s",
                 names[which], lookup(which), wanted);
}

static long long read_integer(shim_settings *settings, variable which, long long fallback,
                              long long most, const char *wanted) {
    const char *text = lookup(which);
    if (!text)
        return fallback;
    char *end;
    errno = 0;
    long long value = strtoll(text, &end, 10);
    if (errno || *end || value < 0 || value > most)
        reject(settings, which, wanted);
    return value;
}

/* Returns the index of the variable's value in `words`, or 0 if it is unset or invalid. */
static int read_choice(shim_settings *settings, variable which, const char *const *words,
                       const char *wanted) {
    const char *text = lookup(which);
    for (int i = 0; text && words[i]; i++)
        if (strcasecmp(text, words[i]) == 0)
            return i;
    if (text)
        reject(settings, which, wanted);
    return 0;
}

static bool read_flag(shim_settings *settings, variable which) {
    static const char *const words[] = {"0", "1", "false", "true", "off", "on", NULL};
    return read_choice(settings, which, words, "0 or 1") % 2;
}

/* Returns NaN if the variable is not a number. */
static float read_float(variable which, float fallback) {
    const char *text = lookup(which);
    if (!text)
        return fallback;
    /* The program's locale may write decimals with a comma. */
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    char *end;
    float value = plain ? strtof_l(text, &end, plain) : strtof(text, &end);
    if (plain)
        freelocale(plain);
    return *end ? NAN : value;
}

static void read_rule(shim_settings *settings) {
    pulse_config *config = &settings->config;
    config->mantissa_bits = (int)read_integer(settings, MANTISSA_BITS, config->mantissa_bits, 23,
                                              "a whole number from 0 to 23");
    config->gate_scale = read_float(GATE_SCALE, config->gate_scale);
    if (!isfinite(config->gate_scale) || config->gate_scale <= 0)
        reject(settings, GATE_SCALE, "a finite number above 0");
    config->dither = read_float(DITHER, config->dither);
    if (config->dither == 0)
        return;
    int exponent;
    if (frexpf(config->dither, &exponent) != 0.5F || config->dither < 0x1p-8F ||
        config->dither > 256)
        reject(settings, DITHER, "0, or a power of two from 0.00390625 to 256");
    if (config->mantissa_bits != 23)
        reject(settings, MANTISSA_BITS, "unset when " PREFIX "DITHER is set");
    if (config->gate_scale != 1)
        reject(settings, GATE_SCALE, "unset when " PREFIX "DITHER is set");
}

shim_settings shim_read_settings(void) {
    static const char *const codecs[] = {"small", "fast", "auto", NULL};
    static const char *const algorithms[] = {"auto", "allgather", "split", NULL};
    shim_settings read = {.config = PULSE_CONFIG_INIT};
    pulse_config *config = &read.config;
    read_rule(&read);
    if (lookup(CODEC))
        config->codec = read_choice(&read, CODEC, codecs, "auto, small or fast");
    config->algorithm = read_choice(&read, ALGORITHM, algorithms, "auto, allgather or split");
    config->threads = (int)read_integer(&read, THREADS, 0, 1024, "a whole number from 0 to 1024");
    /* MPI_Allreduce waits for ever, so by default the shim does too. */
    config->timeout_ms =
        read_integer(&read, TIMEOUT_MS, 0, INT64_MAX, "a whole number of milliseconds");
    config->workspace_limit =
        (size_t)read_integer(&read, WORKSPACE_LIMIT, 0, INT64_MAX, "a whole number of bytes");
    read.lossless = read_flag(&read, LOSSLESS);
    read.report = read_flag(&read, REPORT);
    return read;
}

void shim_warn_of_unknown_variables(void) {
    for (char **entry = environ; entry && *entry; entry++) {
        size_t length = strcspn(*entry, "=");
        bool known = strncmp(*entry, PREFIX, strlen(PREFIX)) != 0;
        for (int i = 0; i < VARIABLES; i++)
            known |= strlen(names[i]) == length && strncmp(*entry, names[i], length) == 0;
        if (!known)
            shim_log("%.*s is not a variable that pulseloco knows", (int)length, *entry);
    }
}
