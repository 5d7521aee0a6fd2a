/* The kernels for AVX2, with FMA and BMI2. */
#include <immintrin.h>

#define LANES 8
#include "kernels/vector.h"

/* Permutations for `compress` and `expand`: for each mask of lanes, the source of each lane. In
 * `expand_table`, the sign bit marks the chosen lanes. */
static uints compress_table[1 << LANES];
static uints expand_table[1 << LANES];

INLINE lanes differ(floats a, floats b) {
    return (lanes)_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_NEQ_UQ));
}

INLINE lanes below(uints a, uints b) {
    return (lanes)_mm256_movemask_ps((__m256)(a - b));
}

INLINE uints maximum(uints a, uints b) {
    return (uints)_mm256_max_epu32((__m256i)a, (__m256i)b);
}

INLINE uints minimum(uints a, uints b) {
    return (uints)_mm256_min_epu32((__m256i)a, (__m256i)b);
}

INLINE uints swap_lanes(uints x, unsigned distance) {
    if (distance == 1)
        return (uints)_mm256_shuffle_epi32((__m256i)x, _MM_SHUFFLE(2, 3, 0, 1));
    if (distance == 2)
        return (uints)_mm256_shuffle_epi32((__m256i)x, _MM_SHUFFLE(1, 0, 3, 2));
    return (uints)_mm256_permute2x128_si256((__m256i)x, (__m256i)x, 1);
}

INLINE longs multiply_low(longs x, uint32_t factor) {
    return (longs)_mm256_mul_epu32((__m256i)x, (__m256i)splat_bits(factor));
}

INLINE floats round_down(floats x) {
    return _mm256_floor_ps(x);
}

INLINE bool any(uints x) {
    return !_mm256_testz_si256((__m256i)x, (__m256i)x);
}

INLINE bytes narrow(const uints *four) {
    __m256i low = _mm256_packs_epi32((__m256i)four[0], (__m256i)four[1]);
    __m256i high = _mm256_packs_epi32((__m256i)four[2], (__m256i)four[3]);
    /* Packing works within each half, which leaves groups of four out of order. */
    return (bytes)_mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high),
                                              _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

INLINE uints zip_low(uints a, uints b) {
    return (uints)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b);
}

INLINE uints zip_high(uints a, uints b) {
    return (uints)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
}

INLINE uint64_t bytes_below(bytes a, bytes b) {
    return (uint32_t)_mm256_movemask_epi8(
        _mm256_cmpgt_epi8((__m256i)(b ^ 0x80), (__m256i)(a ^ 0x80)));
}

INLINE floats fused(floats a, floats b, floats c) {
    return _mm256_fmadd_ps(a, b, c);
}

INLINE floats keep(floats x, lanes chosen) {
    return _mm256_blendv_ps(_mm256_setzero_ps(), x, (__m256)expand_table[chosen]);
}

INLINE floats compress(floats x, lanes chosen) {
    return _mm256_permutevar8x32_ps(x, (__m256i)compress_table[chosen]);
}

INLINE floats expand(floats x, lanes chosen) {
    return keep(_mm256_permutevar8x32_ps(x, (__m256i)expand_table[chosen]), chosen);
}

INLINE void stream(float *to, floats x) {
    _mm_stream_ps(to, _mm256_castps256_ps128(x));
    _mm_stream_ps(to + 4, _mm256_extractf128_ps(x, 1));
}

INLINE void end_streams(void) {
    _mm_sfence();
}

void pl_install_avx2(pl_kernels *kernels) {
    for (lanes chosen = 0; chosen < 1 << LANES; chosen++) {
        uint32_t packed = 0;
        for (uint32_t lane = 0; lane < LANES; lane++) {
            if (chosen >> lane & 1) {
                compress_table[chosen][packed] = lane;
                expand_table[chosen][lane] = 0x80000000U | packed++;
            }
        }
    }
    install_vector(kernels);
}
