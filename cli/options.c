/* Parses the command line, and prints the help. */
#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "commands.h"
#include "messages.h"
#include "path_list.h"
#include "sync/location.h"

static const char overview[] =
    "usage: pulseloco COMMAND [OPTION...] PATH...\n"
    "Lossless patches between checkpoints. A checkpoint is a safetensors file, or a folder of "
    "them\n"
    "with their configuration and tokenizer. A chain is a directory of patches and anchors.\n"
    "A run is the log of rounds through which sites train.\n\n";

static const char about_urls[] =
    "\nWith the command that pip installs, CHAIN or RUN may be a URL: s3://BUCKET/PATH, gs://...,\n"
    "az://..., or https://... for reading a chain. Credentials come from the cloud's usual\n"
    "environment variables.\n";

static const char epilogue[] =
    "\nOptions of all commands:\n"
    "  -t, --threads N   (as many as there are cores, up to 8)\n"
    "  -q, --quiet       print only errors\n"
    "  -h, --help\n"
    "      --version\n"
    "\nExit status: 0 done, 1 another failure, 2 bad usage, 3 wrong base, 4 applied already,\n"
    "5 a damaged or invalid file, 6 cannot read or write, 7 no such step or no route to it,\n"
    "8 the step or the output is taken.\n";

#define ABOUT_INCLUDE                                                                              \
    "      --include PATH    send this file or folder too; may be repeated, and may have "         \
    "wildcards\n"                                                                                  \
    "\nOnly the model is sent: safetensors, their index, and the configuration, tokenizer and "    \
    "code\n"                                                                                       \
    "that loaders read. PATH is relative to the checkpoint, as in --include 'docs/*.md'.\n"

typedef struct subcommand {
    const char *name;
    command run;
    int fewest; /* It takes from `fewest` to `most` paths. */
    int most;
    const char *options; /* The keys in `known` of the options that it accepts. */
    const char *usage;
    const char *summary;
    const char *details;
} subcommand;

static const subcommand subcommands[] = {
    {"diff", run_diff, 2, 2, "osBI", "OLD NEW -o PATCH", "make the patch between two checkpoints",
     "  -o, --output PATCH\n"
     "      --step N        the number to record for NEW (one more than OLD's)\n"
     "      --base-step N   the number to record for OLD (one less than NEW's, or "
     "0)\n" ABOUT_INCLUDE},
    {"apply", run_apply, 2, 2, "oF", "BASE PATCH -o OUT", "write the patch's result, byte for byte",
     "  -o, --output OUT    may be BASE; it appears whole, or not at all\n"
     "      --force         replace or remove even what the patch does not describe\n"},
    {"inspect", run_inspect, 1, 1, "j", "PATCH|CHAIN|RUN",
     "show a patch's changes, a chain's steps or a run's tensors", "      --json\n"},
    {"publish", run_publish, 2, 2, "sbakI", "CHAIN CHECKPOINT", "add a step to a chain",
     "      --step N          (one more than the latest)\n"
     "      --base OLD        the latest step's checkpoint, which saves rebuilding it\n"
     "      --anchor-every K  steps from one anchor to the next (50)\n"
     "      --keep N          remove what the latest N steps do not need (keep "
     "all)\n" ABOUT_INCLUDE},
    {"pull", run_pull, 2, 2, "srfiF", "CHAIN|RUN CHECKPOINT",
     "bring a checkpoint up to date, or fetch one",
     "      --step N          a chain's step, or a run's outer step (the latest)\n"
     "      --round N         a run's round\n"
     "  -f, --follow          go on pulling new steps, until a signal or until --step\n"
     "      --interval SECONDS  between looks at the source (1)\n"
     "      --force           replace or remove even what the source does not describe\n"},
    {"verify", run_verify, 1, 2, "", "PATCH|CHAIN|RUN [CHECKPOINT]",
     "check every byte, and say which step a checkpoint is", ""},
    {"status", run_status, 1, 1, "jfiRp", "RUN", "show a run's sites and its last rounds",
     "      --json\n"
     "      --plot FILE       draw who took part when, and the metrics (.png, .svg or .pdf)\n"
     "      --rounds N        how many of the last rounds to show (10)\n"
     "  -f, --follow          go on showing what changes, until a signal\n"
     "      --interval SECONDS  between looks at the run (1)\n"},
    {"prune", run_prune, 1, 1, "k", "RUN --keep N", "remove a run's old updates and snapshots",
     "      --keep N          keep what the last N outer steps need\n"},
    {0}};

static const struct option known[] = {{"output", required_argument, NULL, 'o'},
                                      {"step", required_argument, NULL, 's'},
                                      {"base-step", required_argument, NULL, 'B'},
                                      {"base", required_argument, NULL, 'b'},
                                      {"anchor-every", required_argument, NULL, 'a'},
                                      {"keep", required_argument, NULL, 'k'},
                                      {"round", required_argument, NULL, 'r'},
                                      {"plot", required_argument, NULL, 'p'},
                                      {"rounds", required_argument, NULL, 'R'},
                                      {"include", required_argument, NULL, 'I'},
                                      {"interval", required_argument, NULL, 'i'},
                                      {"threads", required_argument, NULL, 't'},
                                      {"follow", no_argument, NULL, 'f'},
                                      {"force", no_argument, NULL, 'F'},
                                      {"json", no_argument, NULL, 'j'},
                                      {"quiet", no_argument, NULL, 'q'},
                                      {"help", no_argument, NULL, 'h'},
                                      {"version", no_argument, NULL, 'V'},
                                      {0}};

static bool takes_url(const subcommand *chosen) {
    return strstr(chosen->usage, "CHAIN") || strstr(chosen->usage, "RUN");
}

static int help(const subcommand *chosen, FILE *to) {
    if (chosen) {
        fprintf(to, "usage: pulseloco %s [OPTION...] %s\n%c%s.\n%s%s", chosen->name, chosen->usage,
                toupper(chosen->summary[0]), chosen->summary + 1, chosen->details[0] ? "\n" : "",
                chosen->details);
    } else {
        fputs(overview, to);
        for (const subcommand *each = subcommands; each->name; each++)
            fprintf(to, "  %-8s%-30s%s\n", each->name, each->usage, each->summary);
        fputs("\nEach has a --help of its own.\n", to);
    }
    if (!chosen || takes_url(chosen))
        fputs(about_urls, to);
    fputs(epilogue, to);
    return to == stdout ? 0 : 2;
}

static bool starts_with_login(const char *text) {
    int end = 0;
    (void)sscanf(text, "%*[^:/@]:%*[^/@]@%n", &end);
    return end > 0;
}

/* True for a URL, and for one that has become a path: by a space or a folder in front, or by losing
 * a slash, its colon or its scheme. */
static bool resembles_url(const char *word) {
    int end = 0;
    (void)sscanf(word, " %*[a-zA-Z0-9+-]:/%n", &end);
    const char *rest = strstr(word, ":/");
    const char *slashes = strstr(word, "//");
    return end > 0 || strstr(word, "://") || starts_with_login(word) ||
           (slashes && starts_with_login(slashes + 2)) || (rest && strpbrk(rest, "@?"));
}

/* A misplaced URL is not quoted, since it may hold credentials. */
static const char *quotable(const char *word) {
    return resembles_url(word) || strstr(word, ":/") ? "(a URL)" : word;
}

static bool read_raw(const char *text, uint64_t least, uint64_t most, uint64_t *value) {
    char *end;
    errno = 0;
    *value = strtoull(text, &end, 10);
    return isdigit((unsigned char)*text) && !*end && !errno && *value >= least && *value <= most;
}

static bool names_picture(const char *path) {
    const char *suffix = strrchr(path, '.');
    return suffix && (strcasecmp(suffix, ".png") == 0 || strcasecmp(suffix, ".svg") == 0 ||
                      strcasecmp(suffix, ".pdf") == 0);
}

/* These two store an option's value and return NULL, or return a description of what the value
 * should have been. */
static const char *set_path(int key, const char *text, request *asked) {
    const bool is_path = text[0] && !resembles_url(text);
    if (key == 'I')
        return is_path && text[0] != '/' ? NULL : "a path relative to the checkpoint";
    if (key == 'p') {
        asked->plot = text;
        return is_path && names_picture(text) ? NULL : "a .png, .svg or .pdf file";
    }
    *(key == 'o' ? &asked->output : &asked->base) = text;
    return is_path && strcmp(text, "-") != 0 ? NULL : "a path";
}

static const char *set_option(int key, const char *text, request *asked) {
    const uint64_t most = PULSE_ANY_STEP - 1;
    uint64_t threads;
    char *end;
    switch (key) {
    case 'o':
    case 'b':
    case 'p':
    case 'I':
        return set_path(key, text, asked);
    case 's':
    case 'B':
        return read_raw(text, 0, most, key == 's' ? &asked->step : &asked->base_step)
                   ? NULL
                   : "a whole number";
    case 'a':
    case 'k':
        return read_raw(text, 1, most, key == 'a' ? &asked->chain.anchor_every : &asked->chain.keep)
                   ? NULL
                   : "a whole number above 0";
    case 'r':
    case 'R':
        return read_raw(text, 0, most, key == 'r' ? &asked->round : &asked->rounds)
                   ? NULL
                   : "a whole number";
    case 't':
        if (!read_raw(text, 0, 1024, &threads))
            return "a whole number from 0 to 1024";
        asked->threads = (int)threads;
        return NULL;
    case 'i':
        asked->interval = strtod(text, &end);
        return !*end && asked->interval > 0 && asked->interval <= 86400
                   ? NULL
                   : "above 0, and at most 86400";
    default:
        asked->follow |= key == 'f';
        asked->force |= key == 'F';
        asked->json |= key == 'j';
        asked->quiet |= key == 'q';
        return NULL;
    }
}

static const char *long_name(int key) {
    const struct option *entry = known;
    while (entry->val != key)
        entry++;
    return entry->name;
}

/* Returns as parse_request does. `word` is the command-line argument that holds the option. */
static int take_option(const subcommand *chosen, int key, const char *word, request *asked) {
    if (key == 'h')
        return help(chosen, stdout);
    if (key == 'V')
        return printf("pulseloco %s\n", pulse_version()) < 0;
    if (key == '?' || key == ':') {
        print_error("\"%s\" %s; see pulseloco --help", quotable(word),
                    key == ':' ? "needs a value" : "is an unrecognized or ambiguous option");
        return 2;
    }
    if (!strchr("tq", key) && (!chosen || !strchr(chosen->options, key))) {
        print_error("--%s is not an option of %s", long_name(key),
                    chosen ? chosen->name : "every command; name the command first");
        return 2;
    }
    const char *text = optarg ? optarg : "";
    const char *wanted = set_option(key, text, asked);
    if (wanted)
        print_error("--%s is \"%s\"; it must be %s", long_name(key), quotable(text), wanted);
    if (!wanted && key == 'I' && !add_path(&asked->includes, text, &(pl_error){0})) {
        print_error("out of memory");
        return 1;
    }
    return wanted ? 2 : -1;
}

/* The first operand names the subcommand, and the others are its paths. */
static int take_operand(const char *operand, const subcommand **chosen, int *paths,
                        request *asked) {
    if (*chosen) {
        if (*paths < 2)
            asked->paths[*paths] = operand;
        ++*paths;
        return -1;
    }
    for (*chosen = subcommands; (*chosen)->name; ++*chosen)
        if (strcmp((*chosen)->name, operand) == 0)
            return -1;
    print_error("\"%s\" is not a command; see pulseloco --help", quotable(operand));
    return 2;
}

int parse_request(int argc, char **argv, request *asked) {
    *asked = (request){.step = PULSE_ANY_STEP,
                       .base_step = PULSE_ANY_STEP,
                       .chain = PULSE_CHAIN_CONFIG_INIT,
                       .round = PULSE_ANY_STEP,
                       .rounds = 10,
                       .interval = 1};
    const subcommand *chosen = NULL;
    int paths = 0;
    int status = -1;
    /* The leading dash has getopt give operands in turn, with key 1, until a "--". The colon stops
     * its own messages, which would print control characters. */
    while (status < 0 && optind < argc) {
        const char *word = argv[optind];
        int key = getopt_long(argc, argv, "-:o:t:fqhV", known, NULL);
        if (key == -1)
            break;
        status = key == 1 ? take_operand(word, &chosen, &paths, asked)
                          : take_option(chosen, key, word, asked);
    }
    while (status < 0 && optind < argc)
        status = take_operand(argv[optind++], &chosen, &paths, asked);
    if (status >= 0 || !chosen)
        return status >= 0 ? status : help(NULL, stderr);
    bool needs_output = chosen->run == run_diff || chosen->run == run_apply;
    if (paths < chosen->fewest || paths > chosen->most || (needs_output && !asked->output) ||
        (chosen->run == run_prune && asked->chain.keep == 0)) {
        fprintf(stderr, "usage: pulseloco %s [OPTION...] %s\n", chosen->name, chosen->usage);
        return 2;
    }
    for (int i = 0; i < paths; i++) {
        if (resembles_url(asked->paths[i]) && (i > 0 || !takes_url(chosen))) {
            print_error(
                "only a chain or a run can be a URL; a checkpoint or a patch must be a path");
            return 2;
        }
        if (resembles_url(asked->paths[i]) && !pl_is_url(asked->paths[i])) {
            print_error("the chain looks like a URL, but does not start with SCHEME://; if it is a "
                        "folder, start it with ./");
            return 2;
        }
    }
    asked->run = chosen->run;
    return -1;
}
