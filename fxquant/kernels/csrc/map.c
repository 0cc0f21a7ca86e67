/* Elementwise steps over strided, broadcast tensors; these also quantize, dequantize and copy. */
#include "kernels.h"

#define TASK_ELEMENTS 8192

INLINE vf load_strided(const operand *o, const char *line, const codec *grid, int64_t at, int64_t count) {
    const char *p = line + at * o->strides[3] * element_size(o->type);
    if (o->strides[3] == 1)
        return load_some(p, o->type, grid, count);
    if (o->strides[3] == 0 && o->type == TYPE_F32)
        return splat(*(const float *)p);
    return load_part(p, o->type, grid, count, o->strides[3]);
}

INLINE char *line_start(const operand *o, const int64_t index[3]) {
    int64_t offset = index[0] * o->strides[0] + index[1] * o->strides[1] + index[2] * o->strides[2];
    return o->data ? o->data + offset * element_size(o->type) : NULL;
}

static int64_t element_count(const map_step *s) {
    return s->shape[0] * s->shape[1] * s->shape[2] * s->shape[3];
}

static int64_t map_tasks(const void *step, int phase, int threads) {
    (void)phase, (void)threads;
    return ceil_div(element_count(step), TASK_ELEMENTS);
}

static void map_task(const void *step, int phase, int64_t task, worker *self) {
    (void)phase, (void)self;
    const map_step s = *(const map_step *)step; /* a private copy cannot alias the output */
    const codec left_grid = make_codec(&s.left.grid), right_grid = make_codec(&s.right.grid);
    const codec grid = make_codec(&s.output.grid);
    const int64_t width = s.shape[3], step_bytes = s.output.strides[3] * element_size(s.output.type);
    const int64_t end = MIN((task + 1) * TASK_ELEMENTS, element_count(&s));
    for (int64_t position = task * TASK_ELEMENTS; position < end;) {
        int64_t line = position / width, start = position % width;
        int64_t stop = MIN(width, start + end - position);
        int64_t index[3] = {line / s.shape[2] / s.shape[1], line / s.shape[2] % s.shape[1],
                            line % s.shape[2]};
        const char *left = line_start(&s.left, index), *right = line_start(&s.right, index);
        char *out = line_start(&s.output, index);
        for (int64_t at = start; at < stop; at += LANES) {
            vf x = load_strided(&s.left, left, &left_grid, at, stop - at);
            x = x * (float)s.multiplier + (float)s.addend;
            if (s.combine != COMBINE_NONE) {
                x = apply_curve(x, s.first.curve, s.first.low, s.first.high);
                vf other = load_strided(&s.right, right, &right_grid, at, stop - at);
                x = s.combine == COMBINE_ADD ? x + other : s.combine == COMBINE_MUL ? x * other : x / other;
            }
            x = apply_curve(x, s.last.curve, s.last.low, s.last.high);
            if (s.output.type != TYPE_F32)
                x /= grid.scale;
            if (s.output.strides[3] == 1)
                store_some(out + at * step_bytes, s.output.type, &grid, x, stop - at);
            else
                store_part(out + at * step_bytes, s.output.type, &grid, x, stop - at, s.output.strides[3]);
        }
        position += stop - start;
    }
}

const kernel MAP_KERNEL = {sizeof(map_step), 1, map_tasks, map_task, NULL, NULL};
