#include "options.h"

#include <ctype.h>
#include <getopt.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "workload.h"

const char *const codec_names[] = {"small", "fast", "auto", NULL};
const char *const algorithm_names[] = {"auto", "allgather", "split", NULL};

static const char usage[] =
    "usage: mpirun -n RANKS pulseloco-bench [OPTION...]\n"
    "Times pulseloco and MPI_Allreduce in turn, on the same data, at doubling sizes.\n"
    "\n"
    "  -m, --message-size [MIN:]MAX  bytes of floats; K, M and G are powers of 1024 (4K:128M)\n"
    "  -i, --iterations N            timed calls at each size (100, or 10 above 1M)\n"
    "  -x, --warmup N                calls before those (10, or 2 above 1M)\n"
    "  -f, --full                    also the fastest and slowest rank, and the iterations\n"
    "  -c, --validation              compare every bit with the definition\n"
    "  -d, --accelerator cuda        buffers on a GPU for each rank, against ncclAllReduce; then\n"
    "                                each kernel's time at the largest size\n"
    "      --json                    one JSON object, with the time of each phase\n"
    "      --density FRACTION        entries that pass the gate, 0 to 1 or a percentage such as\n"
    "                                20% (the standard workload's, about 5%)\n"
    "      --codec auto|small|fast   (auto)\n"
    "      --algorithm auto|allgather|split  (auto)\n"
    "      --mantissa-bits N         0 to 23 (23)\n"
    "      --gate-scale X            (1)\n"
    "      --dither X                the dithered rule, with a power of two such as 0.25 or 4;\n"
    "                                0 for the gate (0)\n"
    "      --threads N               (this rank's share of the cores)\n"
    "      --fused                   pulse_outer_step, against subtracting, MPI_Allreduce and\n"
    "                                Nesterov\n"
    "      --lean                    the same with no residual, also timed against a step with "
    "one\n"
    "      --updates                 pulse_select and pulse_apply, against pulse_outer_step, in\n"
    "                                processor time\n"
    "      --replay ROUNDS           one pulse_apply of so many rounds of two sites, in outer\n"
    "                                steps' worth of processor time\n"
    "      --tensors N               a list of N tensors of mixed sizes, also timed against\n"
    "                                one flat buffer\n"
    "      --model smollm2-135m      the same with that model's tensors, and its size; a later -m\n"
    "                                scales them\n"
    "  -h, --help\n"
    "  -v, --version\n";

enum {
    JSON = 256,
    DENSITY,
    CODEC,
    ALGORITHM,
    MANTISSA_BITS,
    GATE_SCALE,
    DITHER,
    THREADS,
    FUSED,
    LEAN,
    UPDATES,
    REPLAY,
    TENSORS,
    MODEL
};

static const struct option known[] = {
    {"message-size", required_argument, NULL, 'm'},
    {"iterations", required_argument, NULL, 'i'},
    {"warmup", required_argument, NULL, 'x'},
    {"full", no_argument, NULL, 'f'},
    {"validation", no_argument, NULL, 'c'},
    {"accelerator", required_argument, NULL, 'd'},
    {"json", no_argument, NULL, JSON},
    {"density", required_argument, NULL, DENSITY},
    {"codec", required_argument, NULL, CODEC},
    {"algorithm", required_argument, NULL, ALGORITHM},
    {"mantissa-bits", required_argument, NULL, MANTISSA_BITS},
    {"gate-scale", required_argument, NULL, GATE_SCALE},
    {"dither", required_argument, NULL, DITHER},
    {"threads", required_argument, NULL, THREADS},
    {"fused", no_argument, NULL, FUSED},
    {"lean", no_argument, NULL, LEAN},
    {"updates", no_argument, NULL, UPDATES},
    {"replay", required_argument, NULL, REPLAY},
    {"tensors", required_argument, NULL, TENSORS},
    {"model", required_argument, NULL, MODEL},
    {"help", no_argument, NULL, 'h'},
    {"version", no_argument, NULL, 'v'},
    {0},
};

/* Each of these returns -1 if the text will not do. */
static int whole(const char *text, long least, long most) {
    char *end;
    long value = strtol(text, &end, 10);
    return end == text || *end || value < least || value > most ? -1 : (int)value;
}

static int word(const char *text, const char *const *names) {
    for (int i = 0; names[i]; i++)
        if (strcmp(text, names[i]) == 0)
            return i;
    return -1;
}

static double number(const char *text, bool percent) {
    char *end;
    double value = strtod(text, &end);
    if (percent && strcmp(end, "%") == 0 && end != text)
        return value / 100;
    return end == text || *end || !isfinite(value) ? -1 : value;
}

/* Leaves the size as it is if the text has none. */
static const char *read_size(const char *text, size_t *size) {
    static const char units[] = "KMG";
    if (!isdigit((unsigned char)*text))
        return text;
    char *end;
    unsigned long long value = strtoull(text, &end, 10);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    *size = value >> 33 ? SIZE_MAX : (size_t)value << (unit ? 10 * (unit - units + 1) : 0);
    return end + (unit != NULL);
}

static bool read_sizes(const char *text, options *parsed) {
    bool has_min = strchr(text, ':') != NULL;
    if (has_min && *(text = read_size(text, &parsed->min_size)) != ':')
        return false;
    if (*read_size(text + has_min, &parsed->max_size))
        return false;
    if (!has_min && parsed->max_size < parsed->min_size)
        parsed->min_size = parsed->max_size;
    if (parsed->min_size < sizeof(float))
        parsed->min_size = sizeof(float);
    return parsed->min_size <= parsed->max_size && parsed->max_size / sizeof(float) <= INT_MAX;
}

static const char *unless(bool good, const char *wanted) {
    return good ? NULL : wanted;
}

/* Returns what the value should have been, or NULL. */
static const char *set_option(int key, const char *text, options *parsed) {
    pulse_config *config = &parsed->config;
    switch (key) {
    case 'm':
        return unless(read_sizes(text, parsed), "[MIN:]MAX, rising, from 4 bytes to below 8G");
    case 'i':
        parsed->iterations = whole(text, 1, 10000000);
        return unless(parsed->iterations > 0, "a whole number from 1 to 10000000");
    case 'x':
        parsed->warmup = whole(text, 0, 10000000);
        return unless(parsed->warmup >= 0, "a whole number from 0 to 10000000");
    case 'd':
        parsed->cuda = true;
        return unless(strcmp(text, "cuda") == 0, "cuda");
    case DENSITY:
        parsed->density = number(text, true);
        return unless(parsed->density >= 0 && parsed->density <= 1, "from 0 to 1, or 0% to 100%");
    case CODEC:
        config->codec = (pulse_codec)word(text, codec_names);
        return unless((int)config->codec >= 0, "auto, small or fast");
    case ALGORITHM:
        config->algorithm = (pulse_algorithm)word(text, algorithm_names);
        return unless((int)config->algorithm >= 0, "auto, allgather or split");
    case MANTISSA_BITS:
        config->mantissa_bits = whole(text, 0, 23);
        return unless(config->mantissa_bits >= 0, "a whole number from 0 to 23");
    case GATE_SCALE:
        config->gate_scale = (float)number(text, false);
        return unless(config->gate_scale > 0, "a number above 0");
    case DITHER:
        config->dither = (float)number(text, false);
        return unless(config->dither >= 0, "0 or a power of two, such as 0.25, 1 or 4");
    case THREADS:
        config->threads = whole(text, 0, 1024);
        return unless(config->threads >= 0, "a whole number from 0 to 1024");
    case REPLAY:
        parsed->fused = parsed->updates = true;
        parsed->replay = whole(text, 1, 100000);
        return unless(parsed->replay > 0, "a whole number from 1 to 100000");
    case MODEL:
        parsed->is_model = true;
        parsed->tensors = MODEL_TENSORS;
        parsed->min_size = parsed->max_size = model_count() * sizeof(float);
        return unless(strcmp(text, "smollm2-135m") == 0, "smollm2-135m");
    case TENSORS:
        parsed->is_model = false;
        parsed->tensors = (size_t)whole(text, 1, 10000000);
        return unless(parsed->tensors != SIZE_MAX, "a whole number from 1 to 10000000");
    default:
        parsed->full |= key == 'f';
        parsed->validate |= key == 'c';
        parsed->json |= key == JSON;
        parsed->fused |= key == FUSED || key == LEAN || key == UPDATES;
        parsed->lean |= key == LEAN;
        parsed->updates |= key == UPDATES;
        return NULL;
    }
}

static const char *long_name(int key) {
    const struct option *entry = known;
    while (entry->val != key)
        entry++;
    return entry->name;
}

int parse_options(int argc, char **argv, bool speaks, options *parsed) {
    *parsed = (options){.min_size = 4096,
                        .max_size = STANDARD_COUNT * sizeof(float),
                        .iterations = -1,
                        .warmup = -1,
                        .density = STANDARD_DENSITY,
                        .config = PULSE_CONFIG_INIT};
    opterr = speaks;
    for (int key; (key = getopt_long(argc, argv, "m:i:x:d:fchv", known, NULL)) != -1;) {
        if (speaks && key == 'v')
            printf("pulseloco-bench %s\n", pulse_version());
        if (speaks && (key == 'h' || key == '?'))
            fputs(usage, key == 'h' ? stdout : stderr);
        if (key == 'h' || key == 'v' || key == '?')
            return key == '?' ? 2 : 0;
        const char *wanted = set_option(key, optarg, parsed);
        if (wanted && speaks)
            fprintf(stderr, "pulseloco-bench: --%s is \"%s\"; it must be %s\n", long_name(key),
                    optarg, wanted);
        if (wanted)
            return 2;
    }
    if (optind < argc && speaks)
        fprintf(stderr, "pulseloco-bench: unexpected argument \"%s\"; see --help\n", argv[optind]);
    return optind < argc ? 2 : -1;
}
