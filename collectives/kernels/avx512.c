/* The kernels for AVX-512 F, BW, DQ and VL. */
#ifndef PL_EMULATED_AVX512 /* the tests bring their own intrinsics */
#include <immintrin.h>
#endif

#define LANES 16
#include "kernels/vector.h"

INLINE lanes differ(floats a, floats b) {
    return _mm512_cmp_ps_mask(a, b, _CMP_NEQ_UQ);
}

INLINE lanes below(uints a, uints b) {
    return _mm512_cmpgt_epi32_mask((__m512i)b, (__m512i)a);
}

INLINE uints maximum(uints a, uints b) {
    return (uints)_mm512_max_epu32((__m512i)a, (__m512i)b);
}

INLINE uints minimum(uints a, uints b) {
    return (uints)_mm512_min_epu32((__m512i)a, (__m512i)b);
}

INLINE uints swap_lanes(uints x, unsigned distance) {
    const uints lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (uints)_mm512_permutexvar_epi32((__m512i)(lane ^ distance), (__m512i)x);
}

INLINE longs multiply_low(longs x, uint32_t factor) {
    return (longs)_mm512_mul_epu32((__m512i)x, (__m512i)splat_bits(factor));
}

INLINE floats round_down(floats x) {
    return _mm512_floor_ps(x);
}

INLINE bool any(uints x) {
    return _mm512_test_epi32_mask((__m512i)x, (__m512i)x) != 0;
}

INLINE bytes narrow(const uints *four) {
    __m512i low = _mm512_packs_epi32((__m512i)four[0], (__m512i)four[1]);
    __m512i high = _mm512_packs_epi32((__m512i)four[2], (__m512i)four[3]);
    /* Packing works within each quarter, which leaves groups of four out of order. */
    const uints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (bytes)_mm512_permutexvar_epi32((__m512i)order, _mm512_packus_epi16(low, high));
}

INLINE uints zip_low(uints a, uints b) {
    return (uints)_mm512_unpacklo_epi32((__m512i)a, (__m512i)b);
}

INLINE uints zip_high(uints a, uints b) {
    return (uints)_mm512_unpackhi_epi32((__m512i)a, (__m512i)b);
}

INLINE uint64_t bytes_below(bytes a, bytes b) {
    return _mm512_cmplt_epu8_mask((__m512i)a, (__m512i)b);
}

INLINE floats fused(floats a, floats b, floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE floats keep(floats x, lanes chosen) {
    return _mm512_maskz_mov_ps((__mmask16)chosen, x);
}

/* Compress within registers, since the form that stores to memory is microcoded on Zen 4. */
INLINE floats compress(floats x, lanes chosen) {
    return _mm512_mask_compress_ps(x, (__mmask16)chosen, x);
}

INLINE floats expand(floats x, lanes chosen) {
    return _mm512_mask_expand_ps(splat(0), (__mmask16)chosen, x);
}

INLINE void stream(float *to, floats x) {
    _mm_stream_ps(to, _mm512_castps512_ps128(x));
    _mm_stream_ps(to + 4, _mm512_extractf32x4_ps(x, 1));
    _mm_stream_ps(to + 8, _mm512_extractf32x4_ps(x, 2));
    _mm_stream_ps(to + 12, _mm512_extractf32x4_ps(x, 3));
}

INLINE void end_streams(void) {
    _mm_sfence();
}

void pl_install_avx512(pl_kernels *kernels) {
    install_vector(kernels);
}
