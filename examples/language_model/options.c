#include "options.h"

#include <getopt.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const char usage[] =
    "usage: mpirun -n RANKS finetune [OPTION...] [TEXT_FILE...]\n"
    "Pretrains a byte-level language model, then trains it further with dense DiLoCo, with\n"
    "PULSELoCo's gate and with the dithered rule. Without a file it reads licences from\n"
    "/usr/share/common-licenses.\n"
    "\n"
    "  --pretraining-steps N   (1000)\n"
    "  --rounds N              outer rounds of each run (300)\n"
    "  --inner-steps N         AdamW steps a round (8)\n"
    "  --lr X                  AdamW's learning rate in those runs (first 3e-6, as in\n"
    "                          fine-tuning, and then 3e-4, as in pre-training)\n"
    "  --mantissa-bits N       the gate's (23)\n"
    "  --gate-scale X          the gate's (1)\n"
    "  --dither X              the dithered rule's, a power of two such as 0.25 or 4 (1)\n"
    "  --lean                  both rules keep no residual\n";

static const struct option known[] = {
    {"pretraining-steps", required_argument, NULL, 'p'},
    {"rounds", required_argument, NULL, 'r'},
    {"inner-steps", required_argument, NULL, 'i'},
    {"lr", required_argument, NULL, 'l'},
    {"mantissa-bits", required_argument, NULL, 'm'},
    {"gate-scale", required_argument, NULL, 'g'},
    {"dither", required_argument, NULL, 'd'},
    {"lean", no_argument, NULL, 'n'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

/* Returns what the value should have been, or NULL. */
static const char *set_option(int letter, const char *text, options *parsed) {
    char *end;
    double value = strtod(text, &end);
    bool number = end != text && !*end && value >= 0 && value < 1e9;
    if (letter == 'l')
        parsed->rates[1] = 0;
    if (letter == 'l' || letter == 'g' || letter == 'd') {
        *(letter == 'l'   ? parsed->rates
          : letter == 'g' ? &parsed->config.gate_scale
                          : &parsed->dither) = (float)value;
        return number && (float)value > 0 ? NULL : "a number above 0";
    }
    bool may_be_zero = letter == 'p' || letter == 'm';
    if (!number || value != floor(value) || (value == 0 && !may_be_zero))
        return may_be_zero ? "a whole number" : "a whole number above 0";
    *(letter == 'p'   ? &parsed->pretraining_steps
      : letter == 'r' ? &parsed->rounds
      : letter == 'i' ? &parsed->inner_steps
                      : &parsed->config.mantissa_bits) = (int)value;
    return NULL;
}

int parse_options(int argc, char **argv, bool speaks, options *parsed) {
    *parsed = (options){.pretraining_steps = 1000,
                        .rounds = 300,
                        .inner_steps = 8,
                        .rates = {3e-6F, 3e-4F},
                        .dither = 1,
                        .config = PULSE_CONFIG_INIT};
    /* The ranks share a machine, but the bytes that they report should be a slow link's. */
    parsed->config.codec = PULSE_CODEC_SMALL;
    opterr = speaks;
    int index = 0;
    for (int letter; (letter = getopt_long(argc, argv, "h", known, &index)) != -1;) {
        if (letter == 'h' || letter == '?') {
            if (speaks)
                fputs(usage, letter == 'h' ? stdout : stderr);
            return letter == 'h' ? 0 : 2;
        }
        parsed->lean |= letter == 'n';
        const char *wanted = letter == 'n' ? NULL : set_option(letter, optarg, parsed);
        if (wanted && speaks)
            fprintf(stderr, "finetune: --%s is \"%s\"; it must be %s\n", known[index].name, optarg,
                    wanted);
        if (wanted)
            return 2;
    }
    parsed->paths = argv + optind;
    parsed->path_count = argc - optind;
    return -1;
}
