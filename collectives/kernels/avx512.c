/* AVX-512 F, BW, DQ and VL. */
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

INLINE floats fused(floats a, floats b, floats c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE doubles add_squares(doubles sum, floats x) {
    doubles low = _mm512_cvtps_pd(_mm512_castps512_ps256(x));
    doubles high = _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1));
    return sum + _mm512_fmadd_pd(low, low, high * high);
}

INLINE floats keep(floats x, lanes chosen) {
    return _mm512_maskz_mov_ps((__mmask16)chosen, x);
}

/* In registers: the form that stores to memory is microcoded on Zen 4. */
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
