/* 64-bit NEON with the dot-product extension, and with or without i8mm. */
#pragma once
#include <arm_neon.h>

#define TILE_ROWS 8
/* sdot takes signed weights. */
#define WIDE_BIAS 128

INLINE vf load_half(const void *p) { return (vf)vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }
INLINE void store_half(void *p, vf x) { vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32((float32x4_t)x))); }
INLINE vf multiply_add(vf a, vf b, vf c) {
    return (vf)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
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

#ifdef FXQ_I8MM
#define SQUARE_PRODUCTS 1

/* Exchanges the second half of `a` with the first half of `b`. */
INLINE void swap_corners(vi *a, vi *b) {
    const int64x2_t x = (int64x2_t)*a, y = (int64x2_t)*b;
    *a = (vi)vzip1q_s64(x, y);
    *b = (vi)vzip2q_s64(x, y);
}

/* Eight inputs of two rows, times the `first` and the `second` quad of one `pair` of columns. */
INLINE vi square_add(vi sums, vu first, vu second, int pair, vi inputs, int bits) {
    const uint32x4_t a = (uint32x4_t)first, b = (uint32x4_t)second;
    const vu weights = (vu)(pair ? vzip2q_u32(a, b) : vzip1q_u32(a, b)) ^ (bits == 8 ? 0x80808080u : 0);
    return (vi)vmmlaq_s32((int32x4_t)sums, (int8x16_t)inputs, (int8x16_t)weights);
}
#endif
