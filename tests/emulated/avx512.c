/* The AVX-512 kernels on SIMDe's portable intrinsics, so that any machine tests them. This file
 * takes the place of kernels/dispatch.c. */
#include "kernels/portable.h" /* first, since xxHash uses the real intrinsics */

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <math.h>
#include <pthread.h>
#include <simde/x86/avx512.h>
#include <string.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,bugprone-suspicious-include) */

/* What SIMDe 0.7 lacks, and a fused multiply-add, which it rounds twice. */
typedef simde__mmask16 __mmask16;

#define LANEWISE(type, count, value)                                                               \
    type result;                                                                                   \
    for (int i = 0; i < (count); i++)                                                              \
        result[i] = (value);                                                                       \
    return result

static __m512 fmadd(__m512 a, __m512 b, __m512 c) {
    LANEWISE(__m512, 16, fmaf(a[i], b[i], c[i]));
}

static __m512 mask_expand(__m512 others, __mmask16 chosen, __m512 x) {
    int next = 0;
    LANEWISE(__m512, 16, chosen >> i & 1 ? x[next++] : others[i]);
}

static __m512 floor_lanes(__m512 x) {
    LANEWISE(__m512, 16, floorf(x[i]));
}

#undef _mm512_floor_ps
#undef _mm512_fmadd_ps
#undef _mm512_mask_expand_ps
#define _mm512_floor_ps floor_lanes
#define _mm512_fmadd_ps fmadd
#define _mm512_mask_expand_ps mask_expand

#define PL_EMULATED_AVX512
#include "kernels/avx512.c"

/* NOLINTEND(bugprone-reserved-identifier,bugprone-suspicious-include) */

static pl_kernels table = {.name = "avx512"};

static void fill_table(void) {
    pl_install_scalar(&table);
    pl_install_avx512(&table);
}

const pl_kernels *pl_kernels_find(const char *name, const char **why) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_table);
    *why = "this program has only avx512";
    return name && strcmp(name, table.name) == 0 ? &table : NULL;
}
