/* Bias, activation, gate, residual and output rounding, on sums that are still in L1. */
#include "kernels.h"

INLINE void curve_loop(float *sums, int64_t count, int64_t step, const int64_t curve) {
    for (int64_t i = 0; i < count; i += step)
        store(sums + i, apply_curve(load(sums + i), curve, 0, 0));
}

/* Applies a smooth curve to every `step`-th vector; clamps are cheap enough to stay inline. */
static void curve_pass(float *sums, int64_t count, int64_t step, int64_t curve) {
    switch (curve) {
    case CURVE_SILU:
        return curve_loop(sums, count, step, CURVE_SILU);
    case CURVE_GELU:
        return curve_loop(sums, count, step, CURVE_GELU);
    case CURVE_GELU_TANH:
        return curve_loop(sums, count, step, CURVE_GELU_TANH);
    default:
        return curve_loop(sums, count, step, CURVE_SIGMOID);
    }
}

/* One vector's worth of columns, on the way from sums to the output. */
typedef struct {
    const float *sums, *row_offsets;
    vf bias, column_sums;
    int64_t first, rows, column, count;
} strip;

INLINE void finish_strip(const epilogue *e, const strip *s, const int64_t residual_type,
                         const int64_t output_type, const int64_t count) {
    const codec regrid = make_codec(&e->regrid), skip_grid = make_codec(&e->residual.grid);
    const codec grid = make_codec(&e->output.grid);
    const bool clamp_first = e->first.curve == CURVE_CLAMP && !e->gated;
    const bool clamp_last = e->last.curve == CURVE_CLAMP, regridded = e->regrid.scale != 0;
    const float low = e->first.low, high = e->first.high;
    const float last_low = e->last.low, last_high = e->last.high;
    const int64_t out_size = element_size(output_type), skip_size = element_size(residual_type);
    const int64_t out_stride = e->output.strides[0] * out_size;
    const int64_t skip_stride = e->residual.strides[0] * skip_size, rows = s->rows;
    char *out = e->output.data + s->first * out_stride + s->column * out_size;
    const char *skip = e->residual.data;
    if (skip)
        skip += s->first * skip_stride + s->column * skip_size;
    const float *sums = s->sums, *row_offsets = s->row_offsets;
    const vf bias = s->bias, column_sums = s->column_sums;
    for (int64_t r = 0; r < rows; r++) {
        vf x = load(sums + r * PANEL) + bias;
        if (row_offsets)
            x += column_sums * row_offsets[r];
        if (clamp_first)
            x = clamp(x, low, high);
        if (regridded)
            x = (clamp(x * regrid.inverse, regrid.low, regrid.high) + ROUNDER - ROUNDER) * regrid.scale;
        if (skip)
            x += load_some(skip + r * skip_stride, residual_type, &skip_grid, count);
        if (clamp_last)
            x = clamp(x, last_low, last_high);
        x = output_type == TYPE_F32 ? x : x * grid.inverse;
        store_some(out + r * out_stride, output_type, &grid, x, count);
    }
}

static void dispatch_strip(const epilogue *e, const strip *s) {
    int64_t output = e->output.type, residual = e->residual.data ? e->residual.type : output;
    if (s->count < LANES || residual != output)
        finish_strip(e, s, residual, output, s->count);
    else if (output == TYPE_F32)
        finish_strip(e, s, TYPE_F32, TYPE_F32, LANES);
    else if (output == TYPE_U8)
        finish_strip(e, s, TYPE_U8, TYPE_U8, LANES);
    else
        finish_strip(e, s, TYPE_I8, TYPE_I8, LANES);
}

/* Bias and column sums are padded to whole panels. In a gated panel the first half of the columns
 * is the gate of the second, and `column` and `columns` count both. */
void finish_panel(const epilogue *e, float *sums, int64_t first, int64_t rows, int64_t column,
                  int64_t columns, const float *row_offsets, const float *column_sums) {
    const bool smooth = e->first.curve > CURVE_CLAMP;
    strip strips[2];
    for (int h = 0; h < 2; h++) {
        int64_t at = column + h * LANES;
        strips[h] = (strip){sums + h * LANES,
                            column_sums ? row_offsets : NULL,
                            e->bias ? load(e->bias + at) : splat(0),
                            column_sums ? load(column_sums + at) : splat(0),
                            first,
                            rows,
                            at,
                            columns - at};
    }
    if (smooth || e->gated) {
        for (int h = 0; h < 2; h++) {
            strip *s = &strips[h];
            for (int64_t r = 0; (e->bias || column_sums) && r < rows; r++) {
                vf extra = column_sums ? s->bias + s->column_sums * row_offsets[r] : s->bias;
                store(sums + r * PANEL + h * LANES, load(s->sums + r * PANEL) + extra);
            }
            s->bias = splat(0);
            s->row_offsets = NULL;
        }
    }
    if (smooth)
        curve_pass(sums, rows * PANEL, e->gated ? PANEL : LANES, e->first.curve);
    if (e->gated) {
        for (float *row = sums; row < sums + rows * PANEL; row += PANEL) {
            vf gate = load(row);
            if (e->first.curve == CURVE_CLAMP)
                gate = clamp(gate, e->first.low, e->first.high);
            store(row, gate * load(row + LANES));
        }
        strips[0].column = column / 2;
        strips[0].count = (columns - column) / 2;
    }
    dispatch_strip(e, &strips[0]);
    if (!e->gated && strips[1].count > 0)
        dispatch_strip(e, &strips[1]);
}
