/* Finds the sums that an integer product got wrong, to take them again in floats.
 *
 * A weight-only layer rounds its inputs only to save time. Each row's rounding errors, weighted by how far
 * each input reaches, give the noise in a typical sum of each panel. The panel is drowned if its sums are on
 * average near that noise, or if over a quarter are lost in it. Each sum counts only up to a cap, so that a
 * few large columns cannot hide the rest. The outcome depends on one row and one panel alone, and so on
 * neither the batch nor the threads.
 *
 * A row with NaN, infinity or values at the ends of the float range is redone under any rounding. */
#pragma once
#include "kernels.h"

/* Half a panel's sums, as far as they count. A bias may cancel most of one. */
INLINE vf capped_sizes(const float *sums, const float *bias, int half, float noise) {
    const vf sum = load(sums + half * LANES), size = minimum(splat(CLEAR_OF_NOISE * noise), magnitude(sum));
    return bias ? minimum(magnitude(sum + load(bias + half * LANES)), size) : size;
}

INLINE vf both_halves(const float *sums, const float *bias, float noise) {
    return capped_sizes(sums, bias, 0, noise) + capped_sizes(sums, bias, 1, noise);
}

/* `total` is the sum of the capped sizes. */
INLINE bool is_drowned(const float *sums, const float *bias, float noise, float columns, float total) {
    if (__builtin_expect(total >= (0.75f * CLEAR_OF_NOISE + 0.25f * LOST_IN_NOISE) * columns * noise, 1))
        return false; /* neither test below can fail */
    vi kept = splat_int(0);
    UNROLL for (int h = 0; h < 2; h++) kept -= capped_sizes(sums, bias, h, noise) >= LOST_IN_NOISE * noise;
    return !(total >= NEAR_NOISE * columns * noise) || sum_ints(kept) < 0.75f * columns;
}

INLINE uint32_t drowned_rows(const float *facts, const float *bias, int64_t count, const float *row_noise,
                             const float *sums) {
    const float factor = facts[0], columns = facts[1];
    uint32_t chosen = 0;
    int64_t r = 0;
    for (; r + 4 <= count; r += 4) {
        float totals[4];
        vf sizes[4];
        UNROLL for (int i = 0; i < 4; i++) {
            sizes[i] = both_halves(sums + (r + i) * PANEL, bias, row_noise[r + i] * factor);
        }
        sum_lanes4(totals, sizes[0], sizes[1], sizes[2], sizes[3]);
        UNROLL for (int i = 0; i < 4; i++) {
            if (is_drowned(sums + (r + i) * PANEL, bias, row_noise[r + i] * factor, columns, totals[i]))
                chosen |= 1u << (r + i);
        }
    }
    for (; r < count; r++) {
        float totals[4], noise = row_noise[r] * factor;
        vf sizes = both_halves(sums + r * PANEL, bias, noise);
        sum_lanes4(totals, sizes, sizes, sizes, sizes); /* in the same order as above */
        if (is_drowned(sums + r * PANEL, bias, noise, columns, totals[0]))
            chosen |= 1u << r;
    }
    return chosen;
}

/* A bit for each of `count` rows of sums that must be redone. */
INLINE uint32_t rows_to_redo(const linear_step *s, int64_t panel, int64_t count, const float *noise,
                             const float *sums) {
    _Static_assert(STRIP_ROWS <= 32, "a strip's rows are the bits of a word");
    const float *facts = s->reach.panels, *bias = s->after.bias;
    if (facts && bias)
        return drowned_rows(facts + 2 * panel, bias + panel * PANEL, count, noise, sums);
    if (facts)
        return drowned_rows(facts + 2 * panel, NULL, count, noise, sums);
    uint32_t chosen = 0;
    for (int64_t r = 0; r < count; r++)
        chosen |= (uint32_t)(noise[r] != noise[r]) << r;
    return chosen;
}

/* Replaces the sums of the chosen rows, which count from row `first` of the step. `slab` is room for decoded
 * weights, and `room` for as many rows of floats. */
void redo_rows(const linear_step *s, int64_t panel, int64_t first, uint32_t chosen, float *offsets,
               float *sums, float *slab, float *room);
