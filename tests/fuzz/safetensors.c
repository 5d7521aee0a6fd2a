/* The command's reader of safetensors. The parts of a file that it accepts must be the whole file,
 * end to end. With a first byte of '{', the input is a header alone, and gets 256 bytes of data. */
#include <sys/mman.h>
#include <unistd.h>

#include "fuzz/target.h"
#include "read_checkpoint.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    int file = memfd_create("checkpoint", 0);
    uint64_t length = size;
    bool is_header = size > 0 && data[0] == '{';
    REQUIRE(!is_header || write(file, &length, sizeof length) == sizeof length);
    REQUIRE(write(file, data, size) == (ssize_t)size);
    uint64_t total = is_header ? sizeof length + size + 256 : size;
    REQUIRE(ftruncate(file, (off_t)total) == 0);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    source read;
    pl_error error = {0};
    if (open_source(&read, path, &(selection){0}, &error)) {
        uint64_t at = 0;
        const pl_checkpoint *all = &read.checkpoint;
        for (const pl_part *part = all->parts; part < all->parts + all->count; part++) {
            REQUIRE(part->offset == at || part->count == 0);
            REQUIRE(part->ndim < 0 || pl_shape_fits(part->shape, part->ndim, part->count));
            REQUIRE(pl_find_namesake(all, part) == part);
            at += pl_part_bytes(part);
        }
        REQUIRE(at == total);
    } else {
        REQUIRE(error.status == PULSE_ERROR_CORRUPT);
    }
    close_source(&read);
    close(file);
    return 0;
}

void make_seeds(void (*take)(const void *data, size_t size)) {
    static const char *const headers[] = {
        "{\"a\":{\"dtype\":\"BF16\",\"shape\":[2,3],\"data_offsets\":[0,12]},"
        "\"b\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[16,24]}}  ",
        "{\"__metadata__\":{\"k\":\"\\u00e9\\\"\"},"
        "\"0:\":{\"dtype\":\"F4\",\"shape\":[8],\"data_offsets\":[4,8]},"
        "\"\":{\"dtype\":\"F8_E4M3\",\"shape\":[0,9223372036854775807],\"data_offsets\":[5,5]}}"};
    for (size_t i = 0; i < sizeof headers / sizeof *headers; i++)
        take(headers[i], strlen(headers[i]));
    take("\2\0\0\0\0\0\0\0{}data", 14);
}
