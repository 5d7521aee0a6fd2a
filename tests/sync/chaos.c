/* chaos FOLDER STEPS COMMAND: two publishers and several workers share a chain, while they are
 * killed at random and their writes fail. If the folder's file system is a small one, it is also
 * filled. */
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/bytes.h"
#include "pulseloco_sync.h"
#include "support/data.h"
#include "support/expect.h"

enum {
    COUNT = 60000,
    PUBLISHERS = 2,
    WORKERS = 3, /* in memory, and one more is the command */
    PLAYERS = PUBLISHERS + WORKERS + 1
};

/* As a safetensors file of the chain has it. */
typedef struct model {
    uint64_t step;
    uint16_t weights[COUNT];
} model;

/* This outlives the processes, so a worker may start with a half-written model. */
static struct {
    model workers[WORKERS];
    atomic_int pulls;
    atomic_int failed_writes;
} * shared;

static float start[COUNT];
static float drift[COUNT];
static uint64_t last_step;
static pulse_sync *own_sync;

static void define(uint64_t step, model *out) {
    out->step = step;
    for (size_t i = 0; i < COUNT; i++)
        out->weights[i] = (uint16_t)(pl_bits(start[i] + drift[i] * (float)step) >> 16);
}

static bool is_whole(const model *found) {
    static model ideal;
    define(found->step, &ideal);
    return memcmp(found, &ideal, sizeof ideal) == 0;
}

#define TENSORS(m)                                                                                 \
    (const pulse_tensor[]) {                                                                       \
        {"step", &(m)->step, 1, PULSE_U64}, {                                                      \
            "weights", (m)->weights, COUNT, PULSE_BF16                                             \
        }                                                                                          \
    }

static void publish(rng *random) {
    static model snapshot;
    static model next;
    const pulse_chain_config config = {sizeof config, 20, 30};
    for (uint64_t step = 0; failed_expectations() == 0; usleep(1000)) {
        uint64_t latest;
        step = pulse_chain_latest("chain", &latest) == PULSE_OK ? latest + 1 : step;
        if (step > last_step)
            continue;
        if (random_below(random, 20))
            pulse_chain_pull(own_sync, "chain", TENSORS(&snapshot), 2, PULSE_ANY_STEP, NULL);
        define(step, &next);
        pulse_status status = pulse_chain_publish(own_sync, "chain", TENSORS(&snapshot),
                                                  TENSORS(&next), 2, step, &config, NULL);
        shared->failed_writes += status == PULSE_ERROR_IO;
        if (status == PULSE_ERROR_CONFLICT && strstr(pulse_last_error(), "since this one")) {
            pulse_sync_destroy(own_sync); /* a new one may take the chain back */
            EXPECT_OK(pulse_sync_create(1, &own_sync));
            continue;
        }
        /* The other publisher may have gone on, and pruned this step. */
        if (status != PULSE_ERROR_IO && status != PULSE_ERROR_NOT_FOUND &&
            (status != PULSE_ERROR_CONFLICT || !strstr(pulse_last_error(), "older than")))
            EXPECT(EXPECT_OK(status) && memcmp(&snapshot, &next, sizeof next) == 0);
    }
}

static void pull(model *own) {
    pulse_sync_report report = PULSE_SYNC_REPORT_INIT;
    uint64_t latest;
    if (pulse_chain_latest("chain", &latest) == PULSE_OK &&
        EXPECT_OK(pulse_chain_pull(own_sync, "chain", TENSORS(own), 2, PULSE_ANY_STEP, &report)))
        shared->pulls += EXPECT(own->step == report.step && report.step >= latest && is_whole(own));
}

/* Returns its step, or PULSE_ANY_STEP if there is none yet. */
static uint64_t check_file(void) {
    static model found;
    FILE *file = fopen("model.safetensors", "rb");
    if (!file)
        return PULSE_ANY_STEP;
    EXPECT(fseek(file, -(long)sizeof found, SEEK_END) == 0 &&
           fread(&found, sizeof found, 1, file) == 1 && is_whole(&found));
    fclose(file);
    return found.step;
}

static pid_t spawn(int player, rng *random, const char *command) {
    bool is_new = random_below(random, 4) == 0;
    pid_t child = fork();
    if (child != 0)
        return child;
    alarm(600);
    if (player == PLAYERS - 1) {
        if (is_new)
            unlink("model.safetensors");
        dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
        execl(command, command, "pull", "-qf", "--interval=0.003", "chain", "model.safetensors",
              NULL);
        _exit(1);
    }
    EXPECT_OK(pulse_sync_create(1, &own_sync));
    if (player < PUBLISHERS)
        publish(random);
    model *own = &shared->workers[(player + WORKERS - PUBLISHERS) % WORKERS];
    if (is_new)
        memset(own, 0, sizeof *own);
    for (; failed_expectations() == 0; usleep((unsigned)random_below(random, 30000)))
        pull(own);
    _exit(1);
}

static void end(pid_t child) {
    int status = 0;
    kill(child, SIGKILL);
    EXPECT(waitpid(child, &status, 0) == child && WIFSIGNALED(status) &&
           WTERMSIG(status) == SIGKILL);
}

static void fill_disk(void) {
    static const char block[4096];
    int filler = open("filler", O_WRONLY | O_CREAT, 0600);
    for (int turn = 0; turn < 30; turn++, usleep(1000))
        while (write(filler, block, sizeof block) > 0)
            continue;
    close(filler);
    unlink("filler");
}

static void limit_writes(pid_t child, rlim_t size) {
    prlimit(child, RLIMIT_FSIZE, &(struct rlimit){size, RLIM_INFINITY}, NULL);
    usleep(10000);
    prlimit(child, RLIMIT_FSIZE, &(struct rlimit){RLIM_INFINITY, RLIM_INFINITY}, NULL);
}

int main(int argc, char **argv) {
    struct statvfs disk;
    char *command = argc == 4 ? realpath(argv[3], NULL) : NULL;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (!command || chdir(argv[1]) != 0 || statvfs(".", &disk) != 0 || shared == MAP_FAILED)
        abort();
    bool fills = disk.f_blocks * disk.f_frsize <= 16 << 20;
    last_step = strtoull(argv[2], NULL, 10);
    signal(SIGXFSZ, SIG_IGN);
    rng random = {1};
    for (size_t i = 0; i < COUNT; i++) {
        start[i] = 0.027F * random_normal(&random);
        drift[i] = 1e-6F * random_normal(&random);
    }
    pid_t players[PLAYERS];
    for (int i = 0; i < PLAYERS; i++)
        players[i] = spawn(i, &random, command);
    int kills = 0;
    for (uint64_t latest = 0; latest < last_step && failed_expectations() == 0; kills++) {
        usleep((unsigned)random_below(&random, 10000));
        int victim = (int)random_below(&random, PLAYERS);
        end(players[victim]);
        check_file();
        players[victim] = spawn(victim, &random, command);
        if (kills % 16 == 0 && fills)
            fill_disk();
        else if (kills % 4 == 0)
            limit_writes(players[random_below(&random, PUBLISHERS)], random_below(&random, 2000));
        pulse_chain_latest("chain", &latest);
    }
    for (int waits = 0; check_file() != last_step && waits < 3000; waits++)
        usleep(10000);
    for (int i = 0; i < PLAYERS; i++)
        end(players[i]);
    EXPECT_OK(pulse_sync_create(1, &own_sync));
    for (model *own = shared->workers; own < shared->workers + WORKERS; own++) {
        pull(own);
        EXPECT(own->step == last_step);
    }
    EXPECT(check_file() == last_step && shared->failed_writes > 0);
    printf("%llu steps, %d kills, %d failed writes%s, %d pulls checked\n",
           (unsigned long long)last_step, kills, shared->failed_writes,
           fills ? " with the disk filled" : "", shared->pulls);
    pulse_sync_destroy(own_sync);
    free(command);
    return failed_expectations() > 0;
}
