#include "codec/rice.h"

static void complement(uint64_t *set, size_t size) {
    for (size_t word = 0; word < size / 64; word++)
        set[word] = ~set[word];
    set[size / 64] ^= (UINT64_C(1) << size % 64) - 1;
}

uint8_t *pl_rice_write(const pl_kernels *kernels, uint64_t *set, size_t size, size_t count,
                       uint64_t *scratch, uint8_t *out) {
    size_t words = pl_ceil_div(size, 64);
    bool absent = pl_rice_parameter(size - count, size) > 0 || count == size;
    if (absent) {
        complement(set, size);
        count = size - count;
    }
    unsigned parameter = pl_rice_parameter(count, size);
    *out++ = (uint8_t)(parameter | (absent ? PL_RICE_COMPLEMENT : 0));
    out = pl_put_varint(out, count);
    if (count == 0)
        return out;

    size_t bytes = pl_ceil_div(size, 8);
    if (parameter > 0) {
        bytes = kernels->write_gaps(set, words, count, parameter, out, scratch);
        out += pl_ceil_div(count * parameter, 8);
    }
    out = pl_put_varint(out, bytes);
    return (uint8_t *)memcpy(out, parameter > 0 ? scratch : set, bytes) + bytes;
}

/* Lists the members in `places`, or if that is NULL, marks them in `set`. */
static bool read_members(const pl_kernels *kernels, pl_span *packet, size_t count,
                         unsigned parameter, uint64_t *set, uint16_t *places, size_t size,
                         uint64_t *scratch) {
    pl_span low_bits;
    size_t bytes;
    if (!pl_take(packet, pl_ceil_div(count * parameter, 8), &low_bits) ||
        !pl_take_varint(packet, &bytes) || bytes > pl_ceil_div(size, 8))
        return false;
    uint64_t *unary = parameter > 0 ? scratch : set;
    size_t words = pl_ceil_div(bytes, 8);
    unary[bytes / 8] = 0;
    if (!pl_take_into(packet, unary, bytes) || kernels->popcount(unary, words) != count)
        return false;
    if (parameter == 0)
        return set[size / 64] >> size % 64 == 0;
    return places ? kernels->read_places(unary, words, count, parameter, low_bits, places, size)
                  : kernels->read_gaps(unary, words, count, parameter, low_bits, set, size);
}

bool pl_rice_list(const pl_kernels *kernels, pl_span *packet, size_t count, uint16_t *places,
                  size_t size, uint64_t *scratch) {
    uint8_t parameter;
    size_t members;
    return pl_take_into(packet, &parameter, 1) && parameter > 0 &&
           parameter <= PL_MOST_RICE_PARAMETER && pl_take_varint(packet, &members) &&
           members == count &&
           read_members(kernels, packet, count, parameter, NULL, places, size, scratch);
}

bool pl_rice_read(const pl_kernels *kernels, pl_span *packet, uint64_t *set, size_t size,
                  size_t *members, uint64_t *scratch) {
    uint8_t head;
    size_t count;
    if (!pl_take_into(packet, &head, 1) || !pl_take_varint(packet, &count))
        return false;
    unsigned parameter = head & ~(unsigned)PL_RICE_COMPLEMENT;
    memset(set, 0, (size / 64 + 2) * sizeof *set);
    if (parameter > PL_MOST_RICE_PARAMETER ||
        (count > 0 && !read_members(kernels, packet, count, parameter, set, NULL, size, scratch)))
        return false;
    if (head & PL_RICE_COMPLEMENT)
        complement(set, size);
    *members = head & PL_RICE_COMPLEMENT ? size - count : count;
    return true;
}
