/* A run's files, their names, and a site's state.
 *
 * The input is a path, a newline and contents. That file replaces or joins those of a small run
 * whose last round is open, and its checksums are put right. The path "state" is a checkpoint's.
 * Then a reader replays the run, a site takes a step in it, and another reader follows. All must
 * end, and no update in the open round may wedge the log or part the site from its reader. */
#include <inttypes.h>
#include <xxhash.h>

#include "fuzz/target.h"
#include "run/join.h"
#include "run/trial.h"
#include "support/update_decoder.h"

enum {
    WIDTH = 24,
    MOST_FILES = 128,
    OPEN_ROUND = 4,
    DIGITS = 16,
    CHECK_AT = 10, /* in a document */
    CHECKED_FROM = 28
};

static const trial PLAN = {1,
                           2,
                           {{0, 0.1, 0.02, 2, 1}, {0, 0.1, 0.02, 2, 1}},
                           2,
                           WIDTH,
                           2,
                           .has_groups = true,
                           .has_weights = true,
                           .has_buffers = true};
static stored *files[MOST_FILES];
static size_t file_count;
static char state[1024];

/* The simulation's allocations never fail here. */
malloc_faults *inject_malloc_faults(malloc_faults *plan) {
    return plan;
}

static uint64_t round_in(const char *path) {
    return strchr(path, '/') ? strtoull(strchr(path, '/') + 1, NULL, 10) : 0;
}

static void keep_files(const trial *plan) {
    (void)plan;
    for (size_t i = 0; i < the_bucket.count; i++) {
        const stored *each = the_bucket.objects[i];
        const char *path = each->path.text;
        const bool is_late_snapshot = strncmp(path, "snapshots/", 10) == 0 && round_in(path) > 1;
        if (round_in(path) >= OPEN_ROUND + (path[0] == 'u') || is_late_snapshot ||
            strncmp(path, "sites/", 6) == 0)
            continue;
        REQUIRE(file_count < MOST_FILES);
        files[file_count++] =
            memcpy(allocate(1, sizeof *each + each->size), each, sizeof *each + each->size);
    }
    snprintf(state, sizeof state, "%s", the_outcome.processes[0]->old.text);
}

static void put_hash(uint8_t *at, const uint8_t *bytes, size_t size) {
    char digits[DIGITS + 1];
    snprintf(digits, sizeof digits, "%016" PRIx64, (uint64_t)XXH3_64bits(bytes, size));
    memcpy(at, digits, DIGITS);
}

static void seal_document(uint8_t *bytes, size_t size) {
    if (size > CHECKED_FROM)
        put_hash(bytes + CHECK_AT, bytes + CHECKED_FROM, size - CHECKED_FROM);
}

static void seal_file(uint8_t *bytes, size_t size) {
    uint8_t *end = memchr(bytes, '\n', size);
    const size_t line = end ? (size_t)(end - bytes) : size;
    json_t *header = json_loadb((char *)bytes, line, 0, NULL);
    const json_t *sizes = json_object_get(header, "sizes");
    for (size_t i = 0, at = line + 1, part; end && i < json_array_size(sizes); i++, at += part) {
        part = (size_t)json_integer_value(json_array_get(sizes, i));
        if (part > size - at || part < 32)
            break;
        seal_update(bytes + at, part);
    }
    json_decref(header);
    uint8_t *hash = memmem(bytes, line, "\"hash\":\"", 8);
    if (end && hash && hash + 8 + DIGITS < end)
        put_hash(hash + 8, end + 1, size - line - 1);
    seal_document(bytes, line);
}

static void ignore(stored *object) {
    (void)object;
}

/* A round that took the file which has been replaced now takes the new one. */
static void fill_bucket(const char *path, const uint8_t *bytes, size_t size) {
    empty_bucket();
    the_bucket.on_stored = ignore;
    store_object(path, bytes, size);
    for (size_t i = 0; i < file_count; i++)
        store_object(files[i]->path.text, files[i]->bytes, files[i]->size);
    for (size_t i = 0; i < file_count && size > CHECKED_FROM; i++) {
        for (uint64_t k = 1; k < OPEN_ROUND && !strcmp(files[i]->path.text, path); k++) {
            stored *round = find_stored(pl_round_path(k).text);
            uint8_t *check =
                files[i]->size > CHECKED_FROM && path[0] == 'u'
                    ? memmem(round->bytes, round->size, files[i]->bytes + CHECK_AT, DIGITS)
                    : NULL;
            if (check) {
                memcpy(check, bytes + CHECK_AT, DIGITS);
                seal_document(round->bytes, round->size);
            }
        }
    }
}

static void on_start(machine *self, flight *attempt) {
    (void)self;
    (void)attempt;
}

static void on_served(machine *self, const pl_request *request) {
    (void)self;
    (void)request;
}

static void keep_quiet(void *context, pulse_log_level level, const char *line) {
    (void)context;
    (void)level;
    (void)line;
}

static void take_step(process *self, const pulse_run_model *model, pl_error *error) {
    pulse_run_config config = PULSE_RUN_CONFIG_INIT;
    config.timeout = 2;
    config.log = keep_quiet;
    config.state = self->state.text[0] ? self->state.text : NULL;
    if (!pl_join_run(BUCKET_URL, config.state ? "00" : "02", &config, model, NULL,
                     &simulated_engine, &self->run, error))
        return;
    error->status = pulse_run_advance(self->run, model, PULSE_RUN_STEP);
    self->round = pulse_run_get_report(self->run)->round;
}

static void use_run(actor *owner, void *unused) {
    (void)unused;
    process *self = (process *)owner;
    bound_model bound;
    pl_error error = {0};
    bind_model(self, &bound);
    if (self->site >= 0)
        take_step(self, &bound.model, &error);
    else if (pl_open_reader(BUCKET_URL, &simulated_engine, &self->run, &error))
        pl_read_round(self->run, &bound.model, self->round, 0, &error);
    self->status = error.status;
    pulse_run_destroy(self->run);
    pulse_updater_destroy(bound.model.updater);
}

/* Returns the digest of what it ends with, or 0 if it fails. */
static uint64_t play(int site, const char *text, uint64_t *round) {
    static process self;
    float values[4 * TENSORS * WIDTH] = {0};
    for (size_t i = 0; i < TENSORS * WIDTH && text[0]; i++)
        values[i] = values[2 * TENSORS * WIDTH + i] = first_weight(i);
    self = (process){{{use_run}, 0.1, 1e9, .on_start = on_start, .on_served = on_served},
                     site,
                     .state = {values},
                     .round = *round};
    snprintf(self.state.text, sizeof self.state.text, "%s", text);
    reset_world(0);
    start_actor(&self.machine.actor, 0);
    REQUIRE(run_world(300));
    *round = self.round;
    self.state.values = NULL;
    return self.status == PULSE_OK ? XXH3_64bits(values, sizeof values / 2) : 0;
}

static void set_up(void) {
    if (file_count == 0)
        simulate(&PLAN, keep_files);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const uint8_t *end = size > 0 ? memchr(data, '\n', PL_MIN(size, 150)) : NULL;
    if (!end)
        return 0;
    set_up();
    const pl_path path = pl_make_path("%.*s", (int)(end - data), (const char *)data);
    const bool is_state = strcmp(path.text, "state") == 0;
    size -= (size_t)(end + 1 - data);
    uint8_t *bytes = memcpy(allocate(size + 1, 1), end + 1, size);
    if (!is_state && (strstr(path.text, ".json") || path.text[0] == 'u'))
        seal_file(bytes, size);
    fill_bucket(path.text, bytes, size);
    uint64_t round = OPEN_ROUND - 1;
    const bool was_read = play(-1, "", &round);
    const uint64_t digest = play(0, is_state ? (char *)bytes : "", &round);
    if (strncmp(path.text, "updates/", 8) == 0 && round_in(path.text) == OPEN_ROUND)
        REQUIRE(was_read && (!digest || play(-1, "", &round) == digest));
    free(bytes);
    return 0;
}

static void offer_seed(void (*take)(const void *, size_t), const char *path, const void *bytes,
                       size_t size) {
    char *input = allocate(strlen(path) + 2 + size, 1);
    const size_t line = (size_t)sprintf(input, "%s\n", path);
    memcpy(input + line, bytes, size);
    take(input, line + size);
    free(input);
}

void make_seeds(void (*take)(const void *data, size_t size)) {
    set_up();
    uint64_t round = 0;
    fill_bucket("nothing", (const uint8_t *)"", 0);
    const uint64_t digest = play(0, "", &round);
    REQUIRE(digest && round > OPEN_ROUND && play(-1, "", &round) == digest);
    offer_seed(take, "state", state, strlen(state));
    offer_seed(take, "updates/0000000004/96fad2c77824ba99-1-3-3-late.3-2-due", "", 0);
    offer_seed(take, "updates/0000000004/96fad2c77824ba99-2-0-3-stuck", "", 0);
    for (size_t i = 0; i < file_count; i++)
        offer_seed(take, files[i]->path.text, files[i]->bytes, files[i]->size);
}
