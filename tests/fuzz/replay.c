/* Runs a target without libFuzzer.
 *
 *     TARGET [FILE...]        on its seeds, on some damaged copies of each, and on these files
 *     TARGET --seeds FOLDER   writes the seeds there
 *
 * The build sets COPIES, the number of copies of each seed. The first is whole, and the others
 * have one to three bits flipped. */
#include <string.h>

#include "fuzz/target.h"
#include "support/data.h"
#include "sync/store.h"

static const char *folder;
static size_t inputs;

static void save(const void *data, size_t size) {
    char path[4096];
    snprintf(path, sizeof path, "%s/seed-%zu", folder, inputs++);
    FILE *file = fopen(path, "wb");
    REQUIRE(file && fwrite(data, 1, size, file) == size && fclose(file) == 0);
}

static void try_with_damage(const void *data, size_t size) {
    rng random = {inputs};
    for (size_t number = 0; number < COPIES; number++, inputs++) {
        uint8_t *copy = memcpy(allocate(size, 1), data, size);
        for (size_t i = 0; i < (3 * number + COPIES - 1) / COPIES; i++)
            copy[random_below(&random, size)] ^= (uint8_t)(1 << random_below(&random, 8));
        LLVMFuzzerTestOneInput(copy, size);
        free(copy);
    }
}

static void try_file(const char *path) {
    pl_store file;
    pl_error error = {0};
    REQUIRE(pl_store_open(&file, path, &error));
    uint8_t *data = allocate(file.size, 1);
    REQUIRE(pl_store_read(&file, 0, file.size, data, &error) != NULL);
    LLVMFuzzerTestOneInput(data, file.size);
    inputs++;
    free(data);
    pl_store_close(&file);
}

int main(int argc, char **argv) {
    if (argc == 3 && strcmp(argv[1], "--seeds") == 0) {
        folder = argv[2];
        make_seeds(save);
        return 0;
    }
    make_seeds(try_with_damage);
    for (int i = 1; i < argc; i++)
        try_file(argv[i]);
    printf("%zu inputs ran, and %d checks failed\n", inputs, failed_expectations());
    return failed_expectations() != 0;
}
