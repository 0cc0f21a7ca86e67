/* Dynamic scales and the levels of small floats, as fxquant.numerics defines them. */
#pragma once
#include "elements.h"

/* The grid that covers `count` values. A NaN among them makes the scale NaN, which carries it to the
 * output although the codes cannot. */
INLINE codec fit_span(const rounder *r, const float *values, int64_t count) {
    vf lowest = splat(0), highest = splat(0), poison = splat(0);
    for (int64_t k = 0; k < count; k += LANES) {
        vf x = load_floats(values + k, count - k);
        lowest = minimum(lowest, x);
        highest = maximum(highest, x);
        poison = (vf)((vi)poison | (x != x));
    }
    const float up = r->up, down = r->down, quantum = r->scale_quantum;
    float scale, depth = 0, zero = 0;
    if (r->kind == ROUND_ASYMMETRIC) {
        depth = max_lanes(-lowest);
        const float height = max_lanes(highest);
        scale = height + depth < INFINITY ? (height + depth) / up : height / up + depth / up;
    } else if (up == down) {
        scale = max_lanes(maximum(highest, -lowest)) / up;
    } else {
        scale = max_lanes(maximum(highest / up, -lowest / down));
    }
    scale = MAX(scale, (float)r->least_scale);
    if (quantum)
        scale = ceilf(scale / quantum) * quantum;
    uint32_t bits;
    memcpy(&bits, &scale, sizeof bits);
    bits = (bits + (uint32_t)r->scale_carry) & (uint32_t)r->scale_mask;
    memcpy(&scale, &bits, sizeof bits);
    scale = MIN(scale, (float)r->most_scale);
    const float low = r->grid.low, high = r->grid.high;
    if (r->kind == ROUND_ASYMMETRIC) {
        zero = (low + depth / scale + ROUNDER) - ROUNDER;
        zero = zero <= high ? zero : high;
    }
    return (codec){scale + sum_lanes(poison), 0, zero, low - zero, high - zero};
}

/* The nearest level to a value that is already scaled and clamped. */
INLINE vf nearest_level(const rounder *r, vf x) {
    if (!r->relative_step)
        return (x + ROUNDER) - ROUNDER;
    vf binade = maximum((vf)((vi)x & 0x7f800000), splat(r->least_binade));
    vf magic = binade * (float)(r->relative_step * ROUNDER);
    return (x + magic) - magic;
}
