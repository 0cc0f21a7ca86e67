/* Loading and storing vectors of any element type, as floats. */
#pragma once
#include "curves.h"

/* A coding in the form that inner loops want. */
typedef struct {
    float scale, inverse, zero, low, high; /* low and high are relative to the zero point */
} codec;

INLINE codec make_codec(const coding *grid) {
    float scale = grid->scale != 0 ? (float)grid->scale : 1.0f;
    return (codec){scale, 1.0f / scale, grid->zero, grid->low - grid->zero, grid->high - grid->zero};
}

INLINE int64_t element_size(int64_t type) { return type == TYPE_F32 ? 4 : type <= TYPE_BF16 ? 2 : 1; }

/* Finite FP8 codes. `mantissa` is the number of mantissa bits: 3 for E4M3, 2 for E5M2. */
INLINE vf decode_fp8(vu bytes, int mantissa) {
    uint32_t bias = (1u << (6 - mantissa)) - 1;
    vf normal = (vf)(((bytes & 0x7f) << (23 - mantissa)) + ((127 - bias) << 23));
    vf least_normal = (vf)splat_int((128 - bias) << 23);
    /* The second reading is the right one, and the smaller, just when the code is subnormal. */
    return (vf)((vu)minimum(normal, normal * 2 - least_normal) | (bytes & 0x80) << 24);
}

/* Rounds to the nearest FP8 code, ties to even. The input must lie in the finite range. */
INLINE vi encode_fp8(vf x, int mantissa) {
    uint32_t bias = (1u << (6 - mantissa)) - 1, dropped = 23 - mantissa;
    vu bits = (vu)magnitude(x);
    vu normal = bits - ((127 - bias) << 23) + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1);
    vi subnormal = nearest_int((vf)bits * (float)(1u << (bias - 1 + mantissa)));
    vi code = (vi)choose(bits < (128 - bias) << 23, (vf)subnormal, (vf)(normal >> dropped));
    return code | (vi)((vu)x >> 24 & 0x80);
}

INLINE vf load_whole(const char *p, int64_t type, codec grid) {
    vh halves;
    switch (type) {
    case TYPE_F32:
        return load(p);
    case TYPE_F16:
        return load_half(p);
    case TYPE_BF16:
        memcpy(&halves, p, sizeof halves);
        return (vf)(__builtin_convertvector(halves, vu) << 16);
    case TYPE_U8:
        return (to_float(load_bytes(p)) - grid.zero) * grid.scale;
    case TYPE_I8:
        return (to_float(load_signed_bytes(p)) - grid.zero) * grid.scale;
    default:
        return decode_fp8((vu)load_bytes(p), type == TYPE_E4M3 ? 3 : 2) * grid.scale;
    }
}

/* For coded types, x has already been divided by the scale. */
INLINE void store_whole(char *p, int64_t type, codec grid, vf x) {
    if (type == TYPE_F32) {
        store(p, x);
    } else if (type == TYPE_U8 || type == TYPE_I8) {
        store_bytes(p, (vi)(clamp(without_nan(x), grid.low, grid.high) + ROUNDER) + (int32_t)grid.zero);
    } else if (type == TYPE_F16) {
        store_half(p, x);
    } else if (type == TYPE_BF16) {
        x = choose(x == x, x, splat(NAN)); /* rounding would carry out of some NaNs */
        vh halves = __builtin_convertvector(((vu)x + 0x7fff + ((vu)x >> 16 & 1)) >> 16, vh);
        memcpy(p, &halves, sizeof halves);
    } else {
        store_bytes(p, encode_fp8(clamp(without_nan(x), grid.low, grid.high), type == TYPE_E4M3 ? 3 : 2));
    }
}

vf load_part(const char *p, int64_t type, const codec *grid, int64_t count, int64_t stride);
void store_part(char *p, int64_t type, const codec *grid, vf x, int64_t count, int64_t stride);

/* These touch only min(count, LANES) elements. */
INLINE vf load_some(const char *p, int64_t type, const codec *grid, int64_t count) {
    return count >= LANES ? load_whole(p, type, *grid) : load_part(p, type, grid, count, 1);
}

INLINE void store_some(char *p, int64_t type, const codec *grid, vf x, int64_t count) {
    if (count >= LANES)
        store_whole(p, type, *grid, x);
    else
        store_part(p, type, grid, x, count, 1);
}

/* Lanes past the count are zero. */
INLINE vf load_floats(const float *p, int64_t count) {
    return load_some((const char *)p, TYPE_F32, &(codec){0}, count);
}

INLINE void store_floats(float *p, vf x, int64_t count) {
    store_some((char *)p, TYPE_F32, &(codec){0}, x, count);
}

INLINE float sum_floats(const float *in, int64_t count) {
    vf sum = splat(0);
    for (int64_t k = 0; k < count; k += LANES)
        sum += load_floats(in + k, count - k);
    return sum_lanes(sum);
}
