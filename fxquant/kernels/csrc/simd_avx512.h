/* AVX-512, with or without VNNI. */
#pragma once
#include <immintrin.h>

#define TILE_ROWS 8

INLINE vf load_half(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE void store_half(void *p, vf x) { _mm256_storeu_si256(p, _mm512_cvtps_ph(x, 0)); }
INLINE vi load_bytes(const void *p) { return (vi)_mm512_cvtepu8_epi32(_mm_loadu_si128(p)); }
INLINE vi load_signed_bytes(const void *p) { return (vi)_mm512_cvtepi8_epi32(_mm_loadu_si128(p)); }
INLINE void store_bytes(void *p, vi x) { _mm_storeu_si128(p, _mm512_cvtepi32_epi8((__m512i)x)); }
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vf minimum(vf a, vf b) { return _mm512_min_ps(a, b); }
INLINE vf maximum(vf a, vf b) { return _mm512_max_ps(a, b); }
INLINE float sum_lanes(vf x) { return _mm512_reduce_add_ps(x); }
INLINE int32_t sum_ints(vi x) { return _mm512_reduce_add_epi32((__m512i)x); }
INLINE float max_lanes(vf x) { return _mm512_reduce_max_ps(x); }

INLINE void sum_lanes4(float *out, vf a, vf b, vf c, vf d) {
    vf ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    vf cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    vf all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
    _mm_storeu_ps(out, _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1));
}

INLINE vu look_up(const uint8_t *table, vu bytes) {
    __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (vu)_mm512_shuffle_epi8(entries, (__m512i)bytes);
}

#ifdef FXQ_AVX512

INLINE vi dot_add(vi sums, vu weights, vi inputs, int bits) {
    (void)bits;
    /* With the intrinsic, GCC copies every accumulator once an iteration. */
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
}

#else

INLINE vi multiply_byte_pairs(vu a, vi b) { return (vi)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE vi multiply_short_pairs(vi a, vi b) { return (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#include "simd_pairs.h"

#endif
