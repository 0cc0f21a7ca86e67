/* The float product that redo.h falls back on, and the measures of the weights that it needs. */
#include "redo.h"
#include "weights.h"

void redo_rows(const linear_step *s, int64_t panel, int64_t first, uint32_t chosen, float *offsets,
               float *sums, float *slab, float *room) {
    const int64_t depth = s->weight.depth;
    const float *rows[STRIP_ROWS];
    for (uint32_t rest = chosen; rest; rest &= rest - 1, room += depth) {
        const int r = __builtin_ctz(rest);
        rows[r] = float_row(s, first + r, room);
        if (!s->reach.inputs) { /* the model itself rounds them */
            rows[r] = memmove(room, rows[r], depth * sizeof(float));
            simulate_rounding(&s->round, room, depth);
        }
        offsets[r] = 0;
    }
    for (int64_t k = 0; k < depth; k += SLAB) {
        decode_slab(&s->weight, panel, k, slab);
        for (uint32_t rest = chosen; rest; rest &= rest - 1) {
            const int r = __builtin_ctz(rest);
            multiply_floats(rows[r] + k, 0, 1, 1, slab, MIN(SLAB, depth - k), sums + r * PANEL, k > 0);
        }
    }
}

/* Adds each squared weight to its input's total, and gives each column's total, to whole panels. */
EXPORT void fxq_sum_squares(const weights *w, float *inputs, float *columns) {
    _Alignas(64) float slab[SLAB * PANEL];
    for (int64_t panel = 0; panel * PANEL < w->columns; panel++, columns += PANEL) {
        vf left = splat(0), right = splat(0);
        for (int64_t start = 0; start < w->depth; start += SLAB) {
            decode_slab(w, panel, start, slab);
            for (int64_t k = 0; k < MIN(SLAB, w->depth - start); k++) {
                vf a = load(slab + k * PANEL), b = load(slab + k * PANEL + LANES);
                left += a * a;
                right += b * b;
                inputs[start + k] += sum_lanes(a * a + b * b);
            }
        }
        store(columns, left);
        store(columns + LANES, right);
    }
}
