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
    case CURVE_SOFTPLUS:
        return curve_loop(sums, count, step, CURVE_SOFTPLUS);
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
            x = (clamp(without_nan(x) * regrid.inverse, regrid.low, regrid.high) + ROUNDER - ROUNDER) *
                regrid.scale;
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

typedef struct {
    float low, high;
} bounds;

/* The bounds of a clamp, a division by the scale and a grid's saturation, one after the other. */
static bounds compose(bounds clamped, const activation *then, codec grid) {
    if (then->curve == CURVE_CLAMP)
        clamped = (bounds){MIN(MAX(clamped.low, then->low), then->high),
                           MIN(MAX(clamped.high, then->low), then->high)};
    return (bounds){MIN(MAX(clamped.low * grid.inverse, grid.low), grid.high),
                    MIN(MAX(clamped.high * grid.inverse, grid.low), grid.high)};
}

/* A whole panel from codes to codes, as in most of a CNN. A short sum costs less than the general
 * epilogue, so here every scale and clamp that can be is folded into another. */
INLINE void finish_codes(const epilogue *e, const strip s[2], const bool regridded, const bool added) {
    const codec grid = make_codec(&e->output.grid), skip_grid = make_codec(&e->residual.grid);
    const codec inner = regridded ? make_codec(&e->regrid) : grid;
    const bool is_clamped = e->first.curve == CURVE_CLAMP, two_stages = regridded || added;
    const bounds all = {-INFINITY, INFINITY},
                 first = is_clamped ? (bounds){e->first.low, e->first.high} : all;
    const codec unbounded = {inner.scale, inner.inverse, 0, -INFINITY, INFINITY};
    const bounds early = compose(all, &e->first, regridded ? inner : unbounded);
    const bounds late = compose(two_stages ? all : first, &e->last, grid);
    const float ratio = inner.scale / grid.scale, skip_ratio = skip_grid.scale / grid.scale;
    /* Signed codes are read as unsigned ones, 128 higher. */
    const int32_t flip = e->residual.type == TYPE_I8 ? 128 : 0, zero = grid.zero;
    const float skip_offset = -(skip_grid.zero + flip) * skip_ratio;
    const vf bias[2] = {s[0].bias * inner.inverse, s[1].bias * inner.inverse};
    const int64_t out_stride = e->output.strides[0], skip_stride = e->residual.strides[0], rows = s->rows;
    char *out = e->output.data + s->first * out_stride + s->column;
    const char *skip = added ? e->residual.data + s->first * skip_stride + s->column : NULL;
    const float *sums = s->sums;
    for (int64_t r = 0; r < rows; r++) {
        vi codes[2];
        UNROLL for (int h = 0; h < 2; h++) {
            vf x = load(sums + r * PANEL + h * LANES) * inner.inverse + bias[h];
            if (two_stages) {
                x = clamp(x, early.low, early.high);
                x = regridded ? without_nan(x) : x;
                x = (regridded ? (x + ROUNDER) - ROUNDER : x) * ratio + (added ? skip_offset : -0.0f);
            }
            if (added)
                x += to_float(load_bytes(skip + r * skip_stride + h * LANES) ^ flip) * skip_ratio;
            x = clamp(x, late.low, late.high);
            codes[h] = (vi)((regridded ? x : without_nan(x)) + ROUNDER);
        }
        store_panel_bytes(out + r * out_stride, codes[0], codes[1], zero);
    }
}

static void dispatch_codes(const epilogue *e, const strip s[2]) {
    if (e->regrid.scale != 0)
        e->residual.data ? finish_codes(e, s, true, true) : finish_codes(e, s, true, false);
    else
        e->residual.data ? finish_codes(e, s, false, true) : finish_codes(e, s, false, false);
}

static bool holds_codes(const operand *o) { return o->type != TYPE_F32 && o->grid.scale > 0; }

static bool keeps_floats(const epilogue *e) {
    return e->output.type == TYPE_F32 && e->residual.type == TYPE_F32 && e->regrid.scale == 0 &&
           !e->last.curve;
}

/* One row of a whole panel, from floats to floats, as in decoding. Setting up the general epilogue would cost
 * a tenth of the product. */
INLINE void finish_row(const epilogue *e, const float *sums, int64_t row, int64_t column) {
    vf x[2] = {load(sums), load(sums + LANES)};
    UNROLL for (int h = 0; h < 2; h++) x[h] += e->bias ? load(e->bias + column + h * LANES) : splat(-0.0f);
    const int halves = e->gated ? 1 : 2;
    for (int h = 0; h < halves && e->first.curve; h++)
        x[h] = apply_curve(x[h], e->first.curve, e->first.low, e->first.high);
    if (e->gated) {
        x[0] *= x[1];
        column /= 2;
    }
    float *out = (float *)e->output.data + row * e->output.strides[0] + column;
    const float *skip = (const float *)e->residual.data;
    for (int h = 0; h < halves; h++) {
        vf extra = skip ? load(skip + row * e->residual.strides[0] + column + h * LANES) : splat(0);
        store(out + h * LANES, x[h] + extra);
    }
}

/* A whole panel from floats to floats, a row at a time. Rows that are far apart share few sets of the cache,
 * so half a panel at a time would fetch each line twice. */
INLINE void finish_floats(const epilogue *e, const strip s[2], const bool added) {
    const int64_t out_stride = e->output.strides[0], skip_stride = e->residual.strides[0], rows = s->rows;
    float *out = (float *)e->output.data + s->first * out_stride + s->column;
    const float *skip = added ? (const float *)e->residual.data + s->first * skip_stride + s->column : NULL;
    const float *sums = s->sums;
    const vf bias[2] = {s[0].bias, s[1].bias};
    for (int64_t r = 0; r < rows; r++) {
        UNROLL for (int h = 0; h < 2; h++) {
            vf x = load(sums + r * PANEL + h * LANES) + bias[h];
            store(out + r * out_stride + h * LANES, added ? x + load(skip + r * skip_stride + h * LANES) : x);
        }
    }
}

/* Bias and column sums are padded to whole panels. In a gated panel the first half of the columns
 * is the gate of the second, and `column` and `columns` count both. */
void finish_panel(const epilogue *e, float *sums, int64_t first, int64_t rows, int64_t column,
                  int64_t columns, row_offsets offsets, const float *column_sums) {
    if (rows == 1 && !column_sums && columns - column >= PANEL && keeps_floats(e))
        return finish_row(e, sums, first, column);
    const bool smooth = e->first.curve > CURVE_CLAMP;
    strip strips[2];
    for (int h = 0; h < 2; h++) {
        int64_t at = column + h * LANES;
        vf bias = e->bias ? load(e->bias + at) : splat(0),
           totals = column_sums ? load(column_sums + at) : splat(0);
        if (column_sums && offsets.are_equal)
            bias += totals * offsets.values[0];
        const float *varying = column_sums && !offsets.are_equal ? offsets.values : NULL;
        strips[h] = (strip){sums + h * LANES, varying, bias, totals, first, rows, at, columns - at};
    }
    if (!smooth && !e->gated && !strips->row_offsets && columns - column >= PANEL &&
        holds_codes(&e->output) && (!e->residual.data || holds_codes(&e->residual)) && e->regrid.scale >= 0)
        return dispatch_codes(e, strips);
    if (smooth || e->gated) {
        for (int h = 0; h < 2; h++) {
            strip *s = &strips[h];
            for (int64_t r = 0; (e->bias || column_sums) && r < rows; r++) {
                vf extra = s->row_offsets ? s->bias + s->column_sums * s->row_offsets[r] : s->bias;
                store(sums + r * PANEL + h * LANES, load(s->sums + r * PANEL) + extra);
            }
            s->bias = splat(0);
            s->row_offsets = NULL;
        }
    }
    if (smooth)
        curve_pass(sums, rows * PANEL, e->gated ? PANEL : LANES, e->first.curve);
    if (!e->gated && e->first.curve != CURVE_CLAMP && !strips->row_offsets && columns - column >= PANEL &&
        keeps_floats(e))
        return e->residual.data ? finish_floats(e, strips, true) : finish_floats(e, strips, false);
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
