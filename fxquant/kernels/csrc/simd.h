/* Vectors of the chosen instruction set's width, and the few operations that differ between sets.
 *
 * Each set defines:
 *   LANES, TILE_ROWS        floats in a vector; input rows that one register tile holds
 *   load_half, store_half   float16 <-> float
 *   load_bytes, load_signed_bytes, store_bytes   one byte <-> one lane
 *   minimum, maximum        these return the second argument when either is NaN
 *   multiply_add            a * b + c, fused wherever it can be, so that every tile rounds alike
 *   sum_lanes, sum_lanes4   horizontal sums of one vector and of four
 *   sum_ints, max_lanes     the other horizontal reductions
 *   look_up                 each byte replaced by an entry of a 16-byte table
 *   dot_add                 sums += four unsigned weight bytes . four signed input bytes, exactly
 * An instruction set whose dot_add keeps 16-bit sums for small weights defines NARROW_SUMS and
 * widen_sums. One whose dot_add reads 8-bit weights less 128 defines WIDE_BIAS. One that cannot multiply
 * 8-bit weights exactly as bytes defines SPLIT_INPUTS and dot_add_plane: it then gets each input row as
 * two planes of int16, the even codes and the odd ones. If it also defines CROSSED_PRODUCTS, many rows are
 * multiplied as crossed.h describes, and with SMALL_INPUTS as small_inputs.h does where it can. One that
 * multiplies small matrices defines SQUARE_PRODUCTS, square_add and swap_corners. */
#pragma once
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

#if defined(FXQ_AVX512) || defined(FXQ_AVX512_BW)
#define LANES 16
#elif defined(FXQ_AVX2) || defined(FXQ_AVX_VNNI)
#define LANES 8
#elif !defined(LANES) /* tests widen the portable vectors */
#define LANES 4
#endif

/* Output columns that are packed and computed together. */
#define PANEL (2 * LANES)

typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef uint16_t vh __attribute__((vector_size(2 * LANES)));

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

INLINE vf splat(float x) { return x - (vf){0}; }
INLINE vi splat_int(int32_t x) { return x + (vi){0}; }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vf choose(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }

/* With constant lanes this is one instruction. Clang finds that from the loop, and GCC does not. */
INLINE vf pick_lanes(vf x, vi lanes) {
#ifdef __clang__
    vf picked;
    UNROLL for (int i = 0; i < LANES; i++) picked[i] = x[lanes[i]];
    return picked;
#else
    return __builtin_shuffle(x, lanes);
#endif
}

INLINE vf load(const void *p) {
    vf x;
    memcpy(&x, p, sizeof x);
    return x;
}

INLINE void store(void *p, vf x) { memcpy(p, &x, sizeof x); }

INLINE vi splat_quad(const int8_t *p) {
    int32_t quad;
    memcpy(&quad, p, sizeof quad);
    return splat_int(quad);
}

#if defined(FXQ_AVX512) || defined(FXQ_AVX512_BW)
#include "simd_avx512.h"
#elif defined(FXQ_AVX2) || defined(FXQ_AVX_VNNI)
#include "simd_avx2.h"
#elif defined(FXQ_NEON)
#include "simd_neon.h"
#else
#include "simd_portable.h"
#endif

#ifndef WIDE_BIAS
#define WIDE_BIAS 0
#endif
#ifndef SPLIT_INPUTS
#define SPLIT_INPUTS 0
#define dot_add_plane(sums, weights, inputs, plane) (sums)
#endif
#ifndef CROSSED_PRODUCTS
#define CROSSED_PRODUCTS 0
#endif
#ifndef SMALL_INPUTS
#define SMALL_INPUTS 0
#endif
#ifndef SQUARE_PRODUCTS
#define SQUARE_PRODUCTS 0
#define square_add(sums, first, second, pair, inputs, bits)                                                  \
    ((void)(first), (void)(second), (void)(inputs), sums)
#define swap_corners(a, b) ((void)(a), (void)(b))
#endif
#ifndef PANEL_BYTES
/* The low bytes of two vectors, each plus `addend`. */
INLINE void store_panel_bytes(void *p, vi low, vi high, int32_t addend) {
    store_bytes(p, low + addend);
    store_bytes((char *)p + LANES, high + addend);
}
#endif
#ifndef FXQ_AMX
#define FXQ_AMX 0
#endif
#ifndef NARROW_SUMS
#define NARROW_SUMS 0
INLINE vi widen_sums(vi sums) { return sums; }
#endif
