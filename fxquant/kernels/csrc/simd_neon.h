/* 64-bit NEON with the dot-product extension. */
#pragma once
#include <arm_neon.h>

#define TILE_ROWS 8
/* sdot takes signed weights. */
#define WIDE_BIAS 128

INLINE vf load_half(const void *p) { return (vf)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE void store_half(void *p, vf x) { vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)x))); }
INLINE vf minimum(vf a, vf b) { return choose(a < b, a, b); }
INLINE vf maximum(vf a, vf b) { return choose(a > b, a, b); }
INLINE float sum_lanes(vf x) { return vaddvq_f32((float32x4_t)x); }
INLINE int32_t sum_ints(vi x) { return vaddvq_s32((int32x4_t)x); }
INLINE float max_lanes(vf x) { return vmaxvq_f32((float32x4_t)x); }

INLINE vi load_bytes(const void *p) {
    return (vi)vmovl_u16(vget_low_u16(vmovl_u8(vget_low_u8((uint8x16_t)splat_quad(p)))));
}

INLINE vi load_signed_bytes(const void *p) {
    return (vi)vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)splat_quad(p)))));
}

INLINE void store_bytes(void *p, vi x) {
    int16x4_t halves = vmovn_s32((int32x4_t)x);
    int8x8_t bytes = vmovn_s16(vcombine_s16(halves, halves));
    memcpy(p, &bytes, LANES);
}

INLINE void sum_lanes4(float *out, vf a, vf b, vf c, vf d) {
    float32x4_t ab = vpaddq_f32((float32x4_t)a, (float32x4_t)b);
    vst1q_f32(out, vpaddq_f32(ab, vpaddq_f32((float32x4_t)c, (float32x4_t)d)));
}

INLINE vu look_up(const uint8_t *table, vu bytes) {
    return (vu)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
}

INLINE vi dot_add(vi sums, vu weights, vi inputs, int bits) {
    if (bits == 8)
        weights ^= 0x80808080u;
    return (vi)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
}
