#ifndef OPTIONS_H
#define OPTIONS_H

#include <pulseloco.h>
#include <stdbool.h>

typedef struct options {
    int pretraining_steps;
    int rounds;
    int inner_steps;
    float rates[3]; /* AdamW's learning rates to try, ending with 0 */
    float dither;
    bool lean;
    pulse_config config; /* the gate's */
    char **paths;
    int path_count;
} options;

/* Returns -1 to go on, or else the exit status. Prints only if `speaks`. */
int parse_options(int argc, char **argv, bool speaks, options *parsed);

#endif
