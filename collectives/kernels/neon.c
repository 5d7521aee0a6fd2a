/* The kernels for NEON on AArch64. */
#include <arm_neon.h>

#define LANES 4
#include "kernels/vector.h"

/* Permutations for `compress` and `expand`: for each mask of lanes, the source of each byte. An
 * index of 0xFF gives zero. */
static uints compress_table[1 << LANES];
static uints expand_table[1 << LANES];

static const uint32x4_t lane_bits = {1, 2, 4, 8};

INLINE lanes differ(floats a, floats b) {
    return vaddvq_u32(vbicq_u32(lane_bits, vceqq_f32((float32x4_t)a, (float32x4_t)b)));
}

INLINE lanes below(uints a, uints b) {
    return vaddvq_u32(vandq_u32(lane_bits, vcltq_u32((uint32x4_t)a, (uint32x4_t)b)));
}

INLINE uints maximum(uints a, uints b) {
    return (uints)vmaxq_u32((uint32x4_t)a, (uint32x4_t)b);
}

INLINE uints minimum(uints a, uints b) {
    return (uints)vminq_u32((uint32x4_t)a, (uint32x4_t)b);
}

INLINE uints swap_lanes(uints x, unsigned distance) {
    return (uints)(distance == 1 ? vrev64q_u32((uint32x4_t)x)
                                 : vextq_u32((uint32x4_t)x, (uint32x4_t)x, 2));
}

INLINE longs multiply_low(longs x, uint32_t factor) {
    return (longs)vmull_n_u32(vmovn_u64((uint64x2_t)x), factor);
}

INLINE floats round_down(floats x) {
    return (floats)vrndmq_f32((float32x4_t)x);
}

INLINE bool any(uints x) {
    return vmaxvq_u32((uint32x4_t)x) != 0;
}

INLINE bytes narrow(const uints *four) {
    uint16x8_t low = vuzp1q_u16((uint16x8_t)four[0], (uint16x8_t)four[1]);
    uint16x8_t high = vuzp1q_u16((uint16x8_t)four[2], (uint16x8_t)four[3]);
    return (bytes)vuzp1q_u8((uint8x16_t)low, (uint8x16_t)high);
}

INLINE uints zip_low(uints a, uints b) {
    return (uints)vzip1q_u32((uint32x4_t)a, (uint32x4_t)b);
}

INLINE uints zip_high(uints a, uints b) {
    return (uints)vzip2q_u32((uint32x4_t)a, (uint32x4_t)b);
}

INLINE uint64_t bytes_below(bytes a, bytes b) {
    const uint8x16_t places = {1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128};
    uint8x16_t bits = vandq_u8(vcltq_u8((uint8x16_t)a, (uint8x16_t)b), places);
    return vaddv_u8(vget_low_u8(bits)) | (uint64_t)vaddv_u8(vget_high_u8(bits)) << 8;
}

INLINE floats fused(floats a, floats b, floats c) {
    return (floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE floats keep(floats x, lanes chosen) {
    return (floats)vandq_u32((uint32x4_t)x, vtstq_u32(vdupq_n_u32(chosen), lane_bits));
}

INLINE floats compress(floats x, lanes chosen) {
    return (floats)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)compress_table[chosen]);
}

INLINE floats expand(floats x, lanes chosen) {
    return (floats)vqtbl1q_u8((uint8x16_t)x, (uint8x16_t)expand_table[chosen]);
}

/* A plain store is enough, since Arm cores detect whole-line writes by themselves. */
INLINE void stream(float *to, floats x) {
    store(to, x);
}

INLINE void end_streams(void) {
}

static uint32_t bytes_of_lane(uint32_t lane) {
    return 0x03020100U + 0x04040404U * lane;
}

void pl_install_neon(pl_kernels *kernels) {
    for (lanes chosen = 0; chosen < 1 << LANES; chosen++) {
        uint32_t packed = 0;
        expand_table[chosen] = splat_bits(UINT32_MAX);
        for (uint32_t lane = 0; lane < LANES; lane++) {
            if (chosen >> lane & 1) {
                compress_table[chosen][packed] = bytes_of_lane(lane);
                expand_table[chosen][lane] = bytes_of_lane(packed++);
            }
        }
    }
    install_vector(kernels);
}
