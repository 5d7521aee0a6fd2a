/* `extract` and `deposit` for x86 processors whose PEXT and PDEP are fast. */
#include <immintrin.h>

#include "kernels/kernels.h"
#include "kernels/word_stream.h"

static size_t extract(const uint64_t *bits, const uint64_t *mask, size_t words, uint64_t *stream) {
    word_writer writer = {.next = stream};
    for (size_t word = 0; word < words; word++)
        put_word(&writer, _pext_u64(bits[word], mask[word]),
                 (unsigned)__builtin_popcountll(mask[word]));
    return finish_words(&writer, stream);
}

static void deposit(const uint64_t *stream, const uint64_t *mask, size_t words, uint64_t *bits) {
    size_t at = 0;
    for (size_t word = 0; word < words; word++) {
        bits[word] |= _pdep_u64(peek_word(stream, at), mask[word]);
        at += (size_t)__builtin_popcountll(mask[word]);
    }
}

void pl_install_pext(pl_kernels *kernels) {
    kernels->extract = extract;
    kernels->deposit = deposit;
}
