/* AVX2 with FMA and F16C, with or without the 256-bit VNNI instructions. */
#pragma once
#include <immintrin.h>

#define TILE_ROWS 4

INLINE vf load_half(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE void store_half(void *p, vf x) { _mm_storeu_si128(p, _mm256_cvtps_ph(x, 0)); }
INLINE vi load_bytes(const void *p) { return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64(p)); }
INLINE vi load_signed_bytes(const void *p) { return (vi)_mm256_cvtepi8_epi32(_mm_loadl_epi64(p)); }
INLINE vf multiply_add(vf a, vf b, vf c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vf minimum(vf a, vf b) { return _mm256_min_ps(a, b); }
INLINE vf maximum(vf a, vf b) { return _mm256_max_ps(a, b); }

INLINE void store_bytes(void *p, vi x) {
    __m256i quads = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
    __m128i high = _mm256_extracti128_si256(quads, 1);
    _mm_storel_epi64(p, _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), high));
}

#define PANEL_BYTES 1
INLINE void store_panel_bytes(void *p, vi low, vi high, int32_t addend) {
    const __m256i both = _mm256_blend_epi16((__m256i)low, _mm256_slli_epi32((__m256i)high, 16), 0xaa);
    const __m256i quads = _mm256_shuffle_epi8(both, _mm256_set1_epi64x(0x0e0a06020c080400));
    const __m128i bytes =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256(quads, 1));
    _mm_storeu_si128(p, _mm_add_epi8(bytes, _mm_set1_epi8(addend)));
}

INLINE float sum_lanes(vf x) {
    __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

INLINE int32_t sum_ints(vi x) {
    __m256i all = (__m256i)x;
    __m128i four = _mm_add_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
    __m128i two = _mm_add_epi32(four, _mm_unpackhi_epi64(four, four));
    return _mm_cvtsi128_si32(two) + _mm_extract_epi32(two, 1);
}

INLINE float max_lanes(vf x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return MAX(two[0], two[1]);
}

INLINE void sum_lanes4(float *out, vf a, vf b, vf c, vf d) {
    vf ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    vf cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    vf all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
    _mm_storeu_ps(out, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
}

INLINE vu look_up(const uint8_t *table, vu bytes) {
    __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (vu)_mm256_shuffle_epi8(entries, (__m256i)bytes);
}

#ifdef FXQ_AVX_VNNI

INLINE vi dot_add(vi sums, vu weights, vi inputs, int bits) {
    (void)bits;
    /* With the intrinsic, GCC copies every accumulator once an iteration. */
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
    return sums;
}

#else

INLINE vi multiply_byte_pairs(vu a, vi b) { return (vi)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE vi multiply_short_pairs(vi a, vi b) { return (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#include "simd_pairs.h"
#define CROSSED_PRODUCTS 1
#define SMALL_INPUTS 1

#endif
