/* A chain's metadata: the names of its files, and what their headers claim.
 *
 * Each six bytes of the input are a file, which is a real patch or anchor under any name and with
 * any header. After a slash comes the name of one more. Whatever is there, a pull that succeeds
 * must give the step that it reports, pruning must not break that, and a publisher must be able to
 * go on. */
#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <unistd.h>
#include <xxhash.h>

#include "fuzz/target.h"
#include "support/weights.h"
#include "sync/patch.h"

enum {
    VERSIONS = 4, /* of the weights */
    ANCHOR = VERSIONS,
    MOST_FILES = 12
};

typedef struct file_plan {
    uint8_t name;      /* a step, and in the top bit whether it is named as an anchor */
    uint8_t content;   /* from which version, or ANCHOR, to which */
    uint8_t base_step; /* in the header */
    uint8_t step;      /* likewise, as a difference from the name's */
    uint8_t spoilt;    /* a byte of the header to change, if it has that one, or a way to go bad */
    uint8_t by;
} file_plan;

static char folder[64];
static pulse_sync *sync_;
static weights versions[VERSIONS];
static pulse_patch *patches[VERSIONS + 1][VERSIONS];

static void empty_folder(void) {
    DIR *listing = opendir(folder);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (unlinkat(dirfd(listing), entry->d_name, 0) != 0 && entry->d_name[0] != '.')
            unlinkat(dirfd(listing), entry->d_name, AT_REMOVEDIR);
    if (listing)
        closedir(listing);
}

static void remove_folder(void) {
    rmdir(folder);
}

static void set_up(void) {
    snprintf(folder, sizeof folder, "%s/pulseloco-fuzz-XXXXXX",
             access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp");
    REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0 &&
            pulse_sync_create(1, &sync_) == PULSE_OK);
    for (size_t i = 0; i < VERSIONS; i++) {
        versions[i] = model_weights((size_t[]){600, 0});
        train_weights(&versions[i], i, 0.02);
    }
    for (size_t from = 0; from <= ANCHOR; from++)
        for (size_t to = 0; to < VERSIONS; to++)
            patches[from][to] =
                diff_weights(sync_, from == ANCHOR ? NULL : &versions[from], &versions[to]);
}

static uint64_t step_of(uint8_t byte) {
    return byte & 0x40 ? UINT64_MAX - (byte & 15U) : byte & 15U;
}

static void write_file(const char *name, const void *data, size_t size) {
    char path[512];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "wb");
    REQUIRE(!file || (fwrite(data, 1, size, file) == size && fclose(file) == 0));
}

static void make_file(file_plan plan) {
    size_t size;
    const void *real = pulse_patch_bytes(
        patches[plan.content / VERSIONS % (VERSIONS + 1)][plan.content % VERSIONS], &size);
    uint8_t *bytes = memcpy(allocate(size, 1), real, size);
    pl_header *header = (pl_header *)bytes;
    header->base_step = step_of(plan.base_step);
    header->step = step_of(plan.name) + plan.step;
    if (plan.spoilt < offsetof(pl_header, check))
        bytes[plan.spoilt] ^= plan.by;
    header->check = XXH3_64bits(header, offsetof(pl_header, check));
    if (plan.spoilt == 254)
        bytes[plan.by % size] ^= 1;
    char name[40];
    snprintf(name, sizeof name, "%012" PRIu64 ".%s", step_of(plan.name),
             plan.name & 0x80 ? "anchor" : "patch");
    write_file(name, bytes, plan.spoilt == 255 ? plan.by % size : size);
    free(bytes);
}

static pulse_status pull(weights *own, uint64_t step, pulse_sync_report *report) {
    pulse_status status = pulse_chain_pull(sync_, folder, own->tensors, own->count, step, report);
    bool is_whole = false;
    for (size_t i = 0; i < VERSIONS; i++)
        is_whole |= same_weights(own, &versions[i]);
    REQUIRE(is_whole && (status != PULSE_OK || step == PULSE_ANY_STEP || report->step == step));
    return status;
}

static void use_chain(uint8_t choice) {
    pulse_sync_report report = PULSE_SYNC_REPORT_INIT;
    weights own = copy_weights(&versions[choice % VERSIONS]);
    weights newcomer = copy_weights(&own);
    pull(&own, choice & 4 ? PULSE_ANY_STEP : choice / 16U, &report);

    const weights *next = &versions[choice / 8 % 2];
    const pulse_chain_config config = {sizeof config, 3, choice % 3};
    /* An earlier input's publisher would take this input's files for a rival's, and stop. */
    pulse_sync *publisher;
    REQUIRE(pulse_sync_create(1, &publisher) == PULSE_OK);
    pulse_status status = pulse_chain_publish(publisher, folder, own.tensors, next->tensors,
                                              own.count, PULSE_ANY_STEP, &config, &report);
    pulse_sync_destroy(publisher);
    uint64_t published = report.step;
    uint64_t latest;
    REQUIRE(pulse_chain_latest(folder, &latest) == PULSE_OK);
    REQUIRE(status == PULSE_OK ? latest == published && same_weights(&own, next)
                               : latest == UINT64_MAX - 1);
    /* A publisher reads only headers, so damage within an older file may still bar the way. */
    if (status == PULSE_OK && pull(&newcomer, published, &report) == PULSE_OK) {
        REQUIRE(same_weights(&newcomer, next));
        bool had_anchor = report.anchors > 0;
        REQUIRE(pulse_chain_prune(folder, 1) == PULSE_OK);
        memset(newcomer.tensors->data, 0, tensor_bytes(newcomer.tensors));
        REQUIRE(!had_anchor || pull(&newcomer, published, &report) == PULSE_OK);
    }
    free_weights(&own);
    free_weights(&newcomer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!sync_)
        set_up();
    pl_span rest = {data, size};
    uint8_t choice;
    if (!pl_take_into(&rest, &choice, 1))
        return 0;
    file_plan plan;
    for (size_t i = 0; i < MOST_FILES && rest.size > 0 && rest.data[0] != '/'; i++)
        if (pl_take_into(&rest, &plan, sizeof plan))
            make_file(plan);
    char name[64] = "";
    memcpy(name, rest.data, PL_MIN(rest.size, sizeof name - 1));
    if (name[0] == '/' && !strchr(name + 1, '/') && name[1] != '.')
        write_file(name + 1, data, size);
    use_chain(choice);
    empty_folder();
    return 0;
}

void make_seeds(void (*take)(const void *data, size_t size)) {
    struct {
        uint8_t choice;
        file_plan files[5];
        char name[20];
    } input = {0,
               {{0x80, VERSIONS * ANCHOR, 0, 0, 100},
                {1, 1, 0, 0, 100},
                {2, VERSIONS + 2, 1, 0, 100},
                {0x82, VERSIONS * ANCHOR + 2, 0, 0, 100},
                {5, 2 * VERSIONS + 3, 2, 0, 100}},
               "/000000000003.patch"};
    for (; input.choice < 96; input.choice += 5)
        take(&input, sizeof input);
}
