/* Rounding, the exponential and activation functions, good to a few units in the last place. */
#pragma once
#include "simd.h"
#include "steps.h"

/* Adding this leaves a small float's nearest integer, ties to even, in the low mantissa bits. */
#define ROUNDER 12582912.0f

INLINE vi nearest_int(vf x) { return (vi)(x + ROUNDER) - (vi)splat(ROUNDER); }
INLINE vf magnitude(vf x) { return (vf)((vi)x & 0x7fffffff); }
INLINE vf clamp(vf x, float low, float high) { return minimum(splat(high), maximum(splat(low), x)); }

/* No code stands for NaN, so on a static grid it counts as zero. */
INLINE vf without_nan(vf x) { return (vf)((vi)x & (x == x)); }

/* Exactly zero below -87, so that masked keys weigh nothing and no subnormal slows later steps. */
INLINE vf exponential(vf x) {
    vf bounded = clamp(x, -87.0f, 88.0f);
    vf shifted = bounded * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    vf r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
    vf p = r * 1.38368e-3f + 8.37482e-3f;
    p = ((((p * r + 4.166823e-2f) * r + 1.666642e-1f) * r + 4.999999e-1f) * r + 1.0f) * r + 1.0f;
    vf power = (vf)(((vu)shifted + 127) << 23);
    return choose(x < -87.0f, splat(0), p * power);
}

INLINE vf gelu(vf x) {
    /* The normal tail, by Abramowitz and Stegun 7.1.26. */
    vf t = 1.0f / (magnitude(x) * 0.231641888f + 1.0f);
    vf p = (((t * 0.5307027145f - 0.7265760135f) * t + 0.7107068705f) * t - 0.142248368f) * t;
    vf tail = (p + 0.127414796f) * t * exponential(x * x * -0.5f);
    return x * choose(x < 0.0f, tail, 1.0f - tail);
}

INLINE vf hyperbolic_tangent(vf x) {
    vf square = x * x, series = ((square * (-17 / 315.0f) + 2 / 15.0f) * square - 1 / 3.0f) * square * x + x;
    /* Near zero the closed form would cancel. */
    return choose(square < 0.04f, series, 1.0f - 2.0f / (exponential(x * 2.0f) + 1.0f));
}

/* x / (1 + e^power), where the exponential may be too large for a float. */
INLINE vf damped(vf x, vf power) {
    return x / choose(power > 88.0f, splat(INFINITY), 1.0f + exponential(power));
}

/* log(1 + t) is 2 atanh(t / (2 + t)), whose series is short for t up to 1. */
INLINE vf softplus(vf x) {
    const vf t = exponential(-magnitude(x)), z = t / (2.0f + t), square = z * z;
    vf series = splat(0);
    UNROLL for (int power = 13; power > 0; power -= 2) series = series * square + 2.0f / power;
    return maximum(splat(0), x) + series * z;
}

INLINE vf apply_curve(vf x, int64_t curve, float low, float high) {
    switch (curve) {
    case CURVE_CLAMP:
        return clamp(x, low, high);
    case CURVE_SILU:
        return damped(x, -x);
    case CURVE_GELU:
        return gelu(x);
    case CURVE_GELU_TANH:
        return damped(x, x * (x * x * -0.0713548163f - 1.5957691216f));
    case CURVE_SIGMOID:
        return damped(splat(1), -x);
    case CURVE_SOFTPLUS:
        return softplus(x);
    default:
        return x;
    }
}
